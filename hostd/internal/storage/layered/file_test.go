package layered

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestBytesStoredDoNotGrowWithHistory(t *testing.T) {
	t.Parallel()
	const change = 256 // blocks
	random := rand.New(rand.NewPCG(1, 1))
	for name, place := range map[string]func(round, i int) int{
		"new blocks":                func(round, i int) int { return round*change + i },
		"the same blocks":           func(_, i int) int { return i },
		"a tenth that stays":        func(round, i int) int { return i + round*change*min(1, i/(change*9/10)) },
		"random blocks of a region": func(_, _ int) int { return random.IntN(20 * change) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			f, data := r.blank(1<<30), noise(1, block)
			defer f.Close()
			seen := map[layer.ID]bool{}
			var stored [201]float64
			for round := 1; round <= 200; round++ {
				for i := range change {
					ensure.NoError(t, f.WriteAt(t.Context(), data, int64(place(round, i))*block))
				}
				for _, l := range r.commit(f, false).Layers() {
					if !seen[l.ID()] {
						seen[l.ID()] = true
						stored[round] += float64(l.DataBlocks())
					}
				}
			}
			var early, late float64
			for i := range 20 {
				early, late = early+stored[2+i], late+stored[181+i]
			}
			_, merges := r.pool.Merges()
			t.Logf("ratio %.2f, %d merges, depth %d", late/early, merges, len(f.view.Load().stack.layers))
			if late > 1.2*early {
				t.Errorf("rounds 181 to 200 stored %.0f blocks, and rounds 2 to 21 stored %.0f", late, early)
			}
		})
	}
}

// In a guest's memory, what is overwritten often compresses far better than what stays.
func TestALayerIsNotWornByDataThatTookNoRoom(t *testing.T) {
	t.Parallel()
	const stays = 16 // blocks
	for name, c := range map[string]struct {
		overwritten []byte
		merged      bool
	}{
		"text":  {bytes.Repeat([]byte("text"), 16*stays*block/4), false},
		"noise": {noise(0, 16*stays*block), true},
	} {
		r := newRig(t)
		f := r.blank(1 << 30)
		for round := range 2 * minMostlyCovered {
			ensure.NoError(t, f.WriteAt(t.Context(), c.overwritten, 0))
			ensure.NoError(t, f.WriteAt(t.Context(), noise(uint64(round+1), stays*block), int64(len(c.overwritten)+round*stays*block)))
			r.upload(r.commit(f, false))
		}
		if _, merges := r.pool.Merges(); merges > 0 != c.merged {
			t.Errorf("overwritten %s led to %d merges", name, merges)
		}
		f.Close()
	}
}

func TestDepthIsBoundedAndSharedLayersStay(t *testing.T) {
	t.Parallel()
	const rounds, size = 2 * maxDepth, 6 * block
	r := newRig(t)
	f, want := r.blank(rounds*size), noise(1, rounds*size)
	defer f.Close()
	ensure.NoError(t, f.WriteAt(t.Context(), noise(2, block), 0))
	base := r.commit(f, true).Layers()[0]
	for round := range rounds {
		ensure.NoError(t, f.WriteAt(t.Context(), want[round*size:][:size], int64(round*size)))
		if layers := r.commit(f, false).Layers(); len(layers) > maxDepth+2 || layers[0] != base {
			t.Fatalf("round %d has %d layers, from %s", round, len(layers), layers[0].ID())
		}
	}
	got := make([]byte, len(want))
	if ensure.NoError(t, f.ReadAt(t.Context(), got, 0)); !bytes.Equal(got, want) {
		t.Error("the layered file differs")
	}
}

func TestOnlyOneForkTakesAMerge(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	f := r.blank(16 * block)
	defer f.Close()
	var parent *Stack
	for i := range minMostlyCovered {
		ensure.NoError(t, f.WriteAt(t.Context(), noise(1, block), int64(i)*block))
		parent = r.commit(f, false)
	}
	first, second := r.pool.NewFile(parent, f.Size()), r.pool.NewFile(parent, f.Size())
	defer first.Close()
	defer second.Close()
	merged := r.commit(first, false).Layers()
	if other := r.commit(second, false).Layers(); len(merged) != 1 || slices.Contains(other, merged[0]) {
		t.Errorf("the forks have %d and %d layers", len(merged), len(other))
	}
}

func TestSectorsOfOneBlockSurviveEachOtherAndCaptures(t *testing.T) {
	t.Parallel()
	const blocks, sector = 400, 512 // more than the cache holds
	r := newRig(t)
	f, before, after := r.blank(blocks*block), noise(1, blocks*block), noise(2, blocks*block)
	defer f.Close()
	ensure.NoError(t, f.WriteAt(t.Context(), before, 0))
	r.upload(r.commit(f, true))
	var writers sync.WaitGroup
	for start := 0; start < block; start += sector {
		writers.Go(func() {
			got := make([]byte, sector)
			for off := start; off < len(after); off += block {
				want := after[off:][:sector]
				if err := errors.Join(f.WriteAt(t.Context(), want, int64(off)), f.ReadAt(t.Context(), got, int64(off))); err != nil || !bytes.Equal(got, want) {
					t.Errorf("the sector at %d was not kept: %v", off, err)
				}
			}
		})
	}
	for range 50 {
		r.upload(r.commit(f, false))
	}
	writers.Wait()
	if ensure.NoError(t, f.ReadAt(t.Context(), before, 0)); !bytes.Equal(before, after) {
		t.Error("a sector was lost")
	}
}

func TestLocalRequestsDoNotAllocate(t *testing.T) {
	r := newRig(t)
	f, p := r.blank(64*block), noise(1, 16*block)
	defer f.Close()
	ensure.NoError(t, f.WriteAt(t.Context(), p, 0))
	r.upload(r.commit(f, false))
	ensure.NoError(t, f.WriteAt(t.Context(), p, 16*block))
	r.commit(f, false)
	all := make([]byte, f.Size())
	allocations := testing.AllocsPerRun(200, func() {
		ensure.NoError(t, f.WriteAt(cache.NoWait, p, 32*block))
		ensure.NoError(t, f.Zero(cache.NoWait, 33*block, block))
		ensure.NoError(t, f.WriteAt(cache.NoWait, p[:512], 34*block))
		ensure.NoError(t, f.ReadAt(cache.NoWait, all, 0)) // the cache, a local layer, the head and a hole
	})
	if allocations > 0 {
		t.Errorf("writes, a discard and a read made %v allocations", allocations)
	}
}

func TestRequestsOutsideAFileFail(t *testing.T) {
	t.Parallel()
	f, p := newRig(t).blank(block), make([]byte, 2)
	for _, off := range []int64{-1, block - 1, 1 << 62} {
		for _, err := range []error{f.ReadAt(t.Context(), p, off), f.WriteAt(t.Context(), p, off), f.Zero(t.Context(), off, 2)} {
			if !errors.Is(err, ErrRange) {
				t.Errorf("offset %d gave %v", off, err)
			}
		}
	}
	f.Close()
	for _, err := range []error{f.ReadAt(t.Context(), p, 0), f.WriteAt(t.Context(), p, 0), f.Zero(t.Context(), 0, block)} {
		if !errors.Is(err, ErrClosed) {
			t.Errorf("a closed layered file gave %v", err)
		}
	}
}
