package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/harness"
)

func TestTerraformQuickstartWorksAcrossARestart(t *testing.T) {
	example := filepath.Join(harness.Root(t), "examples", "quickstart")
	config, err := os.ReadFile(filepath.Join(example, "main.tf"))
	must(t, err)
	tf := newTerraformDir(t, string(config))
	d := tf.dev
	t.Cleanup(func() {
		tf.run(t, "destroy", "-auto-approve").OK(t)
		ctx := harness.Context(t)
		if err := errors.Join(
			terraformGone(d.Client.Template(ctx, "web")),
			terraformGone(d.Client.Pool(ctx, "web")),
			terraformGone(d.Client.SnapshotPolicy(ctx, "rollouts")),
		); err != nil {
			t.Error(err)
		}
	})
	runProgram := func(interpreter, program string) {
		t.Run(program, func(t *testing.T) {
			path := filepath.Join(harness.Root(t), ".tools", interpreter)
			if _, err := os.Stat(path); err != nil {
				t.Skipf("`sudo make test` installs the SDKs: %v", err)
			}
			d.AwaitPool(t, "web", client.PoolStatus{Ready: 2})
			out := harness.Exec(t, d.Command(t, path, filepath.Join(example, program))).OK(t)
			if got := strings.Count(out, "serves hello"); got != 4 {
				t.Errorf("%d sandboxes served the page, want 4:\n%s", got, out)
			}
		})
	}

	tf.run(t, "apply", "-auto-approve").OK(t)
	runProgram("venv/bin/python", "main.py")

	d.Restart(t)
	if plan := tf.run(t, "plan", "-detailed-exitcode"); plan.Code != 0 {
		t.Errorf("after a restart the plan is not empty:\n%s%s", plan.Stdout, plan.Stderr)
	}
	runProgram("bin/node", "main.ts")
}
