package cache

import (
	"context"
)

// Capacity is the most that the cached chunks can take.
func (c *Cache) Capacity() int64 { return int64(c.limit()) * ChunkBytes }

// Has reports whether a chunk is cached.
func (s *Set) Has(chunk int) bool { return s.entries[chunk].Load() != nil }

// Fetch makes one attempt to cache the chunks from first to last.
func (s *Set) Fetch(ctx context.Context, src Source, first, last int) error {
	for chunk := first; chunk <= last; chunk++ {
		f := s.join(src, chunk, last)
		if f == nil {
			continue
		}
		select {
		case <-f.done:
		case <-ctx.Done():
			return ctx.Err()
		}
		if f.err != nil {
			return f.err
		}
		chunk = f.first + f.n - 1
	}
	return nil
}

// MaxAheadBytes is how far ahead of one reader it is worth fetching, for a cache of this size.
func (c *Cache) MaxAheadBytes() int64 { return c.Capacity() / 8 }

// FetchAhead starts to fetch the chunks from first to last, which nobody has asked for yet. It never waits, and reports
// whether each is now cached or on its way. No read fails because such a fetch did.
//
// It leaves half of the concurrent fetches to reads. Chunks that were fetched ahead and are still unread may take a quarter
// of the cache, or as much as is unused.
func (s *Set) FetchAhead(src Source, first, last int) bool {
	c, turns := s.cache, s.cache.turns(src)
	c.mu.Lock()
	defer c.mu.Unlock()
	for chunk := first; chunk <= last; chunk++ {
		n := s.missing(chunk, last)
		if n == 0 {
			continue
		}
		unused := c.limit() - c.inUse()
		if int(c.unreadAhead.Load())+n > max(c.limit()/4, unused) || len(turns) >= cap(turns)/2 || c.ctx.Err() != nil {
			return false
		}
		// The turn is taken now, so that a read that joins this fetch never waits in a queue for it.
		select {
		case turns <- struct{}{}:
		default:
			return false
		}
		c.unreadAhead.Add(int64(n))
		s.launch(src, &flight{first: chunk, n: n, ahead: true})
		chunk += n - 1
	}
	return true
}

// endAhead stops counting an entry as fetched ahead, because it has been read or evicted.
func (c *Cache) endAhead(e *entry) {
	if e != nil && e.ahead.Load() && e.ahead.Swap(false) {
		c.unreadAhead.Add(-1)
	}
}
