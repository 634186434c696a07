package volume

import "github.com/warren-vm/warren/hostd/internal/layer"

// HoleBytes is the unit in which HasData tells holes from data.
const HoleBytes = 256 << 10

// HasData reports whether any layer has data in the unit that contains off. If not, it is all zeros.
func (s *Stack) HasData(off int64) bool {
	const blocks = HoleBytes / layer.BlockBytes // divides regionBlocks
	first := uint32(off/HoleBytes) * blocks
	if r := int(first / regionBlocks); r < len(s.regions) {
		for _, seg := range s.regions[r] {
			if seg.Pos != layer.Zeros && seg.End() > first {
				return seg.Block < first+blocks
			}
		}
	}
	return false
}
