package layered

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testsize"
)

// Only a window of each file is used, which lies across the border of two regions and of two of
// a head's pages.
const (
	windowBytes = 300 * block
	windowStart = 16384*block - windowBytes/2
	fileBytes   = windowStart + windowBytes
)

// subject is a file, and the plain array that it must agree with.
type subject struct {
	*File
	want, atSeal []byte
}

type frozen struct {
	*Stack
	want []byte
}

type world struct {
	*rig
	rand     *rand.Rand
	subjects []*subject
	captures []frozen
	merges   int64
}

func TestFilesAgreeWithAByteArray(t *testing.T) {
	seeds := testsize.Pick[uint64](3, 100)
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			w := &world{rig: newRig(t), rand: rand.New(rand.NewPCG(seed, 0))}
			w.subjects = []*subject{{w.blank(fileBytes), make([]byte, windowBytes), make([]byte, windowBytes)}}
			for range 1000 {
				w.step()
			}
			w.reopen()
			if w.merges == 0 {
				t.Error("nothing was compacted")
			}
			w.releaseAll()
			w.pool.merges.Wait()
			w.lib.Close()
			if left, err := os.ReadDir(filepath.Join(w.dir, "layers")); err != nil || len(left) > 0 || w.lib.LocalBytes() != 0 {
				t.Errorf("%d local bytes are left, in %v: %v", w.lib.LocalBytes(), left, err)
			}
		})
	}
}

// span picks a range of the window, aligned to bytes, sectors or blocks.
func (w *world) span() (off, n int) {
	unit := []int{1, 512, block, block}[w.rand.IntN(4)]
	n = unit * (1 + w.rand.IntN([]int{2, 8, 24, 100}[w.rand.IntN(4)]*block/unit))
	return unit * w.rand.IntN((windowBytes-n)/unit+1), n
}

func (w *world) step() {
	ctx, s := w.t.Context(), w.subjects[w.rand.IntN(len(w.subjects))]
	off, n := w.span()
	switch op := w.rand.IntN(200); {
	case op < 70: // write noise, text or zeros, with a gap of zeros
		p := [][]byte{noise(w.rand.Uint64(), n), bytes.Repeat([]byte{byte(op)}, n)}[op%2]
		gap := w.rand.IntN(n)
		clear(p[gap:min(n, gap+w.rand.IntN(3*block))])
		ensure.NoError(w.t, s.WriteAt(ctx, p, int64(windowStart+off)))
		copy(s.want[off:], p)
	case op < 85: // discard
		ensure.NoError(w.t, s.Zero(ctx, int64(windowStart+off), int64(n)))
		clear(s.want[off : off+n])
	case op < 125:
		w.compare(s, s.want, off, n)
	case op < 150:
		s.Seal()
		s.atSeal = slices.Clone(s.want)
	case op < 180: // capture, with or without a finished compaction
		if op%2 == 0 {
			w.pool.merges.Wait()
		}
		w.captures = append(w.captures, frozen{s.Freeze(w.rand.IntN(100) == 0), s.atSeal})
		w.compare(s, s.want, 0, windowBytes)
		if len(w.captures) > 4 {
			w.prune(w.rand.IntN(4))
		}
	case len(w.captures) == 0:
	case op < 184:
		w.fork(w.captures[w.rand.IntN(len(w.captures))])
	case op < 194:
		w.upload(w.captures[w.rand.IntN(len(w.captures))].Stack)
	case op < 199: // evict
		for _, key := range w.cache.Keys() {
			w.cache.Drop(key)
		}
	default:
		w.reopen()
	}
}

func (w *world) compare(r blockReader, want []byte, off, n int) {
	w.t.Helper()
	got := bytes.Repeat([]byte{0xee}, n)
	ensure.NoError(w.t, readUnaligned(w.t.Context(), r, got, int64(windowStart+off)))
	if !bytes.Equal(got, want[off:off+n]) {
		w.t.Fatalf("%d bytes at %d differ", n, off)
	}
}

func (w *world) fork(c frozen) {
	if len(w.subjects) == 2 {
		w.subjects[0].Close()
		w.subjects = w.subjects[1:]
	}
	w.subjects = append(w.subjects, &subject{w.pool.NewFile(c.Stack, fileBytes), slices.Clone(c.want), c.want})
}

// prune drops a capture, once its index has agreed with one that is built from its layers alone.
func (w *world) prune(i int) {
	c := w.captures[i]
	rebuilt := w.pool.NewStack(c.Layers(), c.Shared())
	for _, l := range c.Layers() {
		if c.visible[l] != rebuilt.visible[l] {
			w.t.Fatalf("a layer shows %+v, and is counted as %+v", rebuilt.visible[l], c.visible[l])
		}
	}
	for _, s := range []*Stack{c.Stack, rebuilt} {
		w.compare(s, c.want, 0, windowBytes)
		s.Release()
	}
	w.captures = slices.Delete(w.captures, i, i+1)
}

func (w *world) releaseAll() {
	for _, s := range w.subjects {
		s.Close()
	}
	for w.subjects = nil; len(w.captures) > 0; {
		w.prune(0)
	}
}

// reopen drops all that is in memory, and opens the captures from the disk and the store.
func (w *world) reopen() {
	wanted := map[layer.ID]bool{}
	for _, c := range w.captures {
		for _, l := range c.Layers() {
			ensure.NoError(w.t, l.Save())
			wanted[l.ID()] = true
		}
	}
	_, applied := w.pool.Merges()
	w.merges += applied
	w.close()
	local := w.open(wanted)
	w.subjects = nil
	for i, c := range w.captures {
		var layers []*layer.Layer
		for _, old := range c.Layers() {
			l, err := w.lib.Open(w.t.Context(), old.ID())
			ensure.NoError(w.t, err)
			layers = append(layers, l)
		}
		w.captures[i].Stack = w.pool.NewStack(layers, c.Shared())
		w.lib.Release(layers...)
		w.compare(w.captures[i], c.want, 0, windowBytes)
	}
	for _, l := range local {
		w.lib.Release(l)
	}
	w.fork(w.captures[len(w.captures)-1])
}
