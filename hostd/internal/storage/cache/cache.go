// Package cache keeps decompressed chunks on the local disk, within a bound.
//
// All chunks live in one file of equal cells, and a second file says which chunk each cell holds.
// Neither is ever synced or trusted: a chunk found at start-up is checked against its source's
// checksum before its first use, and every block is checked again on every read.
package cache

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
)

// The units. A chunk is a whole number of blocks, and only a set's last chunk can be short.
const (
	BlockBytes  = 4096
	ChunkBlocks = 16
	ChunkBytes  = ChunkBlocks * BlockBytes
)

// MinBytes is the smallest bound.
const MinBytes = 1 << 20

// ParallelFetches is how many fetches from the store run at once.
func ParallelFetches() int { return max(64, 4*runtime.GOMAXPROCS(0)) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Key names a set of chunks. The same key must always mean the same bytes.
type Key [16]byte

// Cache is the set of cells. It evicts by the clock algorithm: the first chunk that the hand finds unread since its last
// pass.
type Cache struct {
	data, table *os.File
	capacity    int          // cells
	cellLimit   atomic.Int64 // at most capacity; see SetLimit
	bytes       atomic.Int64
	unreadAhead atomic.Int64 // chunks that FetchAhead has brought or is bringing, and nobody has read

	ctx      context.Context // of fetches, which outlive the read that began them
	cancel   context.CancelFunc
	fetches  sync.WaitGroup
	fetching chan struct{}

	mu    sync.Mutex
	sets  map[Key]*Set
	cells []*entry // nil if free, or if being filled or emptied
	free  []int
	hand  int
}

// entry is a chunk in a cell. The cell is reused only after the set has stopped pointing here.
type entry struct {
	set                *Set
	chunk, cell, bytes int
	sums               atomic.Pointer[[ChunkBlocks]uint32] // nil until the chunk has been verified
	used               atomic.Bool
	ahead              atomic.Bool   // counted in unreadAhead
	unread             atomic.Uint32 // calls of Trim since the last read
}

// Open opens or creates the cache in dir. Its files never exceed maxBytes.
func Open(dir string, maxBytes int64) (*Cache, error) {
	if maxBytes < MinBytes {
		return nil, fmt.Errorf("the cache's size is %d bytes, and must be at least %d", maxBytes, MinBytes)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	c := &Cache{
		capacity: int((maxBytes - BlockBytes) / (ChunkBytes + recordBytes)),
		fetching: make(chan struct{}, ParallelFetches()),
		sets:     map[Key]*Set{},
	}
	c.cellLimit.Store(int64(c.capacity))
	c.ctx, c.cancel = context.WithCancel(context.Background())
	var err error
	if c.data, err = os.OpenFile(filepath.Join(dir, "chunks.v1"), os.O_RDWR|os.O_CREATE, 0o600); err == nil {
		if c.table, err = os.OpenFile(filepath.Join(dir, "table.v1"), os.O_RDWR|os.O_CREATE, 0o600); err == nil {
			err = c.load()
		}
	}
	if err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("open the cache: %w", err)
	}
	// Neighbouring cells are unrelated, so reading ahead would only fill the page cache.
	_ = unix.Fadvise(int(c.data.Fd()), 0, 0, unix.FADV_RANDOM)
	return c, nil
}

// Close ends the fetches and waits for them.
func (c *Cache) Close() error {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.AwaitFetches()
	return errors.Join(c.data.Close(), c.table.Close())
}

// AwaitFetches returns once no fetch is running. No read may overlap it.
func (c *Cache) AwaitFetches() { c.fetches.Wait() }

// Bytes is the size of the cached chunks.
func (c *Cache) Bytes() int64 { return c.bytes.Load() }

// Keys names the sets that have chunks or are open.
func (c *Cache) Keys() []Key {
	c.mu.Lock()
	defer c.mu.Unlock()
	keys := make([]Key, 0, len(c.sets))
	for key := range c.sets {
		keys = append(keys, key)
	}
	return keys
}

// Drop discards a set's chunks, and gives their space back to the file system.
func (c *Cache) Drop(key Key) {
	var cells []int
	c.mu.Lock()
	if s := c.sets[key]; s != nil {
		for i := range s.entries {
			if e := s.entries[i].Load(); e != nil {
				c.detach(e)
				cells = append(cells, e.cell)
			}
		}
	}
	c.mu.Unlock()
	c.release(cells)
}

// release frees cells that the caller has detached or taken.
func (c *Cache) release(cells []int) {
	if len(cells) == 0 {
		return
	}
	slices.Sort(cells)
	for first, n := range consecutive.Runs(cells) {
		// A failure leaves stale bytes that are within the bound, and that verification rejects.
		const punch = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
		_ = unix.Fallocate(int(c.data.Fd()), punch, int64(first)*ChunkBytes, int64(n)*ChunkBytes)
		_ = unix.Fallocate(int(c.table.Fd()), punch, int64(first)*recordBytes, int64(n)*recordBytes)
	}
	slices.Reverse(cells) // so that they are taken in ascending order
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.free = append(c.free, cells...); len(c.free) == len(c.cells) {
		c.cells, c.free, c.hand = nil, nil, 0
		_, _ = c.data.Truncate(0), c.table.Truncate(0)
	}
}

// take reserves a cell, evicting a chunk if it must. It fails if every cell is reserved.
func (c *Cache) take() (cell int, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inUse() >= c.limit() {
		return c.evict()
	}
	if n := len(c.free); n > 0 {
		cell, c.free = c.free[n-1], c.free[:n-1]
		return cell, true
	}
	c.cells = append(c.cells, nil)
	return len(c.cells) - 1, true
}

// evict detaches the chunk that has gone unread longest. The caller holds mu.
func (c *Cache) evict() (cell int, ok bool) {
	for range 2 * len(c.cells) {
		e := c.cells[c.hand]
		c.hand = (c.hand + 1) % len(c.cells)
		if e != nil && !e.used.Swap(false) {
			c.detach(e)
			return e.cell, true
		}
	}
	return 0, false
}

// attach publishes an entry, unless its chunk is cached already. The caller holds mu.
func (c *Cache) attach(e *entry) bool {
	if c.sets[e.set.key] != e.set || !e.set.entries[e.chunk].CompareAndSwap(nil, e) {
		return false
	}
	c.cells[e.cell] = e
	e.set.refs++
	c.bytes.Add(int64(e.bytes))
	return true
}

// detach withdraws an entry, and leaves its cell reserved for the caller, who holds mu.
func (c *Cache) detach(e *entry) {
	e.set.entries[e.chunk].Store(nil)
	c.cells[e.cell] = nil
	c.endAhead(e)
	c.bytes.Add(-int64(e.bytes))
	e.set.unref()
}

// discard removes an entry that failed its check, if it has not been evicted since.
func (c *Cache) discard(e *entry) {
	c.mu.Lock()
	current := e.set.entries[e.chunk].Load() == e
	if current {
		c.detach(e)
	}
	c.mu.Unlock()
	if current {
		c.release([]int{e.cell})
	}
}
