package volumed

import (
	"context"
	"sync"

	"github.com/warren-vm/warren/hostd/internal/capture"
	"github.com/warren-vm/warren/hostd/internal/layer"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
)

// prefetch is the fetching of a slot's working set.
type prefetch struct {
	started chan struct{} // closed once ranges is set, or never will be
	ranges  []volumeapi.Range
}

// startPrefetch fetches until the slot closes. A failure is left for a guest's own read to find.
func (s *slot) startPrefetch(w *capture.WorkingSet, c *capture.Capture) {
	p := &prefetch{started: make(chan struct{})}
	s.prefetch = p
	c.Retain()
	s.chores.Go(func() {
		defer c.Release()
		start := sync.OnceFunc(func() { close(p.started) })
		defer start()
		_ = w.Fetch(s.ctx, c, func(spans []layer.Span) {
			for _, span := range spans {
				p.ranges = append(p.ranges, volumeapi.Range{int64(span.Block) * layer.BlockBytes, int64(span.Count) * layer.BlockBytes})
			}
			start()
		})
	})
}

func (s *server) firstPages(ctx context.Context, _ *storage, req volumeapi.Slot) ([]volumeapi.Range, error) {
	var p *prefetch
	if err := s.withSlot(req.Name, func(slot *slot) error {
		p = slot.prefetch
		return nil
	}); p == nil {
		return nil, err
	}
	select {
	case <-p.started:
		return p.ranges, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
