package controlplane_test

import (
	"context"
	"errors"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

// pauseWhenIdle gives the pool a policy that pauses after a second.
func (c *cluster) pauseWhenIdle(pool client.Pool) {
	pool.Spec.SnapshotPolicyID = must(c.CreateSnapshotPolicy(c.ctx, client.SnapshotPolicySpec{Name: "idle", PauseAfterIdle: "1s"})).ID
	must(c.UpdatePool(c.ctx, pool.ID, pool.Spec))
}

func TestASandboxWhoseHostCannotEnforceItsRulesPausesWhenIdle(t *testing.T) {
	c := startBare(t)
	c.host = c.join(simhost.Config{NoEgressProxy: true, ListsAll: true})
	c.awaitHealth()
	pool := c.pool(client.PoolSpec{})
	sb := c.create("web")
	pool.Spec.Proxy = &client.EgressProxy{Address: "proxy.test:1080"}
	c.pauseWhenIdle(pool)
	c.awaitState(sb.ID, client.SandboxPaused)
}

func TestASandboxWhoseUpdatesFailPausesWhenIdle(t *testing.T) {
	c := startCluster(t)
	pool := c.pool(client.PoolSpec{})
	sb := c.create("web")
	c.host.Intercept(string(hostrpc.Update), func(_ context.Context, serve func()) error {
		serve()
		return errors.New("the guest does not answer")
	})
	pool.Spec.DenyOut = []string{"192.0.2.1"}
	c.pauseWhenIdle(pool)
	c.awaitState(sb.ID, client.SandboxPaused)
}
