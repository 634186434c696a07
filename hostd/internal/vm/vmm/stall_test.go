package vmm

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestOnlyAProcessThatSleepsForNoFileIsEndedAsStalled(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root, for a PID namespace")
	}
	input, open, err := os.Pipe()
	ensure.NoError(t, err)
	defer input.Close()
	defer open.Close()
	launch := func(program string, args ...string) (*Process, string) {
		jail := Jail{Dir: t.TempDir(), Input: input, Enter: func(*syscall.SysProcAttr) (func(), error) { return func() {}, nil }}
		p := ensure.Value(Launch(jail, Command{Path: ensure.Value(exec.LookPath(program)), Args: args}))
		t.Cleanup(func() {
			p.Kill()
			<-p.Done()
			p.Close()
		})
		return p, jail.Dir
	}
	reading, _ := launch("cat")
	frozen, dir := launch("sleep", "1000")
	ensure.NoError(t, Signal(dir, unix.SIGSTOP))
	asleep, _ := launch("sleep", "1000")
	defer reading.EndIfStalled(30*time.Millisecond, "it read")()
	defer frozen.EndIfStalled(30*time.Millisecond, "it was frozen")()
	defer asleep.EndIfStalled(300*time.Millisecond, "it slept")()

	ensure.Eventually(t, "only the reader waits for a file", func() bool { return reading.WaitsForFile() && !asleep.WaitsForFile() })
	<-asleep.Done()
	if !strings.Contains(asleep.Fault(), "no progress for 300ms while it slept") || reading.Fault()+frozen.Fault() != "" {
		t.Errorf("the faults are %q, %q and %q", asleep.Fault(), reading.Fault(), frozen.Fault())
	}
}
