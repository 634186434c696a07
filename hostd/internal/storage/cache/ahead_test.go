package cache

import (
	"context"
	"errors"
	"testing"
)

func TestFetchingAheadLeavesHalfOfTheTurnsToReads(t *testing.T) {
	half := ParallelFetches() / 2
	slow := newSource(2 * half)
	slow.gate = make(chan struct{})
	set := slow.open(t, t.TempDir(), 1<<30)
	defer close(slow.gate)
	for chunk := range half + 1 {
		if got := set.FetchAhead(slow, chunk, chunk); got != (chunk < half) {
			t.Fatalf("fetch %d of %d turns: got %v", chunk, 2*half, got)
		}
	}
	(&source{data: slow.data}).read(t, set, half*ChunkBytes, BlockBytes)
}

func TestUnreadChunksStopFetchingAheadInAFullCache(t *testing.T) {
	src := newSource(64)
	set := src.open(t, t.TempDir(), MinBytes)
	src.read(t, set, 32*ChunkBytes, 16*ChunkBytes)
	quarter := set.cache.capacity / 4
	if !set.FetchAhead(src, 0, quarter-1) || set.FetchAhead(src, quarter, quarter) {
		t.Fatal("want exactly a quarter of the cache to be fetched ahead")
	}
	src.read(t, set, 0, BlockBytes)
	if !set.FetchAhead(src, quarter, quarter) {
		t.Error("a chunk that was read still counts")
	}
	set.cache.AwaitFetches()
	if set.cache.Drop(set.key); set.cache.unreadAhead.Load() != 0 {
		t.Errorf("an empty cache counts %d unread chunks", set.cache.unreadAhead.Load())
	}
}

// failingSource fails once its gate opens.
type failingSource struct{ *source }

func (s failingSource) Fetch(context.Context, int, int) ([]byte, error) {
	<-s.gate
	return nil, errors.New("the store has failed")
}

// openOnWait opens a gate when a read begins to wait.
type openOnWait struct {
	context.Context
	gate chan struct{}
}

func (c *openOnWait) Done() <-chan struct{} {
	if c.gate != nil {
		close(c.gate)
		c.gate = nil
	}
	return c.Context.Done()
}

func TestAReadThatJoinsAFailingFetchAheadFetchesForItself(t *testing.T) {
	src, failing := newSource(4), failingSource{&source{gate: make(chan struct{})}}
	set := src.open(t, t.TempDir(), 1<<30)
	set.FetchAhead(failing, 0, 3)
	if err := set.Read(&openOnWait{t.Context(), failing.gate}, src, make([]byte, BlockBytes), 0); err != nil {
		t.Error(err)
	}
	if n := set.cache.unreadAhead.Load(); n != 0 {
		t.Errorf("%d chunks that never came count as unread", n)
	}
}
