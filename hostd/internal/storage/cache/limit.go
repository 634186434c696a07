package cache

import (
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
)

// evictBatch is how many chunks SetLimit evicts under the lock.
const evictBatch = 1024

// DiskBytes is the room that the cached chunks take.
func (c *Cache) DiskBytes() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return int64(c.inUse()) * ChunkBytes
}

// inUse counts the cells that are not free. The caller holds mu.
func (c *Cache) inUse() int { return len(c.cells) - len(c.free) }

// limit is the number of cells that may be in use.
func (c *Cache) limit() int { return int(c.cellLimit.Load()) }

// SetLimit bounds the cache further than Open did, though not below MinBytes. It gives the room of the chunks that
// no longer fit back to the file system, and reports whether there were any.
func (c *Cache) SetLimit(bytes int64) (shrunk bool) {
	c.cellLimit.Store(min(max(bytes, MinBytes)/ChunkBytes, int64(c.capacity)))
	for {
		var cells []int
		c.mu.Lock()
		for range min(c.inUse()-c.limit(), evictBatch) {
			cell, ok := c.evict()
			if !ok {
				break
			}
			cells = append(cells, cell)
		}
		c.mu.Unlock()
		if len(cells) == 0 {
			return shrunk
		}
		c.release(cells)
		shrunk = true
	}
}

// trimBatch is how many cells Trim looks at under the lock.
const trimBatch = 4096

// Trim takes out of the host's memory the chunks that have gone unread through that many calls. They
// stay on the disk. Calls must not overlap.
func (c *Cache) Trim(calls uint32) {
	for first := 0; ; first += trimBatch {
		unread, more := c.age(first, calls)
		for cell, n := range consecutive.Runs(unread) {
			_ = unix.Fadvise(int(c.data.Fd()), int64(cell)*ChunkBytes, int64(n)*ChunkBytes, unix.FADV_DONTNEED) // only advice
		}
		if !more {
			return
		}
	}
}

// age counts a call of Trim against one batch of cells, and returns those that have just gone unread for that many calls.
// It returns each twice, since the first advice only starts the writing of a dirty page.
func (c *Cache) age(first int, calls uint32) (unread []int, more bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for cell := first; cell < min(first+trimBatch, len(c.cells)); cell++ {
		if e := c.cells[cell]; e != nil && e.unread.Load() <= calls && e.unread.Add(1) >= calls {
			unread = append(unread, cell)
		}
	}
	return unread, first+trimBatch < len(c.cells)
}
