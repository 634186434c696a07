package cache

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
)

// source is chunks in memory. It counts what is fetched, and waits for its gate if it has one.
type source struct {
	data            []byte
	gate            chan struct{}
	fetches, chunks atomic.Int64
}

func newSource(chunks int) *source {
	s := &source{data: make([]byte, chunks*ChunkBytes)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(s.data)
	return s
}

func (s *source) Fetch(_ context.Context, first, n int) ([]byte, error) {
	s.fetches.Add(1)
	if s.chunks.Add(int64(n)); s.gate != nil {
		<-s.gate
	}
	return s.data[first*ChunkBytes:][:n*ChunkBytes], nil
}

func (s *source) Matches(chunk int, data []byte) bool {
	return bytes.Equal(data, s.data[chunk*ChunkBytes:][:ChunkBytes])
}

func (s *source) open(t *testing.T, dir string, maxBytes int64) *Set {
	c, err := Open(dir, maxBytes)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c.OpenSet(Key{1}, len(s.data)/ChunkBytes)
}

func (s *source) read(t *testing.T, set *Set, off, n int) {
	p := make([]byte, n)
	if err := set.Read(t.Context(), s, p, int64(off)); err != nil || !bytes.Equal(p, s.data[off:][:n]) {
		t.Errorf("%d bytes at %d are wrong: %v", n, off, err)
	}
}

func TestReadersShareOneFetchOfNeighbouringChunks(t *testing.T) {
	src := newSource(8)
	src.gate = make(chan struct{})
	set := src.open(t, t.TempDir(), MinBytes)
	if err := set.Read(NoWait, src, make([]byte, len(src.data)), 0); !errors.Is(err, context.Canceled) {
		t.Errorf("a read that may not wait gave %v", err)
	}
	var readers sync.WaitGroup
	for i := range 32 {
		readers.Go(func() { src.read(t, set, i*3*BlockBytes, ChunkBytes) })
	}
	close(src.gate)
	readers.Wait()
	if src.fetches.Load() != 1 || src.chunks.Load() != 8 {
		t.Errorf("fetched %d chunks in %d requests", src.chunks.Load(), src.fetches.Load())
	}
}

func TestChunkInUseOutlastsAScan(t *testing.T) {
	src := newSource(100)
	set := src.open(t, t.TempDir(), MinBytes)
	for chunk := range 100 {
		src.read(t, set, chunk*ChunkBytes, BlockBytes)
		src.read(t, set, 0, BlockBytes)
	}
	if got := src.chunks.Load(); got != 100 {
		t.Errorf("fetched %d chunks", got)
	}
}

func TestReadsRaceEvictionAndDrops(t *testing.T) {
	src := newSource(64)
	set := src.open(t, t.TempDir(), MinBytes)
	var readers sync.WaitGroup
	for seed := range uint64(8) {
		readers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for i := range 300 {
				src.read(t, set, random.IntN(60*ChunkBlocks)*BlockBytes, (1+random.IntN(40))*BlockBytes)
				if got := set.cache.Bytes(); got > MinBytes {
					t.Errorf("the cache holds %d bytes", got)
				}
				if i%50 == 0 {
					set.cache.Drop(set.key)
				}
			}
		})
	}
	readers.Wait()
}

func TestChunksOutliveARestartWithASmallerBound(t *testing.T) {
	src, dir := newSource(30), t.TempDir()
	first := src.open(t, dir, 4*MinBytes)
	src.read(t, first, 0, len(src.data))
	if err := first.cache.Close(); err != nil {
		t.Fatal(err)
	}
	set := src.open(t, dir, MinBytes)
	kept := int(set.cache.Bytes())
	if src.read(t, set, 0, kept); kept > MinBytes || kept < MinBytes/2 || src.chunks.Load() != 30 {
		t.Errorf("kept %d bytes, and fetched %d chunks in all", kept, src.chunks.Load())
	}
}
