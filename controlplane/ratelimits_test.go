package controlplane_test

import (
	"net/http"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

// joinEnforcing adds a host that can enforce the limits. The cluster's first host is like one of the first release.
func (c *cluster) joinEnforcing(limits hostrpc.RateLimits) *simhost.Host {
	return c.join(simhost.Config{Labels: limits.AddLabels(nil)})
}

func TestRateLimitsFollowASandboxesState(t *testing.T) {
	c := startCluster(t)
	able := c.joinEnforcing(hostrpc.RateLimits{NetworkMbps: 1, DiskMiBps: 1, DiskIOPS: 1})
	if labels := must(c.Host(c.ctx, able.ID())).Labels; len(labels) > 0 {
		t.Errorf("the host shows the labels %v", labels)
	}
	c.build(client.TemplateSpec{Name: "parent", RateLimits: client.RateLimits{MaxNetworkMbps: 100, MaxDiskIOPS: 500}})
	spec := client.TemplateSpec{Name: "web", FromTemplate: "parent", RateLimits: client.RateLimits{MaxDiskIOPS: 900}}
	web := c.build(spec)
	if web.Spec.RateLimits != spec.RateLimits || web.Effective.RateLimits != (client.RateLimits{MaxNetworkMbps: 100, MaxDiskIOPS: 900}) {
		t.Errorf("the template is %+v", web)
	}
	pool := client.PoolSpec{Name: "web", TemplateID: web.ID, Warm: 1, RateLimits: client.RateLimits{MaxNetworkMbps: 200, MaxDiskMBPerSecond: 7}}
	must(c.CreatePool(c.ctx, pool))
	c.awaitWarm(1)
	limits := hostrpc.RateLimits{NetworkMbps: 100, DiskMiBps: 7, DiskIOPS: 900}
	want := func(when string, sb client.Sandbox) {
		t.Helper()
		if got := c.guest(sb).RateLimits; got != limits || sb.Host != able.ID() {
			t.Errorf("%s: the VM has %+v on host %s, want %+v on %s", when, got, sb.Host, limits, able.ID())
		}
	}

	sb := c.create("web")
	want("after a warm claim", sb)
	want("at another size", must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web", CPUCount: 1})))
	want("in a fork", *must(c.Fork(c.ctx, sb.ID, client.ForkRequest{}))[0].Sandbox)
	snapshot := c.snapshot(sb.ID, "")
	want("from a snapshot", c.create(snapshot.ID))
	free := c.create("")
	if got := c.guest(free).RateLimits; !got.IsZero() {
		t.Errorf("a sandbox of another template has %+v", got)
	}
	want("after a rollback to its snapshot", must(c.Rollback(c.ctx, free.ID, client.RollbackRequest{Snapshot: snapshot.ID})))

	pool.RateLimits, limits = client.RateLimits{MaxNetworkMbps: 5}, hostrpc.RateLimits{NetworkMbps: 5, DiskIOPS: 900}
	must(c.UpdatePool(c.ctx, "web", pool))
	want("after a change of the pool", sb)
	c.pause(sb.ID)
	check(t, c.DeletePool(c.ctx, "web"))
	check(t, c.DeleteTemplate(c.ctx, "web"))
	c.restart()
	c.awaitHealth()
	want("after a resume without its pool and template", c.resume(sb.ID))
}

func TestRateLimitsThatAHostCannotEnforceAreRefusedByName(t *testing.T) {
	c := startCluster(t)
	disk, network := client.RateLimits{MaxDiskIOPS: 100}, client.RateLimits{MaxNetworkMbps: 100}
	wantError(t, errOf(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "a", RateLimits: disk})), client.ErrConflict, "max_disk_iops until it is upgraded")
	for _, body := range []string{`"max_disk_iops":9`, `"max_network_mbps":-1`, `"max_disk_mb_per_second":4294967297`} {
		c.want(http.StatusBadRequest, http.MethodPost, "/warren/v1/templates", `{"name":"a",`+body+`}`)
	}
	pool := c.pool(client.PoolSpec{}).Spec
	old := c.create("web")

	diskOnly := c.joinEnforcing(hostrpc.RateLimits{DiskIOPS: 1})
	wantError(t, errOf(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: "a", RateLimits: network})), client.ErrConflict, "cannot enforce max_network_mbps")
	pool.RateLimits = disk
	wantError(t, errOf(c.UpdatePool(c.ctx, "web", pool)), client.ErrConflict, old.ID)
	c.pause(old.ID)
	must(c.UpdatePool(c.ctx, "web", pool))
	if sb := c.resume(old.ID); sb.Host != diskOnly.ID() {
		t.Errorf("it resumed on host %s, which ignores limits", sb.Host)
	}
	check(t, c.DeleteSandbox(c.ctx, old.ID))
	must(c.DrainHost(c.ctx, diskOnly.ID()))
	eventually(t, "the host is removed", func() bool { return c.RemoveHost(c.ctx, diskOnly.ID()) == nil })
	wantError(t, errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web"})), client.ErrUnavailable, "max_disk_iops")
}
