package agent_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
)

// newGuestUnderSystemd also returns a script that moves its shell to a login session's cgroup, as logind would.
func newGuestUnderSystemd(t *testing.T) (g *guest, login string) {
	var session string
	g = newGuest(t, withCgroup(t), func(c *agent.Config) {
		session = filepath.Join(c.Processes.Cgroup, "user.slice", "session")
		c.Processes.Cgroup, c.Processes.UnderSystemd = filepath.Join(c.Processes.Cgroup, "commands"), true
	})
	if _, err := os.Stat("/proc/self/ns/time"); err != nil {
		t.Skip("this kernel has no time namespaces")
	}
	ensure.NoError(t, os.MkdirAll(session, 0o755))
	return g, "echo 0 >" + session + "/cgroup.procs"
}

func TestTimeoutKillsItsOwnProcessesInLoginSessions(t *testing.T) {
	g, login := newGuestUnderSystemd(t)
	g.output(sh("(" + login + " && " + daemon + " >/dev/null 2>&1 &)"))
	earlier := g.daemonPID()
	_, own := g.timeOut("("+login+" && "+daemon+" &); sleep 1000", "was killed")
	g.eventually("the command's daemon is dead", func() bool { return !alive(own) })
	equal(t, alive(earlier), true)
}

func TestTimeoutSparesThoseWhoseNamespaceTheCommandJoined(t *testing.T) {
	g, login := newGuestUnderSystemd(t)
	g.output(sh("(" + login + " && " + daemon + " >/dev/null 2>&1 &)"))
	earlier := g.daemonPID()
	time.Sleep(20 * time.Millisecond) // the kernel gives a process's start in steps of 10 ms
	g.timeOut(fmt.Sprintf("exec nsenter --time --target %d sh -c 'echo $$ >pid; exec sleep 1000'", earlier), "was killed")
	equal(t, alive(earlier), true)
}

func TestAnEntrypointsExitCanEndLoginSessions(t *testing.T) {
	g, login := newGuestUnderSystemd(t)
	g.output(sh("(" + login + " && " + daemon + " >/dev/null 2>&1 &)"))
	left := g.daemonPID()
	req := g.entrypointScript("true")
	req.EndsAll = true
	g.startEntrypoint(req)
	g.eventually("the session's daemon is dead", func() bool { return !alive(left) })
}

func TestKillReachesWhatSuRuns(t *testing.T) {
	g := newGuest(t)
	ensure.NoError(t, os.Symlink("/bin/sh", g.path("su"))) // like the real one, it waits for a child in another session
	write(t, g.path("script"), daemon+" & wait")
	stream := g.start(sh("./su script; true"))
	pid := g.daemonPID()
	ensure.NoError(t, g.Signal(g.ctx, stream.PID, envd.SIGKILL))
	g.eventually("su's program is dead", func() bool { return !alive(pid) })
}
