package e2e

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// digest stands for a long stream.
type digest struct {
	size int64
	crc  uint32
}

func (d *digest) Write(p []byte) (int, error) {
	d.size, d.crc = d.size+int64(len(p)), crc32.Update(d.crc, crc32.IEEETable, p)
	return len(p), nil
}

func TestLongOutputArrivesWholeBesideAStalledReader(t *testing.T) {
	testsize.OnlyFull(t, "it fills every buffer on the way")
	sb := createServed(t, harness.Shared(t))
	stalled, err := sb.Agent.Start(t.Context(), harness.Script("", "exec yes"))
	must(t, err)
	defer stalled.Close()

	const line = "0123456789abcde\n"
	size := testsize.Pick(4<<20, 100<<20)
	var got, want digest
	_, _ = want.Write(bytes.Repeat([]byte(line), size/len(line)))
	script := fmt.Sprintf("yes %s | head -c %d; exit 7", strings.TrimSpace(line), size)
	exit, err := sb.Agent.Run(t.Context(), harness.Script("", script), &got, io.Discard)
	must(t, err)
	wantEqual(t, "the exit code", exit.Code, 7)
	wantEqual(t, "the output", got, want)
}

// watchResident returns a function that gives the most memory that a process has held since.
func watchResident(t *testing.T, pid int) (peakMiB func() int) {
	// This resets the kernel's record of the peak.
	must(t, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", pid), []byte("5"), 0))
	return func() (peak int) {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		must(t, err)
		_, rest, _ := strings.Cut(string(status), "VmHWM:")
		_, err = fmt.Sscan(rest, &peak)
		must(t, err)
		return peak >> 10
	}
}

func TestALargeFileGoesUpAndDownInBoundedMemory(t *testing.T) {
	d := harness.Shared(t)
	sb := createServed(t, d)
	peaks := map[harness.Child]func() int{}
	for _, child := range []harness.Child{harness.Server, harness.Hostd} {
		peaks[child] = watchResident(t, d.PID(t, child))
	}
	const path = `/home/user/a b/"50%" 'é' $(true)`
	var sent, received digest
	content := io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), testsize.Pick[int64](4<<20, 2<<30)), &sent)
	must(t, sb.Agent.WriteFile(t.Context(), "", path, content))
	body, err := sb.Agent.ReadFile(t.Context(), "", path)
	must(t, err)
	_, err = io.Copy(&received, body)
	must(t, errors.Join(err, body.Close()))
	wantEqual(t, "the download", received, sent)
	wantEqual(t, "the name in the guest", sb.Sh(t, "printf %s ~/a?b/*"), path)
	for child, peak := range peaks {
		if t.Logf("%s held at most %d MiB while %d MiB went each way", child, peak(), sent.size>>20); peak() >= 200 {
			t.Errorf("%s held too much", child)
		}
	}
}

func TestAGuestThatRunsOutKeepsItsAgentAndSaysOfWhat(t *testing.T) {
	testsize.OnlyFull(t, "it fills a guest three times over")
	sb := createServed(t, harness.Shared(t))
	wantFailure := func(script, cause string) {
		t.Helper()
		exit, err := sb.Agent.Run(harness.Context(t), harness.Script("", script), io.Discard, io.Discard)
		if err != nil || exit.Code == 0 || !strings.Contains(exit.Error, cause) {
			t.Errorf("%s: got %+v, %v, want a failure that names %s", script, exit, err, cause)
		}
		wantEqual(t, "the next command", sb.Sh(t, "echo alive"), "alive")
	}
	wantFailure("exec tail /dev/zero", "ran out of memory")

	// Thousands of emulated processes would take minutes, so the limit is lowered.
	sb.Sudo(t, `for limit in /sys/fs/cgroup/*/pids.max; do [ "$(cat $limit)" = max ] || echo 20 >$limit; done`)
	wantFailure("for i in $(seq 40); do sleep 2 & done", "ran out of PIDs")

	sb.Sudo(t, "fallocate -l 1T /full 2>/dev/null; cat /dev/zero >/rest 2>/dev/null; true")
	err := sb.Agent.WriteFile(harness.Context(t), "", "/more", bytes.NewReader(make([]byte, 64<<20)))
	if err == nil || !strings.Contains(err.Error(), "space") {
		t.Errorf("an upload to a full disk: %v", err)
	}
	wantEqual(t, "the next command", sb.Sh(t, "echo alive"), "alive")
}

// startWaiting returns a program's further output, once it has started its command.
func startWaiting(t *testing.T, d *harness.Dev, program, sandbox string) *bufio.Scanner {
	cmd := d.Command(t, sdkInterpreter(t, program), filepath.Join(harness.Root(t), "e2e", "sdk", program), sandbox)
	cmd.Stderr = t.Output()
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	lines := bufio.NewScanner(stdout)
	if !lines.Scan() || lines.Text() != "started" {
		t.Fatalf("%s printed %q", program, lines.Text())
	}
	return lines
}

func TestAVMKilledUnderACommandGivesATypedError(t *testing.T) {
	d := harness.Shared(t)
	sb := createServed(t, d)
	command, err := sb.Agent.Start(harness.Context(t), harness.Script("", "exec sleep 3600"))
	must(t, err)
	programs := map[string]*bufio.Scanner{}
	if testsize.Full() {
		for _, program := range []string{"killed.py", "killed.ts"} {
			programs[program] = startWaiting(t, d, program, sb.ID)
		}
	}
	killed := time.Now()
	for _, p := range d.Processes() {
		if len(p.Cgroups) > 0 { // the sandbox's VMM, and those that wait for later ones
			_ = syscall.Kill(p.PID, syscall.SIGKILL)
		}
	}
	if _, err := command.Wait(nil, nil); !errors.Is(err, envd.Unavailable) {
		t.Errorf("the command: got %v, want it unavailable", err)
	}
	if err := sb.Agent.Health(harness.Context(t)); !errors.Is(err, envd.Unavailable) {
		t.Errorf("the health check: got %v, want it unavailable", err)
	}
	t.Logf("the client knew after %v", time.Since(killed))
	for program, lines := range programs {
		lines.Scan()
		t.Logf("%s knew within %v: %s", program, time.Since(killed), lines.Text())
		if !regexp.MustCompile(`^SandboxNotRunning(Exception|Error): `).MatchString(lines.Text()) {
			t.Errorf("%s did not learn that the sandbox has ended", program)
		}
	}
}
