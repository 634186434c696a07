package controlplane_test

import (
	"maps"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

func (c *cluster) awaitGuests(want map[*simhost.Host]int) {
	c.t.Helper()
	eventually(c.t, "each host runs its share", func() bool {
		for h, n := range want {
			if len(h.Guests()) != n {
				return false
			}
		}
		return true
	})
}

func TestAPoolSpreadsOverTheHostsThatItSelects(t *testing.T) {
	c := startCluster(t)
	zoneA := hostrpc.Labels{"zone": "a", "disk": "nvme"}
	a1, a2 := c.join(simhost.Config{Labels: zoneA}), c.join(simhost.Config{Labels: zoneA})
	b := c.join(simhost.Config{Labels: hostrpc.Labels{"zone": "b"}, CPU: "another"})
	if got := must(c.Host(c.ctx, a1.ID())).Labels; !maps.Equal(got, zoneA) {
		t.Errorf("the host has the labels %v", got)
	}
	spec := c.pool(client.PoolSpec{Warm: 6, HostSelector: map[string]string{"zone": "a"}}).Spec
	c.awaitGuests(map[*simhost.Host]int{c.host: 0, a1: 3, a2: 3, b: 0})

	// Zone b is of another class, for which the template gets a capture.
	spec.HostSelector = map[string]string{"zone": "b"}
	must(c.UpdatePool(c.ctx, "web", spec))
	c.awaitGuests(map[*simhost.Host]int{c.host: 0, a1: 0, a2: 0, b: 6})
	if sb := c.create(c.snapshot(c.create("web").ID, "").ID); sb.Host != b.ID() {
		t.Errorf("a sandbox from a snapshot of the pool's is on host %s", sb.Host)
	}

	spec.HostSelector = map[string]string{"zone": "c"}
	must(c.UpdatePool(c.ctx, "web", spec))
	wantError(t, errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web"})), client.ErrUnavailable, "labels zone=c")
	spec.HostSelector = map[string]string{"zone": "a b"}
	wantError(t, errOf(c.UpdatePool(c.ctx, "web", spec)), client.ErrInvalid, "host_selector")
}

func TestForksAndResumesSpillToOtherHosts(t *testing.T) {
	c := startBare(t)
	c.host = c.join(simhost.Config{MaxVMs: 3})
	c.awaitHealth()
	source := c.create("base")
	c.write(source, "forked")
	other := c.join(simhost.Config{})

	children := must(c.Fork(c.ctx, source.ID, client.ForkRequest{Count: 8}))
	for _, child := range children {
		if child.Error != nil {
			t.Fatal(child.Error)
		}
		c.wantGuest(*child.Sandbox, "forked", "forked")
	}
	if n := len(other.Guests()); n < 6 {
		t.Errorf("%d children are on the other host", n)
	}

	// The resume has to wait for the upload.
	c.host.StallUploads(true)
	c.write(source, "paused")
	c.quickPause(source.ID)
	must(c.CordonHost(c.ctx, c.host.ID()))
	asked := c.host.Calls(string(hostrpc.WaitDurable))
	resumed := async(func() error { return errOf(c.Resume(c.ctx, source.ID, client.ResumeRequest{})) })
	eventually(t, "the resume waits", func() bool { return c.host.Calls(string(hostrpc.WaitDurable)) > asked })
	c.host.StallUploads(false)
	check(t, resumed())
	if c.wantGuest(source, "paused", "paused"); c.get(source.ID).Host != other.ID() {
		t.Error("the sandbox resumed on its cordoned host")
	}
}

func TestAFullClassOpensAnother(t *testing.T) {
	c := startBare(t)
	c.host = c.join(simhost.Config{MaxVMs: 1})
	c.awaitHealth()
	other := c.join(simhost.Config{CPU: "another"})
	c.create("base")
	eventually(t, "a sandbox starts on the other class", func() bool {
		sb, err := c.CreateSandbox(c.ctx, client.CreateSandboxRequest{})
		return err == nil && sb.Host == other.ID()
	})
}

func TestAHostThatKeepsItsOldReleaseStrandsNothing(t *testing.T) {
	c := startCluster(t)
	old, template := c.create("base"), must(c.Template(c.ctx, "base")).CaptureID
	c.write(old, "old")
	c.pause(old.ID)
	c.host.UpgradeAndKeep("later")
	eventually(t, "the host reports its new class", func() bool { return must(c.Host(c.ctx, c.host.ID())).Class.CPU == "later" })
	if c.guest(c.create("base")).Capture == template {
		t.Error("a new sandbox runs on the old release")
	}
	c.wantGuest(c.resume(old.ID), "old", "old")

	// It is still of the old class, which a host that was set up later lacks.
	c.pause(old.ID)
	c.join(simhost.Config{CPU: "later"})
	must(c.CordonHost(c.ctx, c.host.ID()))
	wantError(t, errOf(c.Resume(c.ctx, old.ID, client.ResumeRequest{})), client.ErrConflict, "boot from its disk")
}

func TestWhatRanBeforeAHostsClassWasRenamedCarriesOn(t *testing.T) {
	c := startLeased(t, "restore", time.Hour)
	running, unsaved := c.create("web"), c.create("web")
	c.write(running, "old")
	snapshot := c.snapshot(running.ID, "")
	c.host.UpgradeAndKeep("renamed")
	eventually(t, "the host reports its new class", func() bool { return must(c.Host(c.ctx, c.host.ID())).Class.CPU == "renamed" })

	c.wantGuest(c.create(snapshot.ID), "old", "old")
	c.wantGuest(*must(c.Fork(c.ctx, running.ID, client.ForkRequest{}))[0].Sandbox, "old", "old")
	c.pause(running.ID)
	c.wantGuest(c.resume(running.ID), "old", "old")

	// This one has only its template's capture to go back to.
	c.host.End(unsaved.ID, hostrpc.PlatformFault, "the storage server died")
	eventually(t, "the sandbox is restored", func() bool { return c.get(unsaved.ID).Restored != nil && c.host.Executes(unsaved.ID) })
}
