package storage

import (
	"slices"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
)

func TestJoinedRunsCoverEveryExtent(t *testing.T) {
	extents := []layer.Extent{{Block: 900, Count: 1}, {Block: 2, Count: 8}, {Block: 3, Count: 1}, {Block: 10, Count: 1}, {Block: 13, Count: 2}}
	for most, want := range map[int][][2]uint32{3: {{2, 9}, {13, 2}, {900, 1}}, 2: {{2, 13}, {900, 1}}, 1: {{2, 899}}} {
		if got := joinExtents(extents, most); !slices.Equal(got, want) {
			t.Errorf("in at most %d runs: got %v, want %v", most, got, want)
		}
	}
}
