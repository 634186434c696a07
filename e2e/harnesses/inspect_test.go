package harnesses

import (
	"encoding/json"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

// inspectFailures are the checks that inspect-sandboxes' E2B provider cannot pass. Its own tests
// expect all but the last two to fail on E2B's service, and do not mention those two.
var inspectFailures = map[string]knownFailure{
	"test_read_file_not_allowed":                        {"no exception was raised", "the provider reads as root"},
	"test_write_text_file_without_permissions":          {"no exception was raised", "the provider writes as root"},
	"test_write_binary_file_without_permissions":        {"no exception was raised", "the provider writes as root"},
	"test_exec_permission_error":                        {"no exception was raised", "the provider passes on the shell's exit code 126"},
	"test_exec_timeout_not_raised_on_fast_signal_death": {"got -1", "E2B's protocol reports a signal as -1, and the provider passes that on"},
	"test_exec_as_nonexistent_user":                     {"AuthenticationException", "the provider does not translate the SDK's exception"},
	"test_exec_large_command":                           {"argument list too long", "the provider joins 1 MiB into one argument of bash, and Linux allows 128 KiB"},
	"test_read_file_as_user":                            {"TypeError", "the provider's read_file takes no user"},
	"test_write_file_as_user":                           {"TypeError", "the provider's write_file takes no user"},
}

func TestInspectsOwnSandboxChecks(t *testing.T) {
	u := newUser(t, "inspect", client.Resources{})
	u.useRole(t, client.RoleUser)
	u.runChecks(t, "inspect_checks.py", 50, inspectFailures)
}

func TestInspectGuide(t *testing.T) {
	u := newUser(t, "inspect", client.Resources{})
	model := startModel(t, "bash", object{"command": "wc -l <words.txt"})
	u.write(t, "count.py", u.block(t, "@task"))
	evaluate := func(t *testing.T, compose string) {
		t.Helper()
		u.write(t, "compose.yaml", u.block(t, compose))
		t.Log(u.run(t, "rm -rf logs\n"+u.block(t, "inspect eval"), model...).OK(t))
		var log struct {
			Status  string
			Samples []struct {
				Scores map[string]struct{ Value, Answer string }
			}
		}
		dump := u.run(t, "inspect log dump logs/*.eval").OK(t)
		must(t, json.Unmarshal([]byte(dump), &log))
		if log.Status != "success" || len(log.Samples) != 1 || log.Samples[0].Scores["match"].Value != "C" {
			t.Errorf("got %+v, want one correct sample in\n%s", log, dump)
		}
	}
	u.useRole(t, client.RoleOperator)
	t.Run("Dockerfile", func(t *testing.T) {
		u.write(t, "Dockerfile", u.block(t, "FROM "))
		evaluate(t, "build:")
	})
	u.useRole(t, client.RoleUser)
	u.startOnce(t, "debian:12")
	t.Run("ImageByName", func(t *testing.T) { evaluate(t, "x-e2b:") })
}
