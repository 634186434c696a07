package cache

import (
	"context"
	"hash/crc32"
	"sync"
	"sync/atomic"
)

// MaxFetchChunks bounds how many neighbouring chunks one fetch asks for.
const MaxFetchChunks = 16

// NoWait is a context that has already ended. A read under it succeeds if all its data is local.
// Otherwise it starts to fetch all that is missing, and returns context.Canceled.
var NoWait = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

var chunkBuffers = sync.Pool{New: func() any { return new([ChunkBytes]byte) }}

// Source is where a set's chunks come from.
type Source interface {
	// Fetch returns n chunks from first on, verified and joined. n is at most MaxFetchChunks.
	Fetch(ctx context.Context, first, n int) ([]byte, error)
	// Matches reports whether data is the chunk.
	Matches(chunk int, data []byte) bool
}

// Separate is a Source that bounds its fetches with a semaphore of its own, instead of the cache's.
type Separate interface{ Turns() chan struct{} }

// Set is the chunks of one key, read as one array of blocks.
type Set struct {
	cache    *Cache
	key      Key
	entries  []atomic.Pointer[entry]
	bypassed atomic.Int32

	// Guarded by cache.mu:
	refs    int // entries, and callers of OpenSet
	flights map[int]*flight
}

// flight is a fetch in progress. Every reader of its chunks waits for it.
type flight struct {
	first, n int
	ahead    bool // FetchAhead began it, and took its turn
	done     chan struct{}
	data     []byte
	err      error
}

// OpenSet returns the set of a key, which has the given number of chunks.
func (c *Cache) OpenSet(key Key, chunks int) *Set {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.sets[key]
	if s == nil || len(s.entries) != chunks {
		s = &Set{cache: c, key: key, entries: make([]atomic.Pointer[entry], chunks)}
		c.sets[key] = s
	}
	s.refs++
	return s
}

// Close ends the caller's use of the set. Its chunks stay cached.
func (s *Set) Close() {
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	s.unref()
}

func (s *Set) unref() {
	if s.refs--; s.refs == 0 && s.cache.sets[s.key] == s {
		delete(s.cache.sets, s.key)
	}
}

// Read fills p from the set at off. Both are whole blocks. If all of it is cached, Read takes no
// lock and allocates nothing. It makes one attempt to fetch the rest.
func (s *Set) Read(ctx context.Context, src Source, p []byte, off int64) error {
	last := int((off + int64(len(p)) - 1) / ChunkBytes)
	var gaveUp error
	for len(p) > 0 {
		chunk, within := int(off/ChunkBytes), int(off%ChunkBytes)
		n := min(len(p), ChunkBytes-within)
		if !s.hit(src, chunk, p[:n], within) {
			f := s.join(src, chunk, last)
			if f == nil {
				continue // it has just arrived
			}
			select {
			case <-f.done:
				if f.err != nil && f.ahead {
					continue // the fault may be in a chunk that this read does not need
				} else if f.err != nil {
					return f.err
				}
				n = copy(p, f.data[off-int64(f.first)*ChunkBytes:])
				for i := chunk; i <= min(last, f.first+f.n-1); i++ {
					s.cache.endAhead(s.entries[i].Load())
				}
			case <-ctx.Done():
				gaveUp = ctx.Err() // go on, to start the other fetches
			}
		}
		p, off = p[n:], off+int64(n)
	}
	return gaveUp
}

// ReadCached fills p with the chunks from first on, and reports whether all of them were cached. It fetches nothing.
func (s *Set) ReadCached(src Source, p []byte, first int) bool {
	for chunk := first; len(p) > 0; chunk++ {
		n := min(len(p), ChunkBytes)
		if !s.hit(src, chunk, p[:n], 0) {
			return false
		}
		p = p[n:]
	}
	return true
}

// hit fills p from a cached chunk, and discards the chunk if it is damaged.
func (s *Set) hit(src Source, chunk int, p []byte, within int) bool {
	e := s.entries[chunk].Load()
	if e == nil {
		return false
	}
	if !s.cache.read(e, src, p, within) {
		s.cache.discard(e)
		return false
	}
	if !e.used.Load() {
		e.used.Store(true)
	}
	s.cache.endAhead(e)
	if e.unread.Load() != 0 {
		e.unread.Store(0)
	}
	return s.entries[chunk].Load() == e // or else the cell may have been reused under the read
}

func (c *Cache) read(e *entry, src Source, p []byte, within int) bool {
	start := int64(e.cell) * ChunkBytes
	sums := e.sums.Load()
	if sums == nil {
		buf := chunkBuffers.Get().(*[ChunkBytes]byte)
		defer chunkBuffers.Put(buf)
		data := buf[:e.bytes]
		if _, err := c.data.ReadAt(data, start); err != nil || !src.Matches(e.chunk, data) {
			return false
		}
		e.sums.Store(blockSums(data))
		copy(p, data[within:])
		return true
	}
	if _, err := c.data.ReadAt(p, start+int64(within)); err != nil {
		return false
	}
	for i := 0; i < len(p); i += BlockBytes {
		if crc32.Checksum(p[i:i+BlockBytes], castagnoli) != sums[(within+i)/BlockBytes] {
			return false
		}
	}
	return true
}

func blockSums(data []byte) *[ChunkBlocks]uint32 {
	var sums [ChunkBlocks]uint32
	for i := range len(data) / BlockBytes {
		sums[i] = crc32.Checksum(data[i*BlockBytes:][:BlockBytes], castagnoli)
	}
	return &sums
}

// join returns the flight that brings a chunk, or nil if the chunk is cached. A new flight also
// brings the missing chunks that follow, up to last.
func (s *Set) join(src Source, chunk, last int) *flight {
	c := s.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if f := s.flights[chunk]; f != nil || s.entries[chunk].Load() != nil {
		return f
	}
	f := &flight{first: chunk, n: s.missing(chunk, last)}
	if f.err = c.ctx.Err(); f.err != nil {
		f.done = make(chan struct{})
		close(f.done)
		return f
	}
	s.launch(src, f)
	return f
}

// missing counts the chunks from first on that one new flight could bring. The caller holds cache.mu.
func (s *Set) missing(first, last int) (n int) {
	for first+n <= last && n < MaxFetchChunks && s.flights[first+n] == nil && s.entries[first+n].Load() == nil {
		n++
	}
	return n
}

// launch starts a flight. The caller holds cache.mu.
func (s *Set) launch(src Source, f *flight) {
	if s.flights == nil {
		s.flights = map[int]*flight{}
	}
	f.done = make(chan struct{})
	for i := range f.n {
		s.flights[f.first+i] = f
	}
	s.cache.fetches.Go(func() { s.runFlight(src, f) })
}

// turns returns the semaphore that bounds a source's fetches.
func (c *Cache) turns(src Source) chan struct{} {
	if own, ok := src.(Separate); ok {
		return own.Turns()
	}
	return c.fetching
}

func (s *Set) runFlight(src Source, f *flight) {
	c := s.cache
	turns := c.turns(src)
	if !f.ahead {
		turns <- struct{}{}
	}
	f.data, f.err = src.Fetch(c.ctx, f.first, f.n)
	<-turns
	for i := range f.n {
		cached := f.err == nil && s.put(f.first+i, f.data[i*ChunkBytes:min((i+1)*ChunkBytes, len(f.data))], f.ahead)
		if f.ahead && !cached {
			c.unreadAhead.Add(-1)
		}
	}
	c.mu.Lock()
	for i := range f.n {
		delete(s.flights, f.first+i)
	}
	c.mu.Unlock()
	close(f.done)
}

// Fits reports whether the whole set could be cached without displacing most other chunks, and is wanted there.
func (s *Set) Fits() bool { return len(s.entries) <= s.cache.limit()/2 && s.bypassed.Load() == 0 }

// Bypass makes Fits false until done is called.
func (s *Set) Bypass() (done func()) {
	s.bypassed.Add(1)
	return func() { s.bypassed.Add(-1) }
}

// Put caches a chunk that is known to be right. If the disk has no room, it does nothing.
func (s *Set) Put(chunk int, data []byte) { s.put(chunk, data, false) }

func (s *Set) put(chunk int, data []byte, ahead bool) (cached bool) {
	c := s.cache
	if s.entries[chunk].Load() != nil {
		return false
	}
	cell, ok := c.take()
	if !ok {
		return false
	}
	e := &entry{set: s, chunk: chunk, cell: cell, bytes: len(data)}
	e.sums.Store(blockSums(data))
	e.ahead.Store(ahead)
	e.used.Store(ahead) // or it would be evicted before the chunks that its reader is done with
	_, err := c.data.WriteAt(data, int64(cell)*ChunkBytes)
	if err == nil {
		_, err = c.table.WriteAt(e.record(), int64(cell)*recordBytes)
	}
	c.mu.Lock()
	ok = err == nil && c.attach(e)
	c.mu.Unlock()
	if !ok {
		c.release([]int{cell})
	}
	return ok
}
