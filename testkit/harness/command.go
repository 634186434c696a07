package harness

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testsize"
)

// Result is how a command ended, in a sandbox or on the host.
type Result struct {
	Code           int
	Stdout, Stderr string
}

// OK fails the test unless the command succeeded. It returns the output without the white space
// around it.
func (r Result) OK(t testing.TB) string {
	t.Helper()
	if r.Code != 0 {
		t.Fatalf("exit code %d\n%s%s", r.Code, r.Stdout, r.Stderr)
	}
	return strings.TrimSpace(r.Stdout)
}

// Command prepares a program on the host as the instance's user would run it. Its environment is
// PATH, an empty HOME and what `warren env` prints.
func (d *Instance) Command(t testing.TB, program string, args ...string) *exec.Cmd {
	t.Helper()
	home := filepath.Join(d.dir, "home")
	ensure.NoError(t, os.MkdirAll(home, 0o700))
	// A program such as Terraform takes many steps, and at full size builds large templates.
	ctx, cancel := context.WithTimeout(context.Background(), testsize.Pick(3*waitLimit(), 15*waitLimit()))
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = slices.Concat([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + home, "CHECKPOINT_DISABLE=1"}, d.exports)
	cmd.WaitDelay = time.Second
	return cmd
}

// Warren runs the CLI against the instance.
func (d *Instance) Warren(t testing.TB, args ...string) Result {
	t.Helper()
	return Exec(t, d.Command(t, d.warren, args...))
}

// Exec runs a program on the host to its end, whatever its exit code.
func Exec(t testing.TB, cmd *exec.Cmd) Result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatalf("%s: %v\n%s%s", cmd, err, &stdout, &stderr)
	}
	return Result{Code: cmd.ProcessState.ExitCode(), Stdout: stdout.String(), Stderr: stderr.String()}
}
