package controlplane_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

// awaitReports returns once the control plane has taken several more of the host's reports.
func (c *cluster) awaitReports() {
	before, _ := c.host.Reports()
	eventually(c.t, "the host reports", func() bool { answered, _ := c.host.Reports(); return answered > before+8 })
}

func TestANewLeaderLearnsTheVMsWithoutUpdatingThem(t *testing.T) {
	c := startCluster(t)
	var all []client.Sandbox
	for i := range 5 {
		all = append(all, must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "base", Env: map[string]string{"N": fmt.Sprint(i)}})))
	}
	c.stop()
	c.host.End(all[0].ID, hostrpc.WorkloadFault, "it panicked between two leaders")
	c.start()
	c.awaitIdleHost(4)
	c.awaitReports()
	_, before := c.host.Reports()
	c.awaitReports()
	if _, after := c.host.Reports(); after != before {
		t.Errorf("reports listed %d VMs that had not changed", after-before)
	}
	c.wantCalls(string(hostrpc.Update), 0)
	if got := must(c.Hosts(c.ctx))[0].Sandboxes; got != 4 {
		t.Errorf("the host is shown with %d sandboxes", got)
	}

	// The VMs are lost along with hostd, so no report says that they are gone.
	c.host.Down()
	c.host.Wipe()
	check(t, c.host.Up())
	for _, sb := range all {
		c.awaitState(sb.ID, client.SandboxEnded)
	}
}

func TestAChangeOfPolicyReachesVMsThatHaveNotChanged(t *testing.T) {
	for name, listsAll := range map[string]bool{"changes": false, "the first release": true} {
		t.Run(name, func(t *testing.T) {
			c := startBare(t)
			c.host = c.join(simhost.Config{ListsAll: listsAll})
			c.awaitHealth()
			pool := c.pool(client.PoolSpec{})
			sb := c.create("web")
			c.restart()
			c.awaitReports()
			if listsAll { // nothing else tells the new leader which settings the VM has
				eventually(t, "the VM is updated", func() bool { return c.host.Calls(string(hostrpc.Update)) > 0 })
			}
			policy := must(c.CreateSnapshotPolicy(c.ctx, client.SnapshotPolicySpec{Name: "rules", OnHostLoss: "restore"}))
			pool.Spec.SnapshotPolicyID = policy.ID
			must(c.UpdatePool(c.ctx, pool.ID, pool.Spec))
			eventually(t, "the VM has a lease", func() bool { return c.host.Guests()[0].Lease > 0 })
			c.awaitReports()
			policy.Spec.PauseAfterIdle = "1s"
			must(c.UpdateSnapshotPolicy(c.ctx, policy.ID, policy.Spec))
			c.awaitState(sb.ID, client.SandboxPaused)
		})
	}
}

func TestPullsSpreadOverTheHosts(t *testing.T) {
	c := startCluster(t)
	hosts, held := []*simhost.Host{c.host, c.join(simhost.Config{}), c.join(simhost.Config{})}, make(chan struct{})
	release := sync.OnceFunc(func() { close(held) })
	defer release()
	var waits []func() error
	for _, h := range hosts {
		h.Intercept(string(hostrpc.ResolveImage), func(_ context.Context, serve func()) error {
			<-held
			serve()
			return nil
		})
	}
	for i := range 2 * len(hosts) {
		ref := fmt.Sprint("r.test/task:", i)
		c.store.Publish(ref, imageOf(ref))
		waits = append(waits, async(func() error { return createIn(c.Client, ref) }))
	}
	pulls := func(i int) int { return hosts[i].Calls(string(hostrpc.ResolveImage)) }
	eventually(t, "all pulls have begun", func() bool { return pulls(0)+pulls(1)+pulls(2) == len(waits) })
	if pulls(0) != 2 || pulls(1) != 2 {
		t.Errorf("the hosts have %d, %d and %d pulls", pulls(0), pulls(1), pulls(2))
	}
	release()
	for _, wait := range waits {
		check(t, wait())
	}
}

// laggingConn holds back log entries on their way to one node. Heartbeats are smaller, and pass.
type laggingConn struct {
	net.Conn
	lags   func() bool
	over   <-chan struct{}
	writes atomic.Int32
}

func (c *laggingConn) Write(p []byte) (int, error) {
	const handshakeWrites, heartbeatBytes = 2, 350
	if c.writes.Add(1) > handshakeWrites && len(p) > heartbeatBytes && c.lags() {
		<-c.over
	}
	return c.Conn.Write(p)
}

func TestALaggingNodeDoesNotReachADeletedSandbox(t *testing.T) {
	testsize.OnlyFull(t, "it waits until a host's last answer is out of date")
	t.Run("fenced", func(t *testing.T) { deleteBehindALaggingNode(t, false, http.StatusBadGateway) })
	t.Run("an unfenced host shows that the node lags", func(t *testing.T) { deleteBehindALaggingNode(t, true, http.StatusOK) })
}

func deleteBehindALaggingNode(t *testing.T, unfenced bool, want int) {
	t.Parallel()
	var lagging atomic.Value
	n := newNodes(t, &simhost.Store{}, func(cfg *controlplane.Config) {
		cfg.SetDial(func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return &laggingConn{Conn: conn, lags: func() bool { return lagging.Load() == address }, over: t.Context().Done()}, nil
		})
	})
	n.found(n.newMember())
	n.addNode()
	n.addNode()
	n.host = n.join(simhost.Config{Unfenced: unfenced})
	n.awaitHealth()
	node := n.followers()[0]
	leader, follower := n.via(n.leader()), n.via(node)
	kept, deleted := leader.create("base"), leader.create("base")
	n.awaitReports()
	follower.guest(deleted)

	n.host.Mute(true)
	n.host.Intercept(string(hostrpc.Stop), func(context.Context, func()) error { return rpc.Errorf(rpc.Internal, "it does not arrive") })
	lagging.Store(node.cfg.ClusterListen)
	check(t, leader.DeleteSandbox(n.ctx, deleted.ID))
	for _, muted := range []bool{true, false} {
		if n.host.Mute(muted); !muted {
			n.awaitReports()
		}
		if res := follower.sendGuest(deleted, http.MethodGet, ""); res.status != want {
			t.Errorf("with the host's reports muted: %v, the deleted sandbox answers %d %s", muted, res.status, res.body)
		}
		follower.write(kept, "work")
	}
}
