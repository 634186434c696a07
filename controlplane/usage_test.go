package controlplane_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

func TestRemovingAHostLosesNoUsageUnsaid(t *testing.T) {
	c := startCluster(t)
	wantUsage := func(when string, cpu float64, missing string) {
		t.Helper()
		u := must(c.Usage(c.ctx, client.UsageQuery{}))
		if got := strings.Join(u.Missing, " "); len(u.Items) != 1 || u.Items[0].CPUSeconds != cpu || !strings.Contains(got, missing) || missing == "" && got != "" {
			t.Errorf("%s, usage is %+v; want %v CPU seconds and %q", when, u, cpu, missing)
		}
	}
	// work has a new host use 2 s of CPU time, and returns what keeps the host from telling of it.
	work := func() *atomic.Bool {
		var deaf atomic.Bool
		deaf.Store(true)
		c.host.Intercept(string(hostrpc.TakeActivity), func(_ context.Context, serve func()) error {
			if deaf.Load() {
				return rpc.Errorf(rpc.Internal, "broken")
			}
			serve()
			return nil
		})
		sb := c.createFor("7")
		c.runOutOfMemory(sb)
		check(t, c.DeleteSandbox(c.ctx, sb.ID))
		c.awaitIdleHost(0)
		return &deaf
	}
	remove := func() {
		check(t, c.RemoveHost(c.ctx, c.host.ID()))
		c.host = c.join(simhost.Config{})
		eventually(t, "the new host is ready", func() bool { h, err := c.Host(c.ctx, c.host.ID()); return err == nil && h.Ready })
	}

	work().Store(false)
	remove()
	wantUsage("after the removal of a host that answers", 2, "")

	deaf := work()
	must(c.DrainHost(c.ctx, c.host.ID()))
	deaf.Store(false)
	wantUsage("after a drain", 4, "")
	deaf.Store(true)
	wantUsage("when the drained host is off", 4, "")
	remove()
	wantUsage("after its removal", 4, "")

	work()
	wantUsage("while a host is lost", 4, "did not answer")
	remove()
	c.restart()
	wantUsage("after its removal and a restart", 4, "may be lost")
}
