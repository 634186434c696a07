package layered

import (
	"cmp"
	"slices"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
)

// Own returns where the stack shows data of the layers that are not shared, up to a number of blocks. The
// newest layer's come first, and each layer's are in order.
func (s *Stack) Own(mostBlocks int) (spans []layer.Span) {
	age := map[*layer.Layer]int{}
	for i, l := range s.layers[s.shared:] {
		age[l] = len(s.layers) - i
	}
	if len(age) == 0 {
		return nil
	}
	var own []segment
	for seg := range s.data(0, layer.MaxBlocks) {
		if age[seg.layer] > 0 {
			own = append(own, seg)
		}
	}
	slices.SortStableFunc(own, func(a, b segment) int { return cmp.Compare(age[a.layer], age[b.layer]) })
	for _, seg := range own {
		if mostBlocks <= 0 {
			break
		}
		spans = append(spans, layer.Span{Block: seg.Block, Count: min(seg.Count, uint32(mostBlocks))})
		mostBlocks -= int(seg.Count)
	}
	return spans
}
