package layered

import (
	"cmp"
	"slices"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
)

// HoleBytes is the unit in which HasData tells holes from data.
const HoleBytes = 256 << 10

// HasData reports whether any layer has data in the unit that contains off. If not, it is all zeros.
func (s *Stack) HasData(off int64) bool {
	const blocks = HoleBytes / layer.BlockBytes
	first := uint32(off/HoleBytes) * blocks
	for range s.data(first, first+blocks) {
		return true
	}
	return false
}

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

// Want adds to p what a read of the spans would need. Spans may reach past the stack's end.
func (s *Stack) Want(p *layer.Prefetch, spans []layer.Span) {
	for _, span := range spans {
		for seg := range s.data(span.Block, span.Block+span.Count) {
			p.Add(seg.layer, seg.Extent)
		}
	}
}
