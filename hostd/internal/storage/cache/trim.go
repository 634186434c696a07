package cache

import (
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
)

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
