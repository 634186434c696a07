package agent_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func (g *guest) entrypointScript(script string) envd.EntrypointRequest {
	return envd.EntrypointRequest{Entrypoint: &[]string{"/bin/sh", "-c"}, Cmd: []string{script}, Cwd: g.home}
}

func (g *guest) startEntrypoint(req envd.EntrypointRequest) envd.EntrypointStatus {
	g.t.Helper()
	status, err := g.StartEntrypoint(g.ctx, req)
	ensure.NoError(g.t, err)
	return status
}

func (g *guest) watch(req envd.FollowRequest) *envd.Watch {
	g.t.Helper()
	watch, err := g.WatchEntrypoint(g.ctx, req)
	ensure.NoError(g.t, err)
	g.t.Cleanup(watch.Close)
	return watch
}

// readUntil returns the output before the status that has that many ends. Standard error is in brackets.
func (g *guest) readUntil(watch *envd.Watch, ends int) (string, envd.EntrypointStatus) {
	g.t.Helper()
	var text strings.Builder
	for {
		event, err := watch.Next()
		ensure.NoError(g.t, err)
		switch out := event.Output; {
		case out != nil && out.Stderr:
			fmt.Fprintf(&text, "[%s]", out.Data)
		case out != nil:
			text.Write(out.Data)
		case event.Status != nil && event.Status.Ends >= ends:
			return text.String(), *event.Status
		}
	}
}

func (g *guest) entrypointLog(ends int) (string, envd.EntrypointStatus) {
	g.t.Helper()
	return g.readUntil(g.watch(envd.FollowRequest{Output: true}), ends)
}

func TestTheImagesEntrypointRunsOnceWithTheSandboxsVariables(t *testing.T) {
	g := newGuest(t)
	id := identity("one")
	id.Command = &hostrpc.ImageCommand{Entrypoint: []string{"/bin/sh", "-c"}, Cmd: []string{`printf %s "$E2B_SANDBOX_ID $PWD <$0>"; printf e >&2; exit 3`, ""}}
	_, err := g.greet(id)
	ensure.NoError(t, err)
	journal := func() []hostrpc.Event {
		g.control.HTTP.Transport.(controlTransport).RoundTripper.(interface{ CloseIdleConnections() }).CloseIdleConnections()
		return ensure.Value(agentapi.GetJournal.Call(g.ctx, g.control, rpc.Empty{}))
	}
	if events := journal(); len(events) != 1 || !events[0].Skipped || !strings.HasPrefix(events[0].Command, "/bin/sh -c printf") {
		t.Errorf("before the start, the journal has %+v", events)
	}

	g.startEntrypoint(envd.EntrypointRequest{Once: true})
	output, status := g.entrypointLog(1)
	equal(t, output, "one / <>[e]")
	equal(t, status.ExitCode, 3)
	equal(t, g.startEntrypoint(envd.EntrypointRequest{Once: true}).StartedAt.Equal(status.StartedAt), true)
	if events := journal(); len(events) != 2 || events[0].Skipped || events[1].Exit.Code != 3 {
		t.Errorf("after the run, the journal has %+v", events)
	}
}

func TestAnEntrypointThatCannotStartSaysWhy(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("plain"), "")
	for i, c := range []struct {
		image *hostrpc.ImageCommand
		why   string
		code  int
	}{
		{nil, "an earlier release", 128},
		{&hostrpc.ImageCommand{Entrypoint: []string{""}}, "no ENTRYPOINT and no CMD", 128},
		{&hostrpc.ImageCommand{Cmd: []string{"no-such-program"}}, "not found in PATH", 127},
		{&hostrpc.ImageCommand{Cmd: []string{"/no/such/program"}}, "no such file or directory", 127},
		{&hostrpc.ImageCommand{Cmd: []string{g.path("plain")}}, "permission denied", 126},
	} {
		g.setDefaults(agentapi.Defaults{User: "me", Command: c.image})
		_, err := g.StartEntrypoint(g.ctx, envd.EntrypointRequest{Once: true})
		wantCode(t, err, envd.InvalidArgument)
		contains(t, fmt.Sprint(err), c.why)
		details := ensure.Value(g.Entrypoint(g.ctx))
		contains(t, details.Error, c.why)
		equal(t, [2]int{details.Ends, details.ExitCode}, [2]int{i + 1, c.code})
	}
}

func TestAnEntrypointsExitCanEndAllOtherProcesses(t *testing.T) {
	g := newGuest(t, withCgroup(t))
	inside := sh(daemon + " &")
	inside.InEntrypoint = true
	_, err := g.Start(g.ctx, inside)
	wantCode(t, err, envd.FailedPrecondition)

	req := g.entrypointScript("sleep 1000 & read line; echo $line")
	req.EndsAll, req.Stdin = true, true
	for run := 1; run <= 2; run++ { // the second shows that the kill has left the cgroups usable
		pid := g.startEntrypoint(req).PID
		_, err = g.StartEntrypoint(g.ctx, req)
		wantCode(t, err, envd.AlreadyExists)
		g.output(sh("rm -f pid"))
		g.output(inside) // ends, though the daemon holds its output
		left := g.daemonPID()
		sleeper := g.start(envd.Command{Cmd: "sleep", Args: []string{"1000"}, InEntrypoint: true})

		ensure.NoError(t, g.SendInput(g.ctx, pid, []byte("bye\n")))
		output, status := g.entrypointLog(run)
		equal(t, output, strings.Repeat("bye\n", run))
		equal(t, status.Running(), false)
		equal(t, alive(left), false)
		_, exit := g.wait(sleeper)
		equal(t, exit.ShellCode(), 137)
		_, err = g.Start(g.ctx, inside)
		wantCode(t, err, envd.FailedPrecondition)
	}
}

func TestStoppingAndRestartingAnEntrypoint(t *testing.T) {
	g := newGuest(t)
	req := g.entrypointScript("trap '' TERM; touch ready; exec sleep 1000")
	first := g.startEntrypoint(req)
	g.output(sh("until rm ready; do sleep 0.01; done"))
	watch := g.watch(envd.FollowRequest{})

	req.Restart = &envd.StopRequest{Signal: envd.SIGTERM, Grace: 10 * time.Millisecond}
	if second := g.startEntrypoint(req); second.PID == first.PID || second.ExitCode != 137 {
		t.Errorf("a restart of %+v gave %+v", first, second)
	}
	_, between := g.readUntil(watch, 1)
	equal(t, between.Running(), true)

	const sigusr1 = 10
	stopped := ensure.Value(g.StopEntrypoint(g.ctx, envd.StopRequest{Signal: sigusr1, Grace: -1}))
	equal(t, stopped.WasRunning, true)
	equal(t, stopped.Status.ExitCode, 128+sigusr1)
	equal(t, ensure.Value(g.StopEntrypoint(g.ctx, envd.StopRequest{Signal: envd.SIGKILL})).WasRunning, false)
}

func TestOnlyAPacedWatchHoldsUpAnEntrypoint(t *testing.T) {
	const size = 24 << 20
	g := newGuest(t)
	paced, stalled := g.watch(envd.FollowRequest{Output: true, Paced: true}), g.watch(envd.FollowRequest{Output: true})
	g.startEntrypoint(g.entrypointScript(fmt.Sprint("head -c ", size, " /dev/zero")))
	output, _ := g.readUntil(paced, 1)
	equal(t, len(output), size)

	var err error
	for err == nil {
		_, err = stalled.Next()
	}
	wantCode(t, err, envd.DataLoss)
	if kept, _ := g.entrypointLog(1); len(kept) < 7<<20 || len(kept) > 9<<20 {
		t.Errorf("the log has kept %d bytes", len(kept))
	}
}
