package controlplane_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

// freeze makes the host answer neither those methods nor pings. It goes on reporting.
func freeze(h *simhost.Host, methods ...string) {
	for _, method := range append(methods, string(hostrpc.PingStorage)) {
		h.Intercept(method, func(ctx context.Context, _ func()) error {
			<-ctx.Done()
			return ctx.Err()
		})
	}
}

func TestAnotherHostTakesOverFromAFrozenSweeper(t *testing.T) {
	testsize.OnlyFull(t, "it waits until a host counts as frozen")
	c := startCluster(t)
	sb := c.stored("deleted")
	c.awaitIdleHost(0)
	must(c.Collect(c.ctx))
	c.join(simhost.Config{})
	freeze(c.host, string(hostrpc.Sweep))
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	must(c.Collect(c.ctx))
	if left := c.store.Captures(); len(left) != 1 {
		t.Errorf("the store has %v", left)
	}
}

func TestCollectionGoesOnPastTheFrozenHomeOfVolumes(t *testing.T) {
	testsize.OnlyFull(t, "it waits until a host counts as frozen")
	c := startCluster(t)
	sb := c.stored("deleted")
	c.awaitIdleHost(0)
	for _, name := range []string{"kept", "one", "two"} {
		must(c.CreateVolume(c.ctx, client.VolumeSpec{Name: name}))
	}
	check(t, c.DeleteVolume(c.ctx, "one"))
	check(t, c.DeleteVolume(c.ctx, "two"))
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	before := c.host.Calls(string(hostrpc.DeleteVolume))
	freeze(c.host, string(hostrpc.DeleteVolume))
	wantError(t, errOf(c.Collect(c.ctx)), nil, "has not answered")
	if left, calls := c.store.Captures(), c.host.Calls(string(hostrpc.DeleteVolume))-before; len(left) != 1 || calls != 1 {
		t.Errorf("after %d calls to the frozen host, the store has %v", calls, left)
	}
}

func TestAHandInIsNotTrustedWhileAPassThatDoesNotKnowItDeletes(t *testing.T) {
	testsize.OnlyFull(t, "it waits for the loss of a host")
	c := startLeased(t, "end", 2*testLease)
	sb := c.resumed("base")
	other := c.join(simhost.Config{})
	c.host.Down()
	c.awaitState(sb.ID, client.SandboxEnded)
	eventually(t, "collection goes on", func() bool { return errOf(c.Collect(c.ctx)) == nil })
	before := c.store.Captures()

	// The sweep stands for one that has cleared a layer of the state that the host hands in.
	sweeping, deleting := make(chan struct{}), make(chan struct{})
	var once sync.Once
	other.Intercept(string(hostrpc.Sweep), func(_ context.Context, serve func()) error {
		once.Do(func() {
			close(sweeping)
			<-deleting
			for _, id := range c.store.Captures() {
				if !slices.Contains(before, id) {
					c.store.Remove(id)
				}
			}
		})
		serve()
		return nil
	})
	var uploaded atomic.Bool
	c.host.Intercept(string(hostrpc.WaitDurable), func(_ context.Context, serve func()) error {
		serve()
		uploaded.Store(true)
		return nil
	})
	collected := async(func() error { return errOf(c.Collect(c.ctx)) })
	<-sweeping
	check(t, c.host.Up())
	eventually(t, "the host uploads its state", uploaded.Load)
	await.Sleep(c.ctx, 500*time.Millisecond) // for a leader that would not wait
	close(deleting)
	check(t, collected())
	c.awaitIdleHost(0)
	if reason := c.get(sb.ID).End.Reason; strings.Contains(reason, "has since returned") {
		t.Errorf("a state that is not in the store was accepted: %s", reason)
	}
}
