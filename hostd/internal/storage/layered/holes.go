package layered

import "github.com/warren-vm/warren/hostd/internal/storage/layer"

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
