package controlplane_test

import (
	"context"
	"net/http"
	"slices"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

// wantBound checks the host of a sandbox, and the ranges that pools deny it.
func (c *cluster) wantBound(what string, sb client.Sandbox, host *simhost.Host, denied ...string) {
	c.t.Helper()
	var got []string
	for rules := c.guest(sb).Egress.Within; rules != nil; rules = rules.Within {
		got = append(got, rules.Deny...)
	}
	if slices.Sort(got); !slices.Equal(got, denied) || host != nil && c.get(sb.ID).Host != host.ID() {
		c.t.Errorf("%s is on %s, and is denied %v, want %v", what, c.get(sb.ID).Host, got, denied)
	}
}

func TestAPoolsRulesFollowItsSandboxesState(t *testing.T) {
	const all, some = "0.0.0.0/0", "192.0.2.0/24"
	c := startCluster(t)
	c.pool(client.PoolSpec{DenyOut: []string{all}, HostSelector: map[string]string{"zone": "safe"}})
	rolled := c.create("base")
	plain := c.snapshot(rolled.ID, "plain")
	safe := c.join(simhost.Config{Labels: hostrpc.Labels{"zone": "safe"}})
	own := c.create("web")
	secret := c.snapshot(own.ID, "secret")

	must(c.Rollback(c.ctx, rolled.ID, client.RollbackRequest{Snapshot: secret.ID}))
	c.wantBound("a sandbox that was rolled back to the pool's snapshot", rolled, safe, all)
	must(c.Rollback(c.ctx, own.ID, client.RollbackRequest{Snapshot: plain.ID}))
	c.wantBound("a child of the pool's sandbox after that was rolled back", c.create(c.snapshot(own.ID, "").ID), safe, all)
	c.want(http.StatusCreated, http.MethodPost, "/templates/tags", `{"target":"web","tags":["v1"]}`)
	c.wantBound("a sandbox of another tag", c.create("web:v1"), safe, all)

	c.build(client.TemplateSpec{Name: "copy", FromTemplate: "secret", Run: []string{"cat"}})
	c.build(client.TemplateSpec{Name: "copy2", FromTemplate: "copy"})
	builds := safe.Builds()
	if len(builds) != 2 || slices.ContainsFunc(builds, func(b hostrpc.BuildRequest) bool { return b.Egress.Within == nil }) {
		t.Errorf("of the builds from the pool's snapshot, its host ran %+v", builds)
	}
	c.wantBound("a sandbox of a template from the pool's snapshot", c.create("copy2"), safe, all)

	base := must(c.CreatePool(c.ctx, client.PoolSpec{Name: "base", TemplateID: must(c.Template(c.ctx, "base")).ID, DenyOut: []string{some}}))
	c.wantBound("a sandbox with the state of two pools", rolled, safe, all, some)
	base.Spec.HostSelector = map[string]string{"zone": "other"}
	must(c.UpdatePool(c.ctx, base.ID, base.Spec))
	c.pause(rolled.ID)
	wantError(t, errOf(c.Resume(c.ctx, rolled.ID, client.ResumeRequest{})), nil, " and ")
}

func TestAPoolLeavesItsSandboxesItsLastRules(t *testing.T) {
	const all, some = "0.0.0.0/0", "192.0.2.0/24"
	c := startCluster(t)
	pool := c.pool(client.PoolSpec{DenyOut: []string{all}})
	running, paused := c.create("web"), c.create("web")
	c.snapshot(running.ID, "secret")
	c.pause(paused.ID)
	check(t, c.DeletePool(c.ctx, pool.ID))
	c.restart()
	c.wantBound("a running sandbox", running, nil, all)
	c.wantBound("a resumed sandbox", c.resume(paused.ID), nil, all)
	c.wantBound("a snapshot's child", c.create("secret"), nil, all)
	later := c.create("web")
	c.wantBound("a sandbox that never was the pool's", later, nil)

	pool.Spec.DenyOut = []string{some}
	pool = must(c.CreatePool(c.ctx, pool.Spec))
	c.wantBound("a sandbox under a new pool", running, nil, some)
	pool.Spec.TemplateID = c.build(client.TemplateSpec{Name: "next"}).ID
	must(c.UpdatePool(c.ctx, pool.ID, pool.Spec))
	check(t, c.DeleteTemplate(c.ctx, "web"))
	c.wantBound("a sandbox whose pool has moved on", later, nil, some)
	c.wantBound("a child that has outlived its template", c.create("secret"), nil, some)
}

func TestRemovedRulesDoNotOutliveTheLeader(t *testing.T) {
	c := startCluster(t)
	pool := c.pool(client.PoolSpec{DenyOut: []string{"0.0.0.0/0"}})
	sb := c.create("web")
	c.host.Intercept(string(hostrpc.Update), func(context.Context, func()) error { return rpc.Errorf(rpc.Internal, "not now") })
	pool.Spec.DenyOut = nil
	must(c.UpdatePool(c.ctx, pool.ID, pool.Spec))
	c.stop()
	c.host.Intercept(string(hostrpc.Update), nil)
	c.start()
	eventually(t, "the rules are lifted", func() bool { return c.guest(sb).Egress.Within == nil })
}

func TestOneCreateCostsAPoolAtMostOneWarmSandbox(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{Warm: 4})
	warm := c.host.Guests()
	c.host.Intercept(string(hostrpc.Update), func(context.Context, func()) error { return rpc.Errorf(rpc.Internal, "not now") })
	sb := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web", Env: map[string]string{"A": "1"}}))
	if calls := c.host.Calls(string(hostrpc.Update)); calls != 1 || c.guest(sb).Env["A"] != "1" {
		t.Errorf("%d of %d warm sandboxes were tried, for %+v", calls, len(warm), c.guest(sb))
	}
}
