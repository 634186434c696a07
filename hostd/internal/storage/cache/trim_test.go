package cache

import (
	"slices"
	"testing"
)

func TestOnlyUnreadChunksGoColdAndTheyStayCached(t *testing.T) {
	src := newSource(3)
	set := src.open(t, t.TempDir(), MinBytes)
	src.read(t, set, 0, len(src.data))
	unread := []int{set.entries[0].Load().cell, set.entries[2].Load().cell}
	for call, want := range [][]int{nil, unread, unread, nil} {
		src.read(t, set, ChunkBytes, BlockBytes)
		if unread, _ := set.cache.age(0, 2); !slices.Equal(unread, want) {
			t.Errorf("call %d: cells %v are cold, want %v", call+1, unread, want)
		}
	}
	src.read(t, set, 0, len(src.data))
	set.cache.Trim(1)
	if src.read(t, set, 0, len(src.data)); src.chunks.Load() != 3 {
		t.Errorf("%d chunks were fetched", src.chunks.Load())
	}
}
