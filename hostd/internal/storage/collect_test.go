package storage

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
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

func TestSweepDeletesOnlyWhatItListedAndCanJudge(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	root, garbage := h.template(), h.waitDurable(h.importDisk(noise(1, mib)))
	h.forget(garbage)
	foreign := filepath.Join(h.config.Store, "layers", "README")
	ensure.NoError(t, os.WriteFile(foreign, []byte("not ours"), 0o600))
	before := files(h.config.Store)
	_, err := collect(func() []string { return []string{root.id, "missing"} }, h)
	ensure.Error(t, err, rpc.Damaged, "deleted nothing")
	if !maps.Equal(files(h.config.Store), before) {
		t.Error("a failed sweep changed the store")
	}

	first, second := hostrpc.Collection{ID: "first"}, hostrpc.Collection{ID: "second"}
	call(h, hostrpc.BeginCollection, hostrpc.BeginCollectionRequest{Collection: first})
	fails(h, hostrpc.Sweep, hostrpc.SweepRequest{Collection: first}, rpc.Conflict, "not the sweeper")
	call(h, hostrpc.BeginCollection, hostrpc.BeginCollectionRequest{Collection: second, Sweeper: true})
	fails(h, hostrpc.Pins, first, rpc.NotFound, "not under way")

	other := startHost(t, sharing(h))
	late := other.waitDurable(other.importDisk(noise(2, mib)))
	pins := call(h, hostrpc.Pins, second)
	v := h.restore(root) // after its pins were read
	result := call(h, hostrpc.Sweep, hostrpc.SweepRequest{Collection: second, Pins: pins})
	if result.Objects < 3 || result.Bytes < mib {
		t.Errorf("Sweep gave %+v", result)
	}
	h.verify(root, late)
	v.wantFiles()
	ensure.NoError(t, os.Remove(foreign))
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
