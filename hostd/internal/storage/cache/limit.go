package cache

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
