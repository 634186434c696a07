package volume

import (
	"sort"

	"github.com/warren-vm/warren/hostd/internal/layer"
)

// Want adds to p what a read of the spans would need. Spans may reach past the stack's end.
func (s *Stack) Want(p *layer.Prefetch, spans []layer.Span) {
	for _, span := range spans {
		block, end := span.Block, span.Block+span.Count
		for r := int(block / regionBlocks); r < len(s.regions) && uint32(r)*regionBlocks < end; r++ {
			segments := s.regions[r]
			i := sort.Search(len(segments), func(i int) bool { return segments[i].End() > block })
			for ; i < len(segments) && segments[i].Block < end; i++ {
				if segments[i].Pos != layer.Zeros {
					p.Add(segments[i].layer, segments[i].Clip(block, end))
				}
			}
		}
	}
}
