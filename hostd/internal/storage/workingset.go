package storage

import (
	"context"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
)

// ownBatchBlocks is how much of a sandbox's own memory is fetched before it is offered for reading ahead.
const ownBatchBlocks = 16 << 20 / layer.BlockBytes

// ownBytes bounds what is read ahead of a sandbox's own memory: a sixteenth of one core's share of the machine's.
// A burst restores one guest on each core, so it fills a sixteenth of the memory at a time.
var ownBytes = sync.OnceValue(func() int64 {
	var system unix.Sysinfo_t
	_ = unix.Sysinfo(&system) // fails only for a bad pointer
	return int64(system.Totalram) * int64(system.Unit) / int64(runtime.NumCPU()) / 16
})

// prefetch is the fetching of what a slot's restore will probably read: its template's working set, and then
// the pages that the sandbox itself has written.
type prefetch struct {
	started chan struct{} // closed once first is set, or never will be
	first   []storageapi.Range
	own     chan []storageapi.Range // closed after the last batch
}

// startPrefetch fetches until the slot closes. A failure is left for a guest's own read to find. The working
// set is nil for a sandbox that has no template's memory.
func (s *slot) startPrefetch(st *storage, w *capture.WorkingSet, c *capture.Capture) {
	most := int(min(ownBytes(), st.cache.Capacity()/4) / layer.BlockBytes)
	p := &prefetch{started: make(chan struct{}), own: make(chan []storageapi.Range, most/ownBatchBlocks+1)}
	s.prefetch = p
	start := sync.OnceFunc(func() { close(p.started) })
	c.Retain().Retain()
	s.tasks.Go(func() {
		defer c.Release()
		defer start()
		if w != nil {
			_ = w.Fetch(s.ctx, c, func(spans []layer.Span) {
				p.first = rangesOf(spans)
				start()
			})
		}
	})
	s.tasks.Go(func() {
		defer c.Release()
		defer close(p.own)
		<-p.started
		for spans := c.Memory.Stack.Own(most); len(spans) > 0; {
			n := 0
			for blocks := uint32(0); n < len(spans) && blocks < ownBatchBlocks; n++ {
				blocks += spans[n].Count
			}
			var batch layer.Prefetch
			if c.Memory.Stack.Want(&batch, spans[:n]); batch.Run(s.ctx) != nil {
				return
			}
			p.own <- rangesOf(spans[:n])
			spans = spans[n:]
		}
	})
}

func rangesOf(spans []layer.Span) (ranges []storageapi.Range) {
	for _, span := range spans {
		ranges = append(ranges, storageapi.Range{int64(span.Block) * layer.BlockBytes, int64(span.Count) * layer.BlockBytes})
	}
	return ranges
}

// prefetchOf returns a slot's prefetch, or nil if it has none.
func (s *server) prefetchOf(name string) (p *prefetch, err error) {
	err = s.withSlot(name, func(slot *slot) error {
		p = slot.prefetch
		return nil
	})
	return p, err
}

func (s *server) firstPages(ctx context.Context, _ *storage, req storageapi.Slot) ([]storageapi.Range, error) {
	p, err := s.prefetchOf(req.Name)
	if p == nil {
		return nil, err
	}
	select {
	case <-p.started:
		return p.first, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *server) ownPages(ctx context.Context, _ *storage, req storageapi.Slot) ([]storageapi.Range, error) {
	p, err := s.prefetchOf(req.Name)
	if p == nil {
		return nil, err
	}
	select {
	case batch := <-p.own:
		return batch, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
