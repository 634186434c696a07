package storage

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/collection"
	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestSlotOutlivesItsCollectedCapture(t *testing.T) {
	t.Parallel()
	sweeper := startHost(t)
	c := sweeper.template()
	h := startHost(t, sharing(sweeper))
	v := h.restore(c)
	_, err := collect(func() []string { return nil }, sweeper, h)
	ensure.NoError(t, err)
	fails(sweeper, storageapi.Describe, hostrpc.CaptureRef{Capture: c.id}, rpc.Damaged, "deleted")
	v.wantFiles()
	sweeper.wantCapture(h.waitDurable(v.pause()))
}

func TestForgottenCaptureUploadsOnlyWhatOthersUse(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	template := h.template()
	before := h.stats().UploadedBytes
	v, unrelated := h.restore(template), h.restore(template)
	restore := h.hideStore()
	unrelated.write(0, noise(1, 4*mib))
	v.write(0, noise(2, mib))
	parent := v.capture()
	child := v.pause()
	h.forget(parent, unrelated.pause())
	restore()
	startHost(t, sharing(h)).wantCapture(h.waitDurable(child))
	if uploaded := h.stats().UploadedBytes - before; uploaded > 4*mib {
		t.Errorf("uploaded %d bytes", uploaded)
	}
	fails(h, storageapi.Describe, hostrpc.CaptureRef{Capture: parent.id}, rpc.Damaged, "neither")
	h.wantEmpty()
}

func TestSweepDeletesOnlyWhatItCanJudge(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	root, garbage := h.template(), h.waitDurable(h.importDisk(noise(1, mib)))
	h.forget(garbage)
	foreign := filepath.Join(h.config.Store, "layers", "README")
	ensure.NoError(t, os.WriteFile(foreign, []byte("not ours"), 0o600))
	// Nothing but its manifest says which layers a capture of the first release has.
	h.restartCold()
	manifest, aside := filepath.Join(h.config.Store, "captures", root.id), filepath.Join(t.TempDir(), "aside")
	ensure.NoError(t, os.Rename(manifest, aside))
	// The manifests of the garbage and of the template's image go, and nothing else.
	want := slices.DeleteFunc(slices.Sorted(maps.Keys(files(h.config.Store))), func(key string) bool { return strings.HasPrefix(key, ledger.CaptureFolder) })
	result := h.collect(root)
	left := slices.DeleteFunc(slices.Sorted(maps.Keys(files(h.config.Store))), func(key string) bool { return strings.HasPrefix(key, ledger.Folder) })
	if !slices.Equal(left, want) || result.Objects != 2 || !strings.Contains(result.Unreadable, root.id) {
		t.Errorf("with a manifest missing, Sweep gave %+v and left %v, want %v", result, left, want)
	}
	ensure.NoError(t, os.Rename(aside, manifest))

	call(h, hostrpc.BeginCollection, hostrpc.Collection{ID: "first"})
	call(h, hostrpc.BeginCollection, hostrpc.Collection{ID: "second"})
	fails(h, hostrpc.Pins, hostrpc.Collection{ID: "first"}, rpc.NotFound, "not under way")
	call(h, hostrpc.PingStorage, rpc.Empty{})
	call(h, hostrpc.OpenLedger, "session")
	fails(h, hostrpc.Sweep, hostrpc.SweepRequest{LedgerStep: hostrpc.LedgerStep{Session: "session", Number: 2}}, rpc.NotFound, "not the next")

	other := startHost(t, sharing(h))
	var late *snapshot
	l := leader{hosts: []*host{h}, roots: only(root), between: func() { late = other.waitDurable(other.importDisk(noise(2, mib))) }}
	if result := ensure.Value(l.pass(0)); result.Objects != 2 || result.Bytes < mib {
		t.Errorf("Sweep gave %+v", result)
	}
	// The ledger now knows the root's layers.
	ensure.NoError(t, os.Rename(manifest, aside))
	if result := h.collect(root, late); result.Objects > 0 || result.Unreadable != "" {
		t.Errorf("with a known manifest missing, Sweep gave %+v", result)
	}
	ensure.NoError(t, os.Rename(aside, manifest))
	h.verify(root, late)
	ensure.NoError(t, os.Remove(foreign))
}

func TestPassesWithoutAnAuditFreeAllThatWasReleasedOrNeverRecorded(t *testing.T) {
	t.Parallel()
	sweeper := startHost(t)
	h := startHost(t, sharing(sweeper))
	template := sweeper.template()
	roots := []*snapshot{template}
	c := collection.Collector{Cluster: &leader{hosts: []*host{sweeper, h}, roots: func() []string { return ids(roots) }}}
	pass := func() hostrpc.SweepResult {
		return ensure.Value(c.Pass(t.Context(), collection.Options{Sweeper: "0"})).SweepResult
	}
	pass()
	unreported := filepath.Join(h.config.Store, "captures", "unreported")
	ensure.NoError(t, os.WriteFile(unreported, []byte("only an audit finds this"), 0o600))

	recorded, large := h.waitDurable(h.restore(template).pause()), h.waitDurable(h.importDisk(noise(1, 9*mib)))
	h.waitDurable(h.restore(recorded).pause()) // which is never recorded
	roots = append(roots, recorded, large)
	pass()
	h.forgetAll()
	if result := pass(); result.Objects == 0 {
		t.Error("the capture that was never recorded stays")
	}
	h.verify(template, recorded, large)
	roots = nil
	if result := pass(); result.Bytes < 9*mib {
		t.Errorf("Sweep gave %+v", result)
	}
	ensure.NoError(t, os.Remove(unreported))
	if left := files(h.config.Store); len(left) != 1 {
		t.Errorf("the store still has %v", left)
	}
}

func TestCollectionRacesAttachesAndUploads(t *testing.T) {
	t.Parallel()
	first := startHost(t)
	hosts := []*host{first, startHost(t, sharing(first))}
	template := first.template()
	var mu sync.Mutex
	roots := map[string]bool{template.id: true} // stands for Raft
	record := func(c *snapshot, durable bool) {
		mu.Lock()
		defer mu.Unlock()
		if roots[c.id] = true; !durable {
			delete(roots, c.id)
		}
	}
	ctx, stop := context.WithCancel(t.Context())
	var collector sync.WaitGroup
	defer collector.Wait()
	defer stop()
	swept := 0
	collector.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			result, err := collect(func() []string {
				mu.Lock()
				defer mu.Unlock()
				return slices.Collect(maps.Keys(roots))
			}, hosts[i%2], hosts[1-i%2])
			if err != nil {
				t.Errorf("collect: %v", err)
				return
			}
			swept += result.Objects
		}
	})
	c := template
	for round := range 12 {
		h := hosts[round/3%2]
		v := h.restore(c)
		record(c, false)
		v.wantFiles()
		v.work()
		checkpoint := v.capture()
		c = v.pause()
		h.forget(checkpoint)
		record(h.waitDurable(c), true)
		h.forget(c)
	}
	stop()
	collector.Wait()
	if swept == 0 {
		t.Error("no collection deleted anything")
	}
	first.verify(c)
	first.wantEmpty()
}

func TestPruningALongChainFreesBytes(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	template := h.template()
	c := template
	for range 40 {
		c = h.restore(c).pause()
		ensure.Eventually(t, "compaction rests", func() bool { return h.stats().RunningMerges == 0 })
		h.waitDurable(c)
	}
	if h.stats().Merges == 0 {
		t.Error("nothing was compacted")
	}
	h.forgetAll()
	before := total(files(h.config.Store))
	h.collect(template, c)
	if after := total(files(h.config.Store)); after > before*9/10 {
		t.Errorf("pruning took the store from %d bytes to %d", before, after)
	}
	h.restartCold()
	h.wantCapture(c)
	h.wantCapture(template)
	h.wantEmpty()
}
