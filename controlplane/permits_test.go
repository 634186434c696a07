package controlplane_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

// How many builds and background captures a simulated host, with its 2 CPUs, is given at once.
const buildPermits, capturePermits = 2, 8

// heldCalls keeps a host's calls of one method waiting, and counts them.
type heldCalls struct {
	// pass lets one call through for each value, and all once it is closed.
	pass chan struct{}

	mu        sync.Mutex
	now, most int
}

func holdCalls(h *simhost.Host, method string) *heldCalls {
	held := &heldCalls{pass: make(chan struct{})}
	h.Intercept(method, func(ctx context.Context, serve func()) error {
		held.add(1)
		select {
		case <-held.pass:
		case <-ctx.Done():
		}
		held.add(-1)
		serve()
		return nil
	})
	return held
}

func (h *heldCalls) add(n int) (now, most int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.now += n
	h.most = max(h.most, h.now)
	return h.now, h.most
}

func (h *heldCalls) await(t *testing.T, want int) {
	t.Helper()
	eventually(t, fmt.Sprintf("the host has %d calls at once", want), func() bool {
		now, _ := h.add(0)
		return now == want
	})
}

func wantAtMost(t *testing.T, permits int, hosts ...*heldCalls) {
	t.Helper()
	for _, h := range hosts {
		if _, most := h.add(0); most > permits {
			t.Errorf("a host had %d calls at once", most)
		}
	}
}

func TestBuildsSpreadOverHostsAndWaitForAnyOfThem(t *testing.T) {
	c := startCluster(t)
	second := c.join(simhost.Config{})
	a, b := holdCalls(c.host, buildCall), holdCalls(second, buildCall)
	var templates []client.Template
	submit := func(n int) {
		for range n {
			name := fmt.Sprint("t", len(templates))
			templates = append(templates, must(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: name, Run: []string{name}})))
		}
	}
	submit(2*buildPermits + 4)
	a.await(t, buildPermits)
	b.await(t, buildPermits)

	// Those that wait go to a host that joins, and then to the one that comes free.
	third := c.join(simhost.Config{})
	eventually(t, "the new host has run the builds that waited", func() bool { return len(third.Builds()) == 4 })
	must(c.CordonHost(c.ctx, third.ID()))
	submit(4)
	close(b.pass)
	eventually(t, "the second host has run the rest", func() bool { return len(second.Builds()) == buildPermits+4 })
	close(a.pass)
	for _, template := range templates {
		if build := c.await(template); build.Status != client.BuildReady {
			t.Errorf("a build is %s: %s", build.Status, build.Failure)
		}
	}
	wantAtMost(t, buildPermits, a, b)
}

func TestBackgroundCapturesWaitOnlyForTheirOwnHostAndTeamsTakeTurns(t *testing.T) {
	c := startCluster(t)
	const captureCall = string(hostrpc.Capture)
	expiring := func(team *client.Client, n int) (ids []string) {
		for range n {
			ids = append(ids, must(team.CreateSandbox(c.ctx, client.CreateSandboxRequest{AutoPause: true, TimeoutSeconds: 1})).ID)
		}
		return ids
	}
	other := c.addTeam("other")
	first := holdCalls(c.host, captureCall)
	ids := expiring(c.Client, 2*capturePermits)
	late := expiring(other, 1)[0]
	first.await(t, capturePermits)

	must(c.CordonHost(c.ctx, c.host.ID()))
	second := holdCalls(c.join(simhost.Config{}), captureCall)
	onSecond := expiring(c.Client, capturePermits+1)
	second.await(t, capturePermits)
	close(second.pass)
	for _, id := range onSecond {
		c.awaitState(id, client.SandboxPaused)
	}

	// Those deadlines came later, so by now all of the first host's are in line. The next permit is the
	// other team's, and so its sandbox is paused before all of the earlier ones are.
	for range capturePermits * 3 / 2 {
		calls := c.host.Calls(captureCall)
		first.pass <- struct{}{}
		if calls < len(ids)+1 {
			eventually(t, "the next capture begins", func() bool { return c.host.Calls(captureCall) > calls })
		}
	}
	eventually(t, "the other team's sandbox is paused", func() bool { return must(other.Sandbox(c.ctx, late)).State == client.SandboxPaused })
	close(first.pass)
	for _, id := range ids {
		c.awaitState(id, client.SandboxPaused)
	}
	wantAtMost(t, capturePermits, first, second)
}

func TestPauseAllWorksOnEveryHostAtOnce(t *testing.T) {
	c := startCluster(t)
	fill := func(h *simhost.Host) *heldCalls {
		for range capturePermits + 1 {
			c.create("base")
		}
		must(c.CordonHost(c.ctx, h.ID()))
		return holdCalls(h, string(hostrpc.Capture))
	}
	a := fill(c.host)
	b := fill(c.join(simhost.Config{}))
	done := async(func() error { return errOf(c.PauseAll(c.ctx, client.PauseAllRequest{})) })
	a.await(t, capturePermits)
	b.await(t, capturePermits)
	close(a.pass)
	close(b.pass)
	check(t, done())
	for _, sb := range c.list() {
		if sb.State != client.SandboxPaused {
			t.Errorf("a sandbox is %s", sb.State)
		}
	}
	wantAtMost(t, capturePermits, a, b)
}
