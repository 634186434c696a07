package layered

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testsize"
)

func wantContent(t *testing.T, r blockReader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	ensure.NoError(t, readUnaligned(t.Context(), r, got, 0))
	for b := range len(want) / block {
		if !bytes.Equal(got[b*block:][:block], want[b*block:][:block]) {
			t.Fatalf("block %d is wrong", b)
		}
	}
}

func TestDiscardZeroesOnlyOwnDataThatIsOlderThanTheMark(t *testing.T) {
	r := newRig(t)
	f, want := r.blank(8*block), make([]byte, 8*block)
	defer f.Close()
	write := func(off, n int) {
		p := noise(uint64(off+n), n)
		ensure.NoError(t, f.WriteAt(t.Context(), p, int64(off)))
		copy(want[off:], p)
	}
	write(0, block) // a template's
	r.commit(f, true)
	write(1*block, block) // in an unshared layer
	r.commit(f, false)
	write(2*block, block) // in a sealed head
	f.Seal()
	write(3*block, 4*block) // in the head
	if got := f.OwnBytes(); got != 6*block {
		t.Errorf("the layered file owns %d blocks, want 6", got/block)
	}
	mark := f.Mark()
	write(4*block, block)
	write(5*block+512, 512)
	zeroed, err := f.Discard(mark, []layer.Span{{Block: 0, Count: 6}, {Block: 7, Count: 1}})
	if err != nil || zeroed != 3 {
		t.Errorf("zeroed %d blocks, want 3: %v", zeroed, err)
	}
	clear(want[1*block : 4*block])
	wantContent(t, f, want)
	var data uint32
	for _, l := range r.commit(f, false).Layers() {
		data += l.DataBlocks()
	}
	if data != 4 {
		t.Errorf("the capture has %d blocks of data, want 4", data)
	}
}

func TestDiscardRefusesStaleMarksAndWrongLists(t *testing.T) {
	f, want := newRig(t).blank(4*block), noise(1, 4*block)
	defer f.Close()
	ensure.NoError(t, f.WriteAt(t.Context(), want, 0))
	refuse := func(what string, mark uint64, code error, free ...layer.Span) {
		t.Helper()
		if _, err := f.Discard(mark, free); !errors.Is(err, code) {
			t.Errorf("%s gave %v, want %v", what, err, code)
		}
		wantContent(t, f, want)
	}
	all := layer.Span{Count: 4}
	refuse("no mark", 0, ErrStaleMark, all)
	replaced, mark := f.Mark(), f.Mark()
	refuse("a replaced mark", replaced, ErrStaleMark, all)
	refuse("a run past the end", mark, rpc.Invalid, layer.Span{Count: 1}, layer.Span{Block: 3, Count: 2})
	refuse("a run that wraps around", mark, rpc.Invalid, layer.Span{Block: 2, Count: 1<<32 - 1})
	refuse("overlapping runs", mark, rpc.Invalid, all, all)
	refuse("an empty list", mark, nil)
	refuse("a used mark", mark, ErrStaleMark, all)
}

// fileSystem allocates and frees blocks as a guest's does: a block is taken before it is written.
type fileSystem struct {
	mu   sync.Mutex
	used []bool
}

func (fs *fileSystem) set(block int, used bool) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.used[block] = used
}

func (fs *fileSystem) free() (free []layer.Span) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for b, used := range fs.used {
		if n := len(free) - 1; !used && n >= 0 && int(free[n].Block+free[n].Count) == b {
			free[n].Count++
		} else if !used {
			free = append(free, layer.Span{Block: uint32(b), Count: 1})
		}
	}
	return free
}

func TestDiscardsThatRaceWithWritesAndSealsKeepEveryUsedBlock(t *testing.T) {
	const writers, blocks = 3, 96
	for seed := range testsize.Pick[uint64](3, 50) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			r, fs := newRig(t), &fileSystem{used: make([]bool, blocks)}
			f, want := r.blank(blocks*block), make([]byte, blocks*block)
			defer f.Close()
			// Each step of a writer lets the host take one, so that they interleave on any scheduler.
			steps := make(chan struct{})
			var guest sync.WaitGroup
			for w := range writers {
				guest.Go(func() {
					random, got := rand.New(rand.NewPCG(seed, uint64(w))), make([]byte, block)
					for range 1000 {
						steps <- struct{}{}
						b := writers*random.IntN(blocks/writers) + w
						content := want[b*block:][:block]
						off, n := 0, block
						if fs.used[b] {
							if err := f.ReadAt(t.Context(), got, int64(b*block)); err != nil || !bytes.Equal(got, content) {
								t.Errorf("block %d is in use and has changed: %v", b, err)
								return
							}
							if random.IntN(2) == 0 {
								fs.set(b, false)
								clear(content)
								continue
							}
							off, n = 512*random.IntN(8), 512
						}
						fs.set(b, true)
						copy(content[off:], noise(random.Uint64(), n))
						if err := f.WriteAt(t.Context(), content[off:off+n], int64(b*block+off)); err != nil {
							t.Error(err)
						}
					}
				})
			}
			go func() { guest.Wait(); close(steps) }()

			type call struct {
				mark uint64
				free []layer.Span
			}
			var calls []call // some are sent late, twice or never
			var mark uint64
			var zeroed int64
			random := rand.New(rand.NewPCG(seed, writers))
			for range steps {
				switch op := random.IntN(40); {
				case op < 2:
					mark = f.Mark()
				case op < 6:
					calls = append(calls, call{mark, fs.free()})
				case op < 10 && len(calls) > 0:
					c := calls[max(0, len(calls)-1-random.IntN(3))]
					n, err := f.Discard(c.mark, c.free)
					if zeroed += n; err != nil && !errors.Is(err, ErrStaleMark) {
						t.Error(err)
					}
				case op == 10:
					f.Seal()
				case op == 11:
					f.Freeze(false).Release()
				}
			}
			if zeroed == 0 {
				t.Error("nothing was discarded during the race")
			}
			_, err := f.Discard(f.Mark(), fs.free())
			ensure.NoError(t, err)
			wantContent(t, r.commit(f, false), want)
			if got, used := f.OwnBytes()/block, len(slices.DeleteFunc(fs.used, func(u bool) bool { return !u })); got != int64(used) {
				t.Errorf("the layered file keeps %d blocks, and %d are in use", got, used)
			}
		})
	}
}
