package e2e

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

func TestEnvPrintsWhatClientsNeed(t *testing.T) {
	env := harness.Shared(t).Env()
	for _, name := range []string{"WARREN_ENDPOINT", "WARREN_API_KEY", "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "E2B_API_KEY", "E2B_DOMAIN"} {
		if !slices.ContainsFunc(env, func(pair string) bool { return strings.HasPrefix(pair, name+"=") && pair != name+"=" }) {
			t.Errorf("warren env does not set %s", name)
		}
	}
}

func TestCLIDoesTheDailyWork(t *testing.T) {
	d := harness.Shared(t)
	warren := func(args ...string) string {
		t.Helper()
		return d.Warren(t, args...).OK(t)
	}
	only := func() client.Sandbox {
		t.Helper()
		var all []client.Sandbox
		if out := warren("ls", "--output", "json"); json.Unmarshal([]byte(out), &all) != nil || len(all) != 1 {
			t.Fatalf("want one sandbox, got %s", out)
		}
		return all[0]
	}
	id := warren("start", "--timeout", "1h", "-e", "GREETING=hello there", servedTemplate(t, d).Spec.Name)
	d.Attach(t, client.Sandbox{ID: id})
	wantEqual(t, "the listed sandbox", only().ID, id)
	if table := warren("ls"); !strings.Contains(table, id) || !strings.Contains(table, "running") {
		t.Errorf("ls printed\n%s", table)
	}

	const awkward = `$(reboot) 'a  b' *`
	wantEqual(t, "an argument", warren("exec", id, "printf", "%s", awkward), awkward)
	wantEqual(t, "streams and exit code", d.Warren(t, "exec", id, "sh", "-c", "echo $GREETING; echo oops >&2; exit 3"),
		harness.Result{Code: 3, Stdout: "hello there\n", Stderr: "oops\n"})
	piped := d.Command(t, harness.Bin(t, "warren"), "exec", id, "tee", "/tmp/note")
	piped.Stdin = strings.NewReader("first")
	wantEqual(t, "standard input", harness.Exec(t, piped).OK(t), "first")

	warren("timeout", id, "3h")
	if left := time.Until(only().Deadline); left < 2*time.Hour {
		t.Errorf("%s are left after timeout 3h", left)
	}

	snapshot := warren("snapshot", "create", id)
	defer warren("snapshot", "delete", snapshot)
	warren("exec", id, "sh", "-c", "echo second > /tmp/note")
	warren("pause", id)
	wantEqual(t, "the state", only().State, client.SandboxPaused)
	warren("resume", "--timeout", "1h", id)
	child := warren("fork", "--timeout", "1h", id)
	d.Attach(t, client.Sandbox{ID: child})
	warren("rollback", id, snapshot)
	wantEqual(t, "the file after a rollback", warren("exec", id, "cat", "/tmp/note"), "first")
	wantEqual(t, "the file in the fork", warren("exec", child, "cat", "/tmp/note"), "second")

	warren("delete", id, child)
	wantEqual(t, "the listing", warren("ls", "--quiet"), "")
	for _, args := range [][]string{{"exec", id, "true"}, {"delete", id}, {"start", id}} {
		if r := d.Warren(t, args...); r.Code == 0 || !strings.Contains(r.Stderr, id) {
			t.Errorf("warren %v: got %+v, want a failure that names %s", args, r, id)
		}
	}
}
