package storage

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/setup/hostcheck"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// adopt does what the control plane does with a cluster's first host.
func (h *host) adopt() hostrpc.ClusterStore {
	c := hostrpc.ClusterStore{ID: call(h, hostrpc.IdentifyStore, rpc.Empty{}), Locations: []string{h.status().Store.Location}}
	call(h, hostrpc.SetClusterStore, c)
	return c
}

func (h *host) wantDoctor(status hostcheck.Status, text string) {
	h.t.Helper()
	if r := hostcheck.Store(h.t.Context(), h.dir); r.Status != status || !strings.Contains(r.Detail, text) {
		h.t.Errorf("doctor says %+v, want %s with %q", r, status, text)
	}
}

func (h *host) awaitDurable(c *snapshot) {
	h.t.Helper()
	ensure.Eventually(h.t, "the capture is durable", func() bool {
		return slices.Contains(h.status().Captures, hostrpc.CaptureStatus{ID: c.id, Durable: true})
	})
}

// sweep is a collection by one host, at a time of the test's choice, with an hour's grace.
func (h *host) sweep(now time.Time, roots ...*snapshot) hostrpc.SweepResult {
	h.t.Helper()
	result, err := (&leader{hosts: []*host{h}, roots: only(roots...), now: now}).pass(time.Hour)
	ensure.NoError(h.t, err)
	return result
}

func TestAnotherStoreIsAnOutage(t *testing.T) {
	t.Parallel()
	h := startHost(t, outageLimit(200*time.Millisecond))
	h.adopt()
	h.wantDoctor(hostcheck.OK, "is the cluster's")
	first := h.importDisk(noise(1, mib))
	h.awaitDurable(first)

	// The share is unmounted, and the directory below it was once claimed for the same cluster.
	restore := h.hideStore()
	ensure.NoError(t, os.Mkdir(h.config.Store, 0o700),
		os.WriteFile(filepath.Join(h.config.Store, "owner.json"), []byte(`{"version":1,"cluster":"cluster"}`), 0o600))
	const why = "is not the cluster's"
	pending := h.importDisk(noise(2, mib))
	fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: pending.id}, rpc.Unavailable, why)
	fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: first.id}, rpc.Unavailable, why)
	fails(h, hostrpc.Verify, hostrpc.CaptureList{Captures: []string{first.id}}, rpc.Unavailable, why)
	fails(h, storageapi.Describe, hostrpc.CaptureRef{Capture: "elsewhere"}, rpc.Unavailable, why)
	fails(h, hostrpc.OpenLedger, "session", rpc.Unavailable, why)
	h.wantDoctor(hostcheck.Fail, why)
	h.stop()
	h.wantDoctor(hostcheck.OK, "none is in use")
	h.start()
	fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: pending.id}, rpc.Unavailable, why)

	ensure.NoError(t, os.RemoveAll(h.config.Store))
	h.wantDoctor(hostcheck.Fail, "not mounted, or was emptied")
	restore()
	h.awaitDurable(pending)
	h.verify(first, pending)
}

func TestRestartWithATypoUploadsNothing(t *testing.T) {
	t.Parallel()
	h := startHost(t, outageLimit(200*time.Millisecond))
	right, restore := h.config.Store, h.hideStore()
	pending := h.importDisk(noise(1, mib))
	h.stop()
	restore()
	h.config.Store = right + "-typo"
	h.start()
	fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: pending.id}, rpc.Unavailable, "has not been found to be the cluster's")
	if written := files(h.config.Store); len(written) != 1 {
		t.Errorf("the wrong store has %v", written)
	}
	h.stop()
	h.config.Store = right
	h.start()
	h.awaitDurable(pending)
	h.verify(pending)
}

func TestWhatWentToTheWrongStoreIsNotDurableInTheRightOne(t *testing.T) {
	t.Parallel()
	right, h := startHost(t), startHost(t)
	astray := h.waitDurable(h.importDisk(noise(1, mib)))
	h.stop()
	h.config.Store = right.config.Store
	h.start()
	call(h, hostrpc.SetClusterStore, right.adopt())
	fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: astray.id}, rpc.Damaged, "missing")
}

func TestProbesTellAnotherWayToAStoreFromItsCopy(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	cluster, c := h.adopt(), h.waitDurable(h.importDisk(noise(1, mib)))
	alias := startHost(t, func(o *host) { ensure.NoError(t, os.Symlink(h.config.Store, o.config.Store)) })
	copied := startHost(t, func(o *host) { ensure.NoError(t, os.CopyFS(o.config.Store, os.DirFS(h.config.Store))) })
	call(h, hostrpc.PutProbe, "p")
	if call(copied, hostrpc.TakeProbe, "p") || !call(alias, hostrpc.TakeProbe, "p") || call(h, hostrpc.TakeProbe, "p") {
		t.Error("the probe is not found once, in the store that it was put in")
	}
	fails(h, hostrpc.TakeProbe, "../owner", rpc.Invalid, "probe")
	for _, other := range []*host{alias, copied} {
		missing := call(other, hostrpc.FindMissing, hostrpc.CaptureList{Captures: []string{c.id, "absent"}}).Captures
		if id := call(other, hostrpc.IdentifyStore, rpc.Empty{}); id != cluster.ID || !slices.Equal(missing, []string{"absent"}) {
			t.Errorf("the store has the identity %s, and lacks %v", id, missing)
		}
	}
}

func TestOnlyTheStoresCollectorDeletes(t *testing.T) {
	t.Parallel()
	live := startHost(t)
	cluster, garbage := live.adopt(), live.waitDurable(live.importDisk(noise(1, mib)))
	live.forget(garbage)
	start := time.Now()
	live.sweep(start)
	restored := startHost(t, sharing(live))
	cluster.Collector = "restored"
	call(restored, hostrpc.SetClusterStore, cluster)
	restored.restartCold()
	fails(restored, hostrpc.OpenLedger, "session", rpc.Conflict, "may not delete")

	// The confirmation comes in the middle of the former cluster's pass.
	former := leader{hosts: []*host{live}, roots: only(), between: func() { call(restored, hostrpc.SetCollector, cluster) }}
	ensure.Error(t, ensure.ErrorOf(former.pass(0)), rpc.Conflict, "may not delete")
	fails(live, hostrpc.OpenLedger, "session", rpc.Conflict, "may not delete")
	live.wantCapture(garbage)

	if result := restored.sweep(start.Add(2 * time.Hour)); result.Objects > 0 {
		t.Errorf("the grace period did not start anew: %+v", result)
	}
	if result := restored.collect(); result.Bytes < mib {
		t.Errorf("Sweep gave %+v", result)
	}
}

func TestGracePeriodCountsFromTheFirstSweepOfAnyHost(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	garbage, spared := h.waitDurable(h.importDisk(noise(1, mib))), h.waitDurable(h.importDisk(noise(2, mib)))
	h.forgetAll()
	start := time.UnixMilli(time.Now().UnixMilli())
	wantSweep := func(h *host, minute, deletedMiB, dueMinute int, roots ...*snapshot) {
		t.Helper()
		at := func(minute int) time.Time { return start.Add(time.Duration(minute) * time.Minute) }
		if result := h.sweep(at(minute), roots...); result.Bytes/mib != int64(deletedMiB) || !result.Due.Equal(at(dueMinute)) {
			t.Fatalf("the sweep of minute %d gave %+v", minute, result)
		}
	}
	wantSweep(h, 0, 0, 60)
	h.wantCapture(garbage)
	h.restartCold()
	wantSweep(h, 30, 0, 60, spared)
	other := startHost(t, sharing(h))
	wantSweep(other, 59, 0, 60)
	other.verify(garbage, spared)
	wantSweep(other, 60, 1, 119)
	other.verify(spared)
	fails(other, storageapi.Describe, hostrpc.CaptureRef{Capture: garbage.id}, rpc.Damaged, garbage.id)

	segments := ensure.Value(filepath.Glob(filepath.Join(h.config.Store, "ledger", "*")))
	ensure.NoError(t, os.WriteFile(segments[0], []byte("damaged"), 0o600))
	wantSweep(other, 200, 0, 260)
	h.wantEmpty()
}

func TestAStoreOnTheHostsDiskIsFullWhileTheHostIsShortOfDisk(t *testing.T) {
	t.Parallel()
	// An eighth of the disk stays free, which is too little only beside so much unsent data.
	h := startHost(t, func(h *host) { mountSized(t, filepath.Dir(h.dir), 128*mib) })
	restore := h.hideStore()
	h.importDisk(noise(1, 64*mib))
	ensure.NoError(t, os.WriteFile(filepath.Join(filepath.Dir(h.dir), "filler"), make([]byte, 48*mib), 0o600))
	defer restore()
	ensure.Eventually(t, "the store counts as full", func() bool { return h.status().Store.Full })
}

func TestAFullStoreSaysSoAndCanBeSwept(t *testing.T) {
	t.Parallel()
	h := startHost(t, func(h *host) { mountSmall(t, h.config.Store) })
	h.adopt()
	h.forget(h.waitDurable(h.importDisk(noise(1, mib))))
	h.sweep(time.Now())
	h.wantDoctor(hostcheck.OK, "is the cluster's")
	fill(t, h.config.Store)
	h.wantDoctor(hostcheck.Warn, "is full")
	if result := h.collect(); result.Bytes < mib {
		t.Errorf("Sweep gave %+v", result)
	}
}
