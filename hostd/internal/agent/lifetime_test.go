package agent_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

// withCgroup gives commands cgroups, as in a guest.
func withCgroup(t *testing.T) func(*agent.Config) {
	testnet.Require(t)
	for line := range strings.Lines(read(t, "/proc/self/mounts")) {
		if fields := strings.Fields(line); fields[2] == "cgroup2" {
			dir := filepath.Join(fields[1], testnet.CgroupParent(), t.Name())
			if err := os.MkdirAll(dir, 0o755); err == nil {
				return func(c *agent.Config) { c.Processes.Cgroup = dir }
			}
		}
	}
	t.Skip("this machine has no writable cgroup v2 hierarchy")
	return nil
}

// daemon is a script that starts a process in a session of its own, which writes its PID to a file.
const daemon = `setsid sh -c 'echo $$ > pid.new; mv pid.new pid; exec sleep 1000'`

func (g *guest) daemonPID() (pid int) {
	g.t.Helper()
	g.eventually("the daemon has started", func() bool {
		data, _ := os.ReadFile(g.path("pid"))
		pid, _ = strconv.Atoi(strings.TrimSpace(string(data)))
		return pid != 0
	})
	g.t.Cleanup(func() {
		if alive(pid) {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	})
	return pid
}

func alive(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

// timeOut runs the script until a timeout comes after its daemon has started, however slow the machine.
func (g *guest) timeOut(script, cause string) (stdout string, pid int) {
	g.t.Helper()
	cmd := sh(script)
	for cmd.Timeout = 300 * time.Millisecond; ; cmd.Timeout *= 2 {
		_ = os.Remove(g.path("pid"))
		var out strings.Builder
		_, err := g.Run(g.ctx, cmd, &out, nil)
		if !errors.Is(err, envd.DeadlineExceeded) {
			g.t.Fatalf("got %v, want a timeout", err)
		}
		if _, statErr := os.Stat(g.path("pid")); statErr == nil && strings.Contains(err.Error(), cause) {
			return out.String(), g.daemonPID()
		}
	}
}

func TestTimeoutKillsTheWholeTree(t *testing.T) {
	g := newGuest(t, withCgroup(t))
	stdout, pid := g.timeOut("echo before; ("+daemon+" &); sleep 1000", "was killed")
	equal(t, stdout, "before\n")
	g.eventually("the daemon is dead", func() bool { return !alive(pid) })
	equal(t, g.output(sh("echo next")), "next\n")
}

func TestTimeoutSparesWhatAnExitedCommandLeft(t *testing.T) {
	g := newGuest(t, withCgroup(t))
	_, pid := g.timeOut(daemon+" &", "keeps running")
	equal(t, alive(pid), true)
}

func TestTimeoutSparesTheServersOfEarlierCommands(t *testing.T) {
	g := newGuest(t, withCgroup(t))
	g.output(sh(daemon + " >/dev/null 2>&1 &"))
	pid := g.daemonPID()
	_, err := g.Run(g.ctx, envd.Command{Cmd: "sleep", Args: []string{"1000"}, Timeout: time.Millisecond}, nil, nil)
	wantCode(t, err, envd.DeadlineExceeded)
	equal(t, alive(pid), true)
}

func TestTimeoutOutlivesADroppedStream(t *testing.T) {
	g := newGuest(t)
	stream := g.start(envd.Command{Cmd: "sleep", Args: []string{"1000"}, Timeout: 200 * time.Millisecond})
	stream.Close()
	again, err := g.Connect(g.ctx, envd.Selector{PID: stream.PID})
	ensure.NoError(t, err)
	_, err = again.Wait(nil, nil)
	wantCode(t, err, envd.DeadlineExceeded)
	equal(t, alive(stream.PID), false)
}

func TestTimeoutOfConnectLeavesTheCommandRunning(t *testing.T) {
	g := newGuest(t)
	pid := g.start(sh("sleep 1000")).PID
	next := g.stream(envd.PathConnect, []any{envd.ProcessRequest{Process: envd.Selector{PID: pid}}}, envd.HeaderTimeout, "20")
	contains(t, next(), `"start"`)
	contains(t, next(), `"deadline_exceeded"`)
	equal(t, len(g.running()), 1)
}

func TestEndWaitsForOutputFromTheBackground(t *testing.T) {
	g := newGuest(t)
	equal(t, g.output(sh("(while kill -0 $$ 2>/dev/null; do sleep 0.01; done; echo late) & echo early")), "early\nlate\n")
}

func TestKillEndsACommandWhoseOutputADaemonHolds(t *testing.T) {
	g := newGuest(t)
	stream := g.start(sh("sleep 1000 & echo $!; " + daemon + " & wait"))
	pid := g.daemonPID()
	ensure.NoError(t, g.Signal(g.ctx, stream.PID, envd.SIGKILL))
	stdout, exit := g.wait(stream)
	equal(t, exit.Status, "signal: killed")
	child, err := strconv.Atoi(strings.TrimSpace(stdout))
	ensure.NoError(t, err)
	g.eventually("the child in the command's group is dead", func() bool { return !alive(child) })
	equal(t, alive(pid), true)
}

func TestOutputAndExitSurviveADroppedStream(t *testing.T) {
	g := newGuest(t)
	cmd := sh("echo one; read x; echo two; exit 5")
	cmd.Stdin, cmd.Tag = true, "job"
	first := g.start(cmd)
	_, err := first.Wait(dropAfterWrite{first}, nil)
	wantCode(t, err, envd.Unavailable)
	ensure.NoError(t, g.SendInput(g.ctx, first.PID, []byte("\n")))
	g.eventually("the command has ended", func() bool { return len(g.running()) == 0 })

	for offset, want := range map[int64]string{first.Offset: "two\n", 0: "one\ntwo\n", 8: ""} {
		stream, err := g.ConnectAt(g.ctx, envd.Selector{Tag: "job"}, offset)
		ensure.NoError(t, err)
		equal(t, stream.Offset, offset)
		got, exit := g.wait(stream)
		equal(t, got, want)
		equal(t, exit.Code, 5)
	}
	_, err = g.ConnectAt(g.ctx, envd.Selector{Tag: "job"}, 9)
	wantCode(t, err, envd.OutOfRange)
	_, err = g.Connect(g.ctx, envd.Selector{Tag: "other"})
	wantCode(t, err, envd.NotFound)
}

type dropAfterWrite struct{ stream *envd.Stream }

func (d dropAfterWrite) Write(p []byte) (int, error) {
	d.stream.Close()
	return len(p), nil
}

func TestConnectDoesNotRepeatOutput(t *testing.T) {
	g := newGuest(t)
	first := g.start(sh("echo once"))
	g.wait(first)
	again, err := g.Connect(g.ctx, envd.Selector{PID: first.PID})
	ensure.NoError(t, err)
	got, exit := g.wait(again)
	equal(t, got, "")
	equal(t, exit.Exited, true)
}

func TestOldResultsKeepTheirExitAndLoseTheirOutput(t *testing.T) {
	g := newGuest(t)
	var pids []int
	for range 10 {
		stream := g.start(sh("head -c 1000000 /dev/zero; exit 2"))
		g.wait(stream)
		pids = append(pids, stream.PID)
	}
	_, err := g.ConnectAt(g.ctx, envd.Selector{PID: pids[0]}, 0)
	wantCode(t, err, envd.OutOfRange)
	oldest, err := g.Connect(g.ctx, envd.Selector{PID: pids[0]})
	ensure.NoError(t, err)
	_, exit := g.wait(oldest)
	equal(t, exit.Code, 2)
	newest, err := g.ConnectAt(g.ctx, envd.Selector{PID: pids[9]}, 0)
	ensure.NoError(t, err)
	got, _ := g.wait(newest)
	equal(t, len(got), 1000000)
}

func TestStalledReaderHoldsUpNoOther(t *testing.T) {
	g := newGuest(t)
	const size = 32 << 20 // more than the lag allowed and the sockets' buffers together
	cmd := sh(fmt.Sprintf("read x; head -c %d /dev/zero", size))
	cmd.Stdin = true
	stalled := g.start(cmd)
	healthy, err := g.Connect(g.ctx, envd.Selector{PID: stalled.PID})
	ensure.NoError(t, err)
	ensure.NoError(t, g.SendInput(g.ctx, stalled.PID, []byte("\n")))
	exit, err := healthy.Wait(nil, nil)
	ensure.NoError(t, err)
	equal(t, exit.Code, 0)
	equal(t, healthy.Offset, size)
	_, err = stalled.Wait(nil, nil)
	wantCode(t, err, envd.DataLoss)
}
