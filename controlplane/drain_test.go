package controlplane_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

func (c *cluster) awaitDrain(h *simhost.Host, what string, holds func(client.Drain) bool) {
	c.t.Helper()
	eventually(c.t, what, func() bool { return holds(*must(c.Host(c.ctx, h.ID())).Drain) })
}

func (c *cluster) awaitDrained(h *simhost.Host) {
	c.t.Helper()
	c.awaitDrain(h, "the host is drained", func(d client.Drain) bool { return d.Done })
}

func (c *cluster) awaitBlocked(h *simhost.Host, why string) {
	c.t.Helper()
	c.awaitDrain(h, "the drain is blocked: "+why, func(d client.Drain) bool { return strings.Contains(d.Blocked, why) })
}

func TestACordonedHostKeepsWhatItHasAndTakesNothingNew(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{Warm: 1})
	sb := c.create("base")
	if h := must(c.CordonHost(c.ctx, "simulated")); !h.Cordoned || h.Drain != nil {
		t.Errorf("got %+v", h)
	}
	c.restart()
	wantError(t, errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web"})), client.ErrUnavailable, "cordoned")
	c.awaitIdleHost(1)
	c.write(sb, "still here")
	must(c.UncordonHost(c.ctx, c.host.ID()))
	c.awaitWarm(1)
	wantError(t, errOf(c.CordonHost(c.ctx, "nobody")), client.ErrNotFound, "nobody")
}

func TestADrainLosesNoWriteAndFailsNoRequest(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{MaxSandboxes: 6})
	var moving []client.Sandbox
	for range 6 {
		moving = append(moving, c.create("web"))
	}
	paused := c.create("base")
	c.write(paused, "asleep")
	c.host.StallUploads(true)
	c.quickPause(paused.ID)
	other := c.join(simhost.Config{})

	var stop atomic.Bool
	var writers sync.WaitGroup
	for _, sb := range moving {
		writers.Go(func() {
			for i := 0; !stop.Load() && !t.Failed(); i++ {
				var g simhost.Guest
				put, got := c.sendGuest(sb, http.MethodPut, fmt.Sprint(i)), c.sendGuest(sb, http.MethodGet, "")
				if got.into(&g); put.status != http.StatusOK || g.Memory != fmt.Sprint(i) || g.Disk != g.Memory {
					t.Errorf("write %d: %s, and then %s", i, put.body, got.body)
				}
			}
		})
	}
	must(c.DrainHost(c.ctx, c.host.ID()))
	c.awaitDrain(c.host, "moves wait for the store", func(d client.Drain) bool { return d.Uploads == 5 && d.Sandboxes == 6 && !d.Done })
	wantError(t, c.RemoveHost(c.ctx, c.host.ID()), client.ErrConflict, "drain it first")
	c.host.StallUploads(false)
	c.awaitDrained(c.host)
	stop.Store(true)
	writers.Wait()

	for _, sb := range moving {
		if now := c.get(sb.ID); now.Host != other.ID() || now.AccessToken != sb.AccessToken || !now.Deadline.Equal(sb.Deadline) || now.Restored != nil {
			t.Errorf("%+v has become %+v", sb, now)
		}
	}
	check(t, c.RemoveHost(c.ctx, c.host.ID()))
	c.wantGuest(c.resume(paused.ID), "asleep", "asleep")
}

func TestASandboxThatCannotMoveRunsOnWhereItIs(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	c.write(sb, "kept")
	c.join(simhost.Config{CPU: "another"})
	must(c.DrainHost(c.ctx, c.host.ID()))
	if c.awaitBlocked(c.host, "no other host is of its class"); c.host.Calls(string(hostrpc.Capture)) > 0 {
		t.Error("it was captured with nowhere to go")
	}

	must(c.CordonHost(c.ctx, c.host.ID()))
	other := c.join(simhost.Config{})
	other.Intercept(string(hostrpc.Start), func(context.Context, func()) error { return rpc.Errorf(rpc.Damaged, "this is another store") })
	must(c.DrainHost(c.ctx, c.host.ID()))
	c.awaitBlocked(c.host, "this is another store")
	c.wantGuest(sb, "kept", "kept")

	other.Intercept(string(hostrpc.Start), nil)
	c.awaitDrained(c.host)
	c.wantGuest(sb, "kept", "kept")
}

// stopInMidMove drains the host to a new one, which becomes c.host, and stops the server before it
// hears that the sandbox has started there.
func (c *cluster) stopInMidMove() (from *simhost.Host) {
	from = c.host
	c.host = c.join(simhost.Config{})
	reached, release := c.holdReply(string(hostrpc.Start))
	must(c.DrainHost(c.ctx, from.ID()))
	<-reached
	c.stop()
	release()
	return from
}

func TestADrainGoesOnUnderTheNextLeader(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	c.write(sb, "in transit")
	from := c.stopInMidMove()
	c.start()

	c.awaitDrained(from)
	if got := c.awaitState(sb.ID, client.SandboxRunning); got.Host != c.host.ID() || got.Restored != nil {
		t.Errorf("got %+v", got)
	}
	c.wantGuest(sb, "in transit", "in transit")
	c.awaitIdleHost(1)
}

func TestAHostIsNotDrainedWhileASandboxMayComeBackToIt(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	from := c.stopInMidMove()
	for _, h := range []*simhost.Host{from, c.host} {
		h.Intercept(string(hostrpc.Start), func(context.Context, func()) error { return rpc.Errorf(rpc.Busy, "not now") })
	}
	c.start()

	eventually(t, "the sandbox has no VM", func() bool { return c.get(sb.ID).Dozing })
	if d := must(c.Host(c.ctx, from.ID())).Drain; d.Done || d.Sandboxes != 1 {
		t.Errorf("while the sandbox waits for a host, the drain is %+v", d)
	}
	c.host.Intercept(string(hostrpc.Start), nil)
	c.awaitDrained(from)
	if got := c.get(sb.ID); got.Dozing || got.Host != c.host.ID() {
		t.Errorf("got %+v", got)
	}
}
