package cache

import "context"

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
