package harnesses

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
)

// trial is a part of Harbor's result.json.
type trial struct {
	dir    string
	Name   string `json:"trial_name"`
	Config struct {
		JobID string `json:"job_id"`
	}
	Verifier struct{ Rewards struct{ Reward *float64 } } `json:"verifier_result"`
	Error    *struct {
		Type    string `json:"exception_type"`
		Message string `json:"exception_message"`
	} `json:"exception_info"`
}

// useTasks makes the named tasks of testdata the content of the user's directory "tasks".
func (u *user) useTasks(t *testing.T, names ...string) {
	t.Helper()
	must(t, os.RemoveAll(filepath.Join(u.dir, "tasks")))
	for _, name := range names {
		must(t, os.CopyFS(filepath.Join(u.dir, "tasks", name), os.DirFS(filepath.Join("testdata/tasks", name))))
	}
}

// runJob runs a `harbor run` of the guide with more flags, which override the guide's.
func (u *user) runJob(t *testing.T, command, job, flags string, count int) []trial {
	t.Helper()
	out := u.run(t, fmt.Sprintf("%s --job-name %s --quiet --timeout-multiplier 3 %s", strings.TrimSpace(command), job, flags)).OK(t)
	var trials []trial
	for _, path := range ensure.Value(filepath.Glob(filepath.Join(u.dir, "jobs", job, "*", "result.json"))) {
		tr := trial{dir: filepath.Dir(path)}
		must(t, json.Unmarshal([]byte(readFile(t, path)), &tr))
		trials = append(trials, tr)
	}
	if len(trials) != count {
		t.Fatalf("the job %s has %d trials, want %d:\n%s", job, len(trials), count, out)
	}
	return trials
}

func wantReward(t *testing.T, trials []trial, want float64) {
	t.Helper()
	for _, tr := range trials {
		if got := tr.Verifier.Rewards.Reward; tr.Error != nil || got == nil || *got != want {
			t.Errorf("%s got %s and the error %+v, want %v", tr.Name, ensure.Value(json.Marshal(got)), tr.Error, want)
			for _, name := range []string{"trial.log", "agent/oracle.txt", "verifier/test-stdout.txt"} {
				text, _ := os.ReadFile(filepath.Join(tr.dir, name)) // a trial that failed early lacks some
				t.Logf("%s:\n%s", name, text)
			}
		}
	}
	if t.Failed() {
		t.FailNow()
	}
}

func wantError(t *testing.T, trials []trial, text string) {
	t.Helper()
	for _, tr := range trials {
		if tr.Error == nil || !strings.Contains(tr.Error.Type+": "+tr.Error.Message, text) || tr.Verifier.Rewards.Reward != nil {
			t.Errorf("%s has the error %+v, want %q and no reward", tr.Name, tr.Error, text)
		}
	}
}

// wantQuotaReached checks that a create was refused, so that its trial had to wait.
func (u *user) wantQuotaReached(t *testing.T) {
	t.Helper()
	harness.Eventually(t, func() error {
		log, err := u.dev.Client.Audit(harness.Context(t), client.AuditFilter{Team: u.team, Limit: 1000})
		if err == nil && !slices.ContainsFunc(log.Items, func(e client.AuditEntry) bool {
			return e.Status == http.StatusTooManyRequests && strings.HasSuffix(e.Path, "/sandboxes")
		}) {
			return fmt.Errorf("the quota refused none of the team's %d calls", len(log.Items))
		}
		return err
	})
}

func TestHarborOnItsE2BBackEnd(t *testing.T) {
	u := newUser(t, "harbor", client.Resources{Sandboxes: 2})
	command := u.block(t, "-e e2b")
	u.useTasks(t, "dockerfile", "image", "no-internet")

	u.useRole(t, client.RoleOperator)
	wantReward(t, u.runJob(t, command, "oracle", "--n-attempts 2", 6), 1)
	u.wantQuotaReached(t)

	// The templates exist now.
	u.useRole(t, client.RoleUser)
	wantReward(t, u.runJob(t, command, "nop", "-a nop", 3), 0)
	wantError(t, u.runJob(t, command, "rebuild", "--force-build", 3), "operator")
}
