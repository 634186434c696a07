package layered

import "github.com/warren-vm/warren/hostd/internal/storage/layer"

// Want adds to p what a read of the spans would need. Spans may reach past the stack's end.
func (s *Stack) Want(p *layer.Prefetch, spans []layer.Span) {
	for _, span := range spans {
		for seg := range s.data(span.Block, span.Block+span.Count) {
			p.Add(seg.layer, seg.Extent)
		}
	}
}
