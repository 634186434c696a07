package controlplane_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

// strand returns a cluster whose first host is lost with the newest state of the sandbox.
func strand(t *testing.T) (*cluster, client.Sandbox) {
	testsize.OnlyFull(t, "it waits until a host is lost, and then for as long as makes one count as frozen")
	c := startLeased(t, "end", 2*testLease)
	sb := c.resumed("base")
	c.join(simhost.Config{})
	c.host.Down()
	c.awaitState(sb.ID, client.SandboxEnded)
	return c, sb
}

func TestAHandInLetsCollectionGoOnWhenItsStorageServerFreezes(t *testing.T) {
	c, _ := strand(t)
	var frozen, givenUp atomic.Bool
	c.host.Intercept(string(hostrpc.PingStorage), func(ctx context.Context, serve func()) error {
		if frozen.Load() {
			<-ctx.Done()
		}
		serve()
		return nil
	})
	c.host.Intercept(string(hostrpc.Verify), func(ctx context.Context, _ func()) error {
		frozen.Store(true)
		<-ctx.Done()
		givenUp.Store(true)
		return ctx.Err()
	})
	check(t, c.host.Up())
	eventually(t, "the host verifies its state", frozen.Load)
	ctx, cancel := context.WithTimeout(c.ctx, time.Minute)
	defer cancel()
	must(c.Collect(ctx))
	eventually(t, "the call is given up", givenUp.Load)
}

func TestAHandInWaitsForAStorageServerThatKnowsNoPings(t *testing.T) {
	c, sb := strand(t)
	c.host.Intercept(string(hostrpc.PingStorage), func(context.Context, func()) error { return rpc.Errorf(rpc.Unavailable, "status 404") })
	waited := make(chan bool, 1)
	c.host.Intercept(string(hostrpc.Verify), func(ctx context.Context, serve func()) error {
		waited <- await.Sleep(ctx, 32*time.Second)
		serve()
		return nil
	})
	if check(t, c.host.Up()); !<-waited {
		t.Fatal("the call was given up")
	}
	eventually(t, "the state is handed in", func() bool { return strings.Contains(c.get(sb.ID).End.Reason, "has since returned") })
}
