package layered

import (
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
)

const (
	// maxStreams is how many interleaved sequential readers of one file are followed.
	maxStreams = 16
	// Reads count as sequential once minStreamReads of them, each starting where the last one ended,
	// have covered more than minStreamBytes. That is twice what Linux reads around a page fault.
	minStreamReads = 3
	minStreamBytes = 256 << 10
	// slackBytes is how far a sequential reader may skip forward, or a request may come out of order.
	slackBytes = 256 << 10
	// maxWindowBytes is how far ahead of a reader data is fetched, at most.
	maxWindowBytes = 16 << 20
	// stepBytes is how much is asked for at a time, so that it fills one request to the store.
	stepBytes = cache.MaxFetchChunks * cache.ChunkBytes
)

// streams finds the sequential readers of a file, and fetches ahead of them. Only a read that needs the store begins a
// stream. No method waits: a stream that is locked is skipped.
type streams struct {
	// next is where each stream's last read ended, or 0. It changes under the stream's lock.
	next   [maxStreams]atomic.Int64
	all    [maxStreams]stream
	misses atomic.Int64 // counts the streams begun, as a clock for usedAt
}

type stream struct {
	usedAt atomic.Int64

	mu        sync.Mutex
	reads     int
	readBytes int64
	fetchedTo int64 // fetches have been started for all below this offset
	retryAt   int64 // the cache was busy, and is not asked again until the reader is here
}

func (s *stream) sequential() bool { return s.reads >= minStreamReads && s.readBytes > minStreamBytes }

// noteRead is told of each read, and whether it lacked data.
func (f *File) noteRead(off, end int64, missed bool) {
	t := &f.streams
	for i := range t.next {
		next := t.next[i].Load()
		if next != 0 && off <= next+slackBytes && end >= next-slackBytes && f.follow(i, off, end) {
			return
		}
	}
	if !missed {
		return
	}
	oldest := 0
	for i := range t.all {
		if t.all[i].usedAt.Load() < t.all[oldest].usedAt.Load() {
			oldest = i
		}
	}
	if s := &t.all[oldest]; s.mu.TryLock() {
		s.reads, s.readBytes, s.fetchedTo, s.retryAt = 1, end-off, 0, 0
		s.usedAt.Store(t.misses.Add(1))
		t.next[oldest].Store(end)
		s.mu.Unlock()
	}
}

// follow reports whether a read near the end of stream i belongs to it, and if so moves the stream on.
func (f *File) follow(i int, off, end int64) bool {
	t, s := &f.streams, &f.streams.all[i]
	if !s.mu.TryLock() {
		return true
	}
	defer s.mu.Unlock()
	next := t.next[i].Load()
	switch {
	case end == next: // the same request again, now prepared to wait
		return true
	case off != next && !s.sequential():
		return false
	case end < next:
		return true
	}
	s.reads++
	s.readBytes += end - max(off, next)
	s.usedAt.Store(t.misses.Load())
	t.next[i].Store(end)
	if s.sequential() && end >= s.retryAt {
		f.fetchAhead(s, end)
	}
	return true
}

// fetchAhead keeps a window of data on its way. The window is as long as what the stream has read,
// so a reader that stops has wasted no more than it used.
func (f *File) fetchAhead(s *stream, from int64) {
	window := min(s.readBytes, maxWindowBytes, f.pool.lib.MaxAheadBytes())
	step := max(cache.ChunkBytes, min(stepBytes, window/2))
	for s.fetchedTo = max(s.fetchedTo, from); s.fetchedTo+step <= from+window && s.fetchedTo < f.bytes; s.fetchedTo += step {
		w := f.view.Load()
		if w == nil {
			return
		}
		var p layer.Prefetch
		end := uint32((min(s.fetchedTo+step, f.bytes) + layer.BlockBytes - 1) / layer.BlockBytes)
		for block := uint32(s.fetchedTo / layer.BlockBytes); block < end; {
			state, count := w.run(block, end-block)
			if state == layer.Absent {
				w.stack.Want(&p, []layer.Span{{Block: block, Count: count}})
			}
			block += count
		}
		if !p.Start() {
			s.retryAt = from + cache.ChunkBytes
			return
		}
	}
}
