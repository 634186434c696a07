package controlplane_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

const testLease = 3 * time.Second

// startLeased starts a cluster whose template "web" has a policy with that on_host_loss.
func startLeased(t *testing.T, onHostLoss string, lostAfter time.Duration) *cluster {
	c := startBare(t)
	c.configure = func(cfg *controlplane.Config) { cfg.HostLease, cfg.HostLostAfter = testLease, lostAfter }
	c.restart()
	c.host = c.join(simhost.Config{})
	c.awaitHealth()
	policy := must(c.CreateSnapshotPolicy(c.ctx, client.SnapshotPolicySpec{Name: "rules", OnHostLoss: onHostLoss}))
	c.pool(client.PoolSpec{SnapshotPolicyID: policy.ID})
	return c
}

// saved returns a sandbox that has "saved" in its last durable capture, and "unsaved" now.
func (c *cluster) saved(template string) client.Sandbox {
	sb := c.create(template)
	c.write(sb, "saved")
	c.snapshot(sb.ID, "")
	c.write(sb, "unsaved")
	return sb
}

// takeOver adds a host that fails the test if it has to start a sandbox that still runs on the first.
func (c *cluster) takeOver(sb client.Sandbox) *simhost.Host {
	other := c.join(simhost.Config{})
	other.Intercept(string(hostrpc.Start), func(_ context.Context, serve func()) error {
		if serve(); other.Executes(sb.ID) && c.host.Executes(sb.ID) {
			c.t.Error("the sandbox runs on two hosts")
		}
		return nil
	})
	return other
}

func (c *cluster) awaitRestored(sb client.Sandbox, on *simhost.Host, reason string) {
	c.t.Helper()
	eventually(c.t, "the sandbox is restored", func() bool { return c.get(sb.ID).Restored != nil })
	got := c.awaitState(sb.ID, client.SandboxRunning)
	if r := got.Restored; got.Host != on.ID() || r.Count != 1 || !strings.Contains(r.Reason, reason) || r.StateOf.Before(sb.CreatedAt) {
		c.t.Errorf("got %+v with %+v", got, r)
	}
	c.wantGuest(sb, "saved", "saved")
}

func (c *cluster) wantEnded(sb client.Sandbox, reason string) {
	c.t.Helper()
	if end := c.awaitState(sb.ID, client.SandboxEnded).End; end.Cause != "platform" || !strings.Contains(end.Reason, reason) {
		c.t.Errorf("the sandbox ended with %+v, want %q", end, reason)
	}
}

func TestOnlyLeasedSandboxesLeaveASilentHost(t *testing.T) {
	c := startLeased(t, "restore", time.Hour)
	leased, plain := c.saved("web"), c.saved("base")
	other := c.takeOver(leased)
	// A call that the host never answers holds the sandbox's lock.
	reached, _ := c.holdReply(string(hostrpc.Update))
	hung := async(func() error {
		c.send(http.MethodPut, "/sandboxes/"+leased.ID+"/network", `{"denyOut":["0.0.0.0/0"]}`)
		return nil
	})
	<-reached
	c.host.Mute(true)
	c.awaitRestored(leased, other, "was lost")
	check(t, hung())
	for path, want := range map[string]string{"": `"warren.restores":"1"`, "/logs": "restored from its last durable checkpoint"} {
		if body := c.want(http.StatusOK, http.MethodGet, "/sandboxes/"+leased.ID+path, "").body; !strings.Contains(body, want) {
			t.Errorf("E2B's API does not say %s: %s", want, body)
		}
	}

	c.host.Mute(false)
	c.awaitIdleHost(1)
	c.wantGuest(plain, "unsaved", "unsaved")
	c.wantGuest(leased, "saved", "saved")
}

func TestLeasedSandboxesFreezeWithoutALeaderAndTheNextWaitsOutTheirLeases(t *testing.T) {
	c := startLeased(t, "restore", time.Hour)
	leased, plain := c.saved("web"), c.saved("base")
	other := c.takeOver(leased)
	c.stop()
	eventually(t, "the sandbox is frozen", func() bool { return !c.host.Executes(leased.ID) })
	if !c.host.Executes(plain.ID) {
		t.Error("a sandbox without a lease was frozen")
	}
	c.start()
	eventually(t, "the sandbox is thawed", func() bool { return c.host.Executes(leased.ID) })
	c.wantGuest(leased, "unsaved", "unsaved")

	// This leader never hears from the host, whose lease is fresh.
	c.host.Mute(true)
	c.restart()
	c.awaitRestored(leased, other, "was lost")
}

func TestALostHostsSandboxesEndWithThatReasonAndCollectionGoesOn(t *testing.T) {
	c := startLeased(t, "restore", 2*testLease)
	running, durable, local, leased := c.saved("base"), c.saved("base"), c.saved("base"), c.saved("web")
	must(c.Pause(c.ctx, durable.ID, client.PauseRequest{WaitDurable: true}))
	c.host.StallUploads(true)
	c.quickPause(local.ID)
	c.quickPause(leased.ID)
	c.join(simhost.Config{})
	c.host.Down()

	c.wantEnded(running, "host "+c.host.ID()+" was lost")
	c.wantEnded(local, "only copy")
	eventually(t, "the paused sandbox is set back", func() bool { return c.get(leased.ID).Restored != nil })
	c.wantGuest(c.resume(leased.ID), "saved", "saved")
	c.wantGuest(c.resume(durable.ID), "unsaved", "unsaved")
	if must(c.Collect(c.ctx)); !must(c.Host(c.ctx, c.host.ID())).Lost {
		t.Error("the host is not listed as lost")
	}

	check(t, c.host.Up())
	c.host.StallUploads(false)
	c.awaitIdleHost(0)
	c.wantEnded(running, "was lost")
}

func TestARemovedHostIsWrittenOffAndRefused(t *testing.T) {
	c := startLeased(t, "restore", time.Hour)
	leased, plain := c.saved("web"), c.saved("base")
	other := c.takeOver(leased)
	c.host.Mute(true)
	c.restart()
	eventually(t, "the host counts as silent", func() bool { return c.RemoveHost(c.ctx, c.host.ID()) == nil })
	c.awaitRestored(leased, other, "its host")
	c.wantEnded(plain, "was removed")
	must(c.Collect(c.ctx))

	c.restart()
	c.host.Mute(false)
	eventually(t, "the host is refused", func() bool { return hostrpc.IsRemoved(c.host.ReportError()) })
	if hosts := must(c.Hosts(c.ctx)); len(hosts) != 1 {
		t.Errorf("the hosts are %+v", hosts)
	}
}

func TestAChangeOfPolicyReachesRunningSandboxes(t *testing.T) {
	c := startLeased(t, "end", time.Hour)
	sb := c.saved("web")
	for _, onHostLoss := range []string{"restore", "end", "restore"} {
		must(c.UpdateSnapshotPolicy(c.ctx, "rules", client.SnapshotPolicySpec{Name: "rules", OnHostLoss: onHostLoss}))
		eventually(t, "the VM follows "+onHostLoss, func() bool { return (c.guest(sb).Lease > 0) == (onHostLoss == "restore") })
	}
	// The platform's fault is made good once, and not again at once.
	c.host.End(sb.ID, hostrpc.PlatformFault, "the storage server died")
	c.awaitRestored(sb, c.host, "the storage server died")
	c.host.End(sb.ID, hostrpc.PlatformFault, "it died again")
	c.wantEnded(sb, "it died again")

	panicked := c.saved("web")
	c.host.End(panicked.ID, hostrpc.WorkloadFault, "kernel panic")
	c.awaitState(panicked.ID, client.SandboxEnded)
}
