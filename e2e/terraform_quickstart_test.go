package e2e

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

func destroyQuickstart(t *testing.T, tf terraformDir) {
	t.Helper()
	tf.run(t, "destroy", "-auto-approve").OK(t)
	ctx, api := harness.Context(t), tf.dev.Client
	if err := errors.Join(
		terraformGone(api.Template(ctx, "web")),
		terraformGone(api.Pool(ctx, "web")),
		terraformGone(api.SnapshotPolicy(ctx, "rollouts")),
	); err != nil {
		t.Error(err)
	}
}

// sdkPython returns a Python and the variables with which it finds the published SDK. The lab has
// only the libraries of the virtual environment, and runs them on its own Python.
func sdkPython(t *testing.T) (interpreter string, env []string) {
	t.Helper()
	venv := filepath.Join(harness.Root(t), ".tools", "venv")
	found, _ := filepath.Glob(filepath.Join(venv, "lib", "python*", "site-packages", "e2b"))
	if len(found) == 0 {
		lacksTool(t, "%s lacks E2B's SDK: run `sudo make deps`", venv)
	}
	if harness.Lab() {
		return "python3", []string{"PYTHONPATH=" + filepath.Dir(found[0])}
	}
	return filepath.Join(venv, "bin", "python"), nil
}

func TestQuickstartOnFirecracker(t *testing.T) {
	if harness.VMM() != "firecracker" {
		t.Skip("`sudo make test-lab` runs this")
	}
	python, env := sdkPython(t)
	tf := newTerraformDirFor(t, findTerraform(t), textOf(t, harness.Root(t), "examples/quickstart/main.tf"))
	d := tf.dev
	run := func(program string) string {
		cmd := d.Command(t, python, filepath.Join(harness.Root(t), program))
		cmd.Env = append(cmd.Env, env...)
		out := harness.Exec(t, cmd).OK(t)
		t.Logf("%s:\n%s", program, out)
		return out
	}
	hosts, err := d.Client.Hosts(harness.Context(t))
	must(t, err)
	if len(hosts) != 1 || hosts[0].Class.VMM != "firecracker" || hosts[0].Class.Accelerator != "kvm" {
		t.Fatalf("the hosts are %+v, want one with Firecracker on KVM", hosts)
	}
	t.Logf("the host's class is %+v", hosts[0].Class)

	t.Cleanup(func() { destroyQuickstart(t, tf) })
	tf.run(t, "apply", "-auto-approve").OK(t)
	d.AwaitPool(t, "web", client.PoolStatus{Ready: 2})
	// The kernel names this file for each vCPU that a process has.
	const withVCPUs = `find /proc/[0-9]*/fd -lname 'anon_inode:kvm-vcpu:*' 2>/dev/null | cut -d/ -f1-3 | while read p; do cat $p/comm; done`
	if vmms := harness.Exec(t, exec.Command("sh", "-c", withVCPUs)).Stdout; strings.Count(vmms, "firecracker") < 2 {
		t.Fatalf("the processes with a vCPU are %q, want a Firecracker for each warm sandbox", vmms)
	}
	wantEqual(t, "the sandboxes that served the page", strings.Count(run("examples/quickstart/main.py"), "serves hello"), 4)
	wantEqual(t, "the output of the pause and the fork", run("e2e/sdk/pause_fork.py"), "done")
}

func TestTerraformQuickstartWorksAcrossARestart(t *testing.T) {
	example := filepath.Join(harness.Root(t), "examples", "quickstart")
	config, err := os.ReadFile(filepath.Join(example, "main.tf"))
	must(t, err)
	tf := newTerraformDir(t, string(config))
	d := tf.dev
	t.Cleanup(func() { destroyQuickstart(t, tf) })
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
