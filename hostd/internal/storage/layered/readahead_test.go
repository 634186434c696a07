package layered

import (
	"bytes"
	"context"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

const mib = 1 << 20

// coldDrive is a file whose data is not on the host.
type coldDrive struct {
	*File
	t    *testing.T
	rig  *rig
	want []byte
	buf  [block]byte

	fetchedBefore int64
	// The rest is for a remote layer.
	damagedAt     int64 // an offset that cannot be fetched, or 0
	remoteFetched atomic.Int64
}

func newColdDrive(t *testing.T, bytes int, cacheBytes int64) *coldDrive {
	d := &coldDrive{t: t, rig: newRigWithCache(t, cacheBytes), want: noise(1, bytes)}
	d.fetchedBefore = d.rig.store.FetchedBytes()
	return d
}

func (d *coldDrive) inStore() *coldDrive {
	d.File = d.rig.blank(len(d.want))
	d.t.Cleanup(d.Close)
	ensure.NoError(d.t, d.WriteAt(d.t.Context(), d.want, 0))
	d.rig.upload(d.rig.commit(d.File, true))
	for _, key := range d.rig.cache.Keys() {
		d.rig.cache.Drop(key)
	}
	return d
}

func (d *coldDrive) inRegistry() *coldDrive {
	l := d.rig.lib.NewRemote([]byte("origin"), []layer.Extent{{Count: uint32(len(d.want) / block)}}, d)
	defer d.rig.lib.Release(l)
	stack := d.rig.pool.NewStack([]*layer.Layer{l}, 1)
	defer stack.Release()
	d.File = d.rig.pool.NewFile(stack, int64(len(d.want)))
	d.t.Cleanup(d.Close)
	return d
}

// Read implements layer.Remote.
func (d *coldDrive) Read(_ context.Context, pieces []layer.Piece) error {
	for _, p := range pieces {
		if d.damagedAt > 0 && p.Offset <= d.damagedAt && d.damagedAt < p.Offset+int64(len(p.Buffer)) {
			return rpc.Errorf(rpc.Damaged, "the blob is damaged")
		}
		d.remoteFetched.Add(int64(copy(p.Buffer, d.want[p.Offset:])))
	}
	return nil
}

// read asks for blocks one at a time, as a front end does.
func (d *coldDrive) read(off, n int) {
	for p := d.buf[:]; n > 0; off, n = off+block, n-block {
		if d.ReadAt(cache.NoWait, p, int64(off)) != nil {
			ensure.NoError(d.t, d.ReadAt(d.t.Context(), p, int64(off)))
		}
		if !bytes.Equal(p, d.want[off:][:block]) {
			d.t.Fatalf("the block at %d is wrong", off)
		}
	}
}

// fetched waits for the fetches, and returns their bytes.
func (d *coldDrive) fetched() int {
	d.rig.cache.AwaitFetches()
	return int(d.rig.store.FetchedBytes() - d.fetchedBefore + d.remoteFetched.Load())
}

func TestSequentialReadsAreFetchedAheadByAsMuchAsTheyHaveRead(t *testing.T) {
	for name, place := range map[string]func(*coldDrive) *coldDrive{"store": (*coldDrive).inStore, "registry": (*coldDrive).inRegistry} {
		t.Run(name, func(t *testing.T) {
			d := place(newColdDrive(t, 16*mib, 256*mib))
			d.read(0, 4*mib)
			if got := d.fetched(); got < 7*mib || got > 8*mib {
				t.Errorf("a read of 4 MiB fetched %d KiB, want 7 to 8 MiB", got>>10)
			}
			d.read(4*mib, 12*mib)
			if got := d.fetched(); got != 16*mib {
				t.Errorf("a read of all 16 MiB fetched %d KiB", got>>10)
			}
		})
	}
}

func TestInterleavedStreamsAreEachFetchedAheadAmongRandomReads(t *testing.T) {
	const streams, apart = 4, 4 * mib
	d, random := newColdDrive(t, 32*mib, 256*mib).inRegistry(), rand.New(rand.NewPCG(1, 2))
	for off := 0; off < mib; off += block {
		for s := range streams {
			d.read(s*apart+off, block)
		}
		d.read(16*mib+block*random.IntN(16*mib/block), block)
		d.fetched() // so that no stream finds the turns taken
	}
	for s := range streams {
		if err := d.view.Load().read(cache.NoWait, 0, make([]byte, mib/2), uint32((s*apart+mib)/block)); err != nil {
			t.Errorf("stream %d was not fetched ahead: %v", s, err)
		}
	}
}

func TestRandomAndShortReadsFetchOnlyTheirChunks(t *testing.T) {
	d, random := newColdDrive(t, 32*mib, 256*mib).inRegistry(), rand.New(rand.NewPCG(1, 2))
	chunks := map[int]bool{}
	for range 200 {
		n := []int{block, block, 16 * block, 32 * block}[random.IntN(4)]
		off := block * random.IntN((32*mib-n)/block)
		d.read(off, n)
		for c := off / cache.ChunkBytes; c <= (off+n-1)/cache.ChunkBytes; c++ {
			chunks[c] = true
		}
	}
	if got, want := d.fetched(), len(chunks)*cache.ChunkBytes; got != want {
		t.Errorf("fetched %d KiB, and the reads lie in %d KiB of chunks", got>>10, want>>10)
	}
}

func TestReadingAheadDoesNotThrashASmallCache(t *testing.T) {
	for _, c := range []struct{ cacheBytes, streams int }{{cache.MinBytes, 1}, {4 * mib, 1}, {8 * mib, 8}} {
		d := newColdDrive(t, 32*mib, int64(c.cacheBytes)).inRegistry()
		share := len(d.want) / c.streams
		for off := 0; off < share; off += block {
			for s := range c.streams {
				d.read(s*share+off, block)
			}
			d.fetched() // the reader is slower than the store, which is when the most is unread
		}
		if got := d.fetched(); got > len(d.want)*11/10 {
			t.Errorf("%+v: a read of 32 MiB fetched %d KiB", c, got>>10)
		}
	}
}

func TestWhatAHeadCoversIsNotFetchedAhead(t *testing.T) {
	d := newColdDrive(t, 4*mib, 256*mib).inRegistry()
	ensure.NoError(t, d.WriteAt(t.Context(), d.want[mib:], mib))
	d.read(0, 4*mib)
	if got := d.fetched(); got != mib {
		t.Errorf("fetched %d KiB, want 1 MiB", got>>10)
	}
}

func TestDamageAheadFailsNoReadOfOtherData(t *testing.T) {
	d := newColdDrive(t, 8*mib, 256*mib).inRegistry()
	d.damagedAt = 4*mib + cache.ChunkBytes
	d.read(0, int(d.damagedAt))
}

func TestAStreamOverLocalDataAllocatesNothing(t *testing.T) {
	d := newColdDrive(t, 8*mib, 256*mib).inStore()
	ensure.NoError(t, d.view.Load().read(t.Context(), 0, make([]byte, 7*mib), mib/block))
	d.read(0, mib)
	d.fetched()
	off := mib
	if n := testing.AllocsPerRun(2, func() { d.read(off, 2*mib); off += 2 * mib }); n > 0 {
		t.Errorf("%v allocations for each 2 MiB", n)
	}
}
