package controlplane_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

// joinWith adds a host that has the store at that location, and does not wait for it to be ready.
func (c *cluster) joinWith(store *simhost.Store, at string) *simhost.Host {
	h := must(simhost.Join(c.ctx, simhost.Config{Dir: c.t.TempDir(), Server: c.clusterAddress, Token: c.secret("join.token"), Store: store, StoreAt: at}))
	c.t.Cleanup(h.Down)
	return h
}

func (c *cluster) awaitReady(h *simhost.Host) {
	c.t.Helper()
	eventually(c.t, "the host is ready", func() bool {
		listed, _ := c.Host(c.ctx, h.ID())
		return listed.Ready
	})
}

func (c *cluster) awaitFault(h *simhost.Host, text string) {
	c.t.Helper()
	eventually(c.t, "the host has the fault "+text, func() bool {
		listed, _ := c.Host(c.ctx, h.ID())
		return !listed.Ready && strings.Contains(listed.Fault, text)
	})
}

// stored makes a paused sandbox that holds the text, and whose capture is in the store.
func (c *cluster) stored(text string) client.Sandbox {
	sb := c.create("base")
	c.write(sb, text)
	must(c.Pause(c.ctx, sb.ID, client.PauseRequest{WaitDurable: true}))
	return sb
}

func (c *cluster) wantResumes(sb client.Sandbox, text string) {
	c.t.Helper()
	c.resume(sb.ID)
	c.wantGuest(sb, text, text)
}

func (c *cluster) backup() []byte {
	var file bytes.Buffer
	must(c.CreateBackup(c.ctx, &file))
	return file.Bytes()
}

// restored starts a cluster from the backup, with no host.
func (c *cluster) restored(backup []byte) *cluster {
	r := &cluster{t: c.t, ctx: c.ctx, dir: c.t.TempDir(), store: c.store, http: &http.Client{Transport: &http.Transport{}}}
	must(controlplane.Restore(r.dir, bytes.NewReader(backup)))
	r.start()
	c.t.Cleanup(func() { r.stop() })
	return r
}

func TestAHostWithAnotherStoreTakesNoWork(t *testing.T) {
	c := startCluster(t)
	sb := c.stored("kept")
	wrong := map[string]*simhost.Host{
		"typo is not the cluster's":  c.joinWith(&simhost.Store{}, "typo"),
		"store is not the cluster's": c.joinWith(&simhost.Store{}, "store"),
		"it is a copy":               c.joinWith(c.store.Clone(), "replica"),
	}
	for why, h := range wrong {
		c.awaitFault(h, why)
	}
	// A cordoned host is the last choice for everything.
	must(c.CordonHost(c.ctx, c.host.ID()))
	must(c.Collect(c.ctx))
	if result := must(c.Verify(c.ctx)); len(result.Problems) > 0 {
		t.Errorf("Verify gave %+v", result)
	}
	c.awaitReady(c.joinWith(c.store, "another mount point"))
	c.wantResumes(sb, "kept")
	for why, h := range wrong {
		for _, method := range []string{string(hostrpc.Start), string(hostrpc.Sweep), string(hostrpc.Verify), string(hostrpc.IdentifyStore)} {
			if h.Calls(method) > 0 {
				t.Errorf("%s was called on the host whose fault is %q", method, why)
			}
		}
	}
	if s := must(c.Store(c.ctx)); s.ID == "" || !slices.Equal(s.Locations, []string{"store", "another mount point"}) {
		t.Errorf("the store is %+v", s)
	}
}

func TestACaptureInAnotherStoreIsNotDurable(t *testing.T) {
	c := startCluster(t)
	c.awaitIdleHost(0)
	sb := c.create("base")
	c.host.StallUploads(true)
	c.want(http.StatusOK, http.MethodPost, "/warren/v1/sandboxes/"+sb.ID+"/pause", `{"wait_durable":false}`)
	c.host.SetStore(&simhost.Store{}, "store")
	c.host.StallUploads(false)
	c.awaitFault(c.host, "is not the cluster's")
	seen := must(c.Host(c.ctx, c.host.ID())).LastSeenAt
	eventually(t, "more reports have come", func() bool { return must(c.Host(c.ctx, c.host.ID())).LastSeenAt.Sub(seen) > 200*time.Millisecond })
	if _, held := c.host.Holdings(); held != 1 || c.get(sb.ID).Durable {
		t.Fatalf("the host holds %d captures, and the sandbox is %+v", held, c.get(sb.ID))
	}
	c.host.SetStore(c.store, "store")
	c.host.StallUploads(false)
	eventually(t, "the capture is durable", func() bool { return c.get(sb.ID).Durable })
}

func TestAClusterWithoutAnIdentityAdoptsTheStoreThatHasItsCaptures(t *testing.T) {
	for name, lost := range map[string]bool{"all": false, "most": true} {
		t.Run(name, func(t *testing.T) {
			c := startBare(t)
			c.host = c.joinWith(c.store, simhost.Unnamed)
			c.awaitHealth()
			sb, before := c.stored("kept"), c.store.Captures()
			c.stored("other")
			c.awaitIdleHost(0)
			typo := &simhost.Store{}
			if lost { // one capture went to the wrong store
				typo = c.store.Clone()
				for _, id := range typo.Captures() {
					map[bool]*simhost.Store{true: typo, false: c.store}[slices.Contains(before, id)].Remove(id)
				}
			}
			wrong := c.joinWith(typo, "typo")
			c.awaitFault(wrong, "of the cluster's 3 stored captures")
			c.host.SetStore(c.store, "store")
			c.awaitFault(wrong, "typo is not the cluster's")
			c.awaitReady(c.host)
			c.wantResumes(sb, "kept")
		})
	}
}

func TestABackupWithoutAnIdentityAdoptsAStoreThatHasOne(t *testing.T) {
	c := startCluster(t)
	sb := c.stored("kept")
	text := must(io.ReadAll(must(gzip.NewReader(bytes.NewReader(c.backup())))))
	without := regexp.MustCompile(`,"store":\{[^}]*\}`).ReplaceAll(text, nil)
	if len(without) == len(text) {
		t.Fatal("the backup names no store")
	}
	var file bytes.Buffer
	w := gzip.NewWriter(&file)
	must(w.Write(without))
	check(t, w.Close())
	r := c.restored(file.Bytes())
	r.join(simhost.Config{})
	r.wantResumes(sb, "kept")
	if got, want := must(r.Store(r.ctx)).ID, must(c.Store(c.ctx)).ID; got != want {
		t.Errorf("the identity changed from %s to %s", want, got)
	}
}

func TestAStoreMovesOnlyWhole(t *testing.T) {
	c := startCluster(t)
	early := c.store.Clone()
	sb := c.stored("kept")
	c.host.SetStore(early, "new")
	c.awaitFault(c.host, "lacks 1 of the cluster's 2")
	wantError(t, errOf(c.AdoptStore(c.ctx, client.AdoptStoreRequest{Host: c.host.ID()})), client.ErrConflict, sb.ID)
	moved := c.store.Clone()
	c.host.SetStore(moved, "new")
	c.awaitReady(c.host)
	c.awaitFault(c.joinWith(c.store, "store"), "it is a copy")
	c.wantResumes(sb, "kept")
}

func TestACopyReplacesTheStoreOfASilentHostOnlyOnRequest(t *testing.T) {
	c := startCluster(t)
	sb := c.stored("kept")
	c.awaitIdleHost(0)
	h := c.joinWith(c.store.Clone(), "new")
	c.awaitFault(h, "it is a copy")
	adopt := client.AdoptStoreRequest{Host: h.ID()}
	wantError(t, errOf(c.AdoptStore(c.ctx, adopt)), client.ErrConflict, "uses the cluster's present store")
	c.host.Down()
	c.restart()
	c.awaitFault(h, "warren cluster store adopt "+h.ID())
	must(c.AdoptStore(c.ctx, adopt))
	c.awaitReady(h)
	c.wantResumes(sb, "kept")
}

func TestAClusterWhoseFirstHostHadATypoStartsOver(t *testing.T) {
	c := startCluster(t)
	sb, right := c.create("base"), &simhost.Store{}
	c.host.SetStore(right, "right")
	c.awaitFault(c.host, "right is not the cluster's")
	adopt := client.AdoptStoreRequest{Host: c.host.ID()}
	wantError(t, errOf(c.AdoptStore(c.ctx, adopt)), client.ErrConflict, "has sandbox "+sb.ID)
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	if s := must(c.AdoptStore(c.ctx, adopt)); !slices.Equal(s.Locations, []string{"right"}) {
		t.Errorf("the store is %+v", s)
	}
	c.store = right
	c.awaitHealth()
	c.wantResumes(c.stored("new"), "new")
	if result := must(c.Verify(c.ctx)); len(result.Problems) > 0 {
		t.Errorf("Verify gave %+v", result)
	}
}

func TestADrillLeavesTheLiveClusterWhole(t *testing.T) {
	live := startCluster(t)
	old, backup := live.stored("old"), live.backup()
	newer := live.stored("newer")
	drill := live.restored(backup)
	drill.host = drill.join(simhost.Config{})
	drill.wantResumes(old, "old")
	wantError(t, errOf(drill.Collect(drill.ctx)), client.ErrConflict, "warren cluster store confirm")
	// It still stops its own VMs.
	check(t, drill.DeleteSandbox(drill.ctx, old.ID))
	drill.awaitIdleHost(0)

	live.wantResumes(newer, "newer")
	check(t, live.DeleteSandbox(live.ctx, newer.ID))
	live.awaitStored(2)
	wantError(t, errOf(live.ConfirmRestore(live.ctx)), client.ErrConflict, "nothing to confirm")

	// Of three clusters, only the last to be confirmed deletes.
	must(drill.ConfirmRestore(drill.ctx))
	must(drill.Collect(drill.ctx))
	last := live.restored(backup)
	last.join(simhost.Config{})
	must(last.ConfirmRestore(last.ctx))
	must(last.Collect(last.ctx))
	for _, former := range []*cluster{live, drill} {
		wantError(t, errOf(former.ConfirmRestore(former.ctx)), client.ErrConflict, "nothing to confirm")
		wantError(t, errOf(former.Collect(former.ctx)), client.ErrConflict, "may not delete")
		eventually(t, "the former cluster says so", func() bool { return must(former.Store(former.ctx)).Superseded })
	}
}

func TestARestoredClusterKeepsWhatOnlyItsHostsHave(t *testing.T) {
	c := startCluster(t)
	moved, same := c.create("base"), c.create("base")
	backup := c.backup()
	c.pause(moved.ID)
	c.resume(moved.ID)
	c.create("base")
	paused := c.create("base")
	c.awaitIdleHost(4)
	c.host.StallUploads(true)
	c.want(http.StatusOK, http.MethodPost, "/warren/v1/sandboxes/"+paused.ID+"/pause", `{"wait_durable":false}`)
	eventually(t, "the pause is settled", func() bool { vms, _ := c.host.Holdings(); return vms == 3 })

	c.stop()
	c.dir = t.TempDir()
	must(controlplane.Restore(c.dir, bytes.NewReader(backup)))
	c.start()
	c.awaitReady(c.host)
	c.awaitState(moved.ID, client.SandboxEnded)
	c.restart()
	c.awaitReady(c.host)
	// A deadline from a backup may have been extended since, so only the cluster's own sandboxes expire.
	own := c.create("base")
	for _, id := range []string{same.ID, own.ID} {
		must(c.SetTimeout(c.ctx, id, client.TimeoutRequest{TimeoutSeconds: 1}))
	}
	c.awaitState(own.ID, client.SandboxEnded)
	c.guest(same)
	eventually(t, "its own VM is stopped", func() bool { vms, _ := c.host.Holdings(); return vms <= 3 })
	eventually(t, "the host's report shows what it keeps", func() bool {
		s := must(c.Store(c.ctx))
		return s.Unconfirmed && s.UnknownVMs == 2 && s.UnknownCaptures == 1
	})
	if vms, held := c.host.Holdings(); vms != 3 || held != 1 {
		t.Fatalf("the host has %d VMs and %d captures", vms, held)
	}
	must(c.ConfirmRestore(c.ctx))
	c.awaitIdleHost(0)
}

func TestARestoredClusterKeepsTheVMsOfAHostThatComesLate(t *testing.T) {
	c := startCluster(t)
	sb, backup := c.create("base"), c.backup()
	c.host.Down()
	c.stop()
	c.dir, c.configure = t.TempDir(), func(cfg *controlplane.Config) { cfg.HostLease, cfg.HostLostAfter = time.Second, time.Second }
	must(controlplane.Restore(c.dir, bytes.NewReader(backup)))
	c.start()
	c.awaitState(sb.ID, client.SandboxEnded)
	c.configure = nil
	c.restart()
	if s := must(c.Store(c.ctx)); s.UncountedHosts != 1 {
		t.Errorf("before the host has reported, the store is %+v", s)
	}
	check(t, c.host.Up())
	c.awaitReady(c.host)
	eventually(t, "its VM is counted", func() bool { s := must(c.Store(c.ctx)); return s.UncountedHosts == 0 && s.UnknownVMs == 1 })
	check(t, c.DeleteSandbox(c.ctx, c.create("base").ID))
	if guests := c.host.Guests(); len(guests) != 1 || guests[0].Sandbox != sb.ID {
		t.Fatalf("the host runs %+v", guests)
	}
	must(c.ConfirmRestore(c.ctx))
	c.awaitIdleHost(0)
}

func TestCollectionKeepsGarbageUntilAskedOrFull(t *testing.T) {
	c := startCluster(t)
	condemn := func() {
		check(t, c.DeleteSandbox(c.ctx, c.stored("deleted").ID))
		eventually(t, "a pass has condemned the capture", func() bool { return c.store.InGracePeriod() })
		if stored := c.store.Captures(); len(stored) != 2 {
			t.Fatalf("the store has %v", stored)
		}
	}
	condemn()
	if result := must(c.Collect(c.ctx)); result.Objects != 7 {
		t.Errorf("Collect gave %+v", result)
	}
	condemn()
	c.store.SetFull(true)
	eventually(t, "the full store is rid of it", func() bool { return len(c.store.Captures()) == 1 })
}

// shortenGrace restarts the cluster with a grace period that a test can wait out.
func (c *cluster) shortenGrace() {
	c.configure = func(cfg *controlplane.Config) { cfg.CollectGrace = time.Second }
	c.restart()
	c.awaitHealth()
}
