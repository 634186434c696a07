package layer

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/cache"
	"github.com/warren-vm/warren/internal/consecutive"
)

// parallelPrefetches leaves half of the cache's fetches to reads that a guest waits for.
const parallelPrefetches = 32

// Prefetch gathers chunks to bring into the cache. The zero value is ready.
type Prefetch struct {
	order  []*Layer
	chunks map[*Layer][]int
}

// Add asks for the chunks of a data extent, unless they are on this host.
func (p *Prefetch) Add(l *Layer, e Extent) {
	if !l.Stored() {
		return
	}
	for chunk := int(e.Pos) / cache.ChunkBlocks; chunk < chunkCount(e.Pos+e.Count); chunk++ {
		if l.set.Has(chunk) {
			continue
		}
		if p.chunks == nil {
			p.chunks = map[*Layer][]int{}
		}
		if p.chunks[l] == nil {
			p.order = append(p.order, l)
		}
		p.chunks[l] = append(p.chunks[l], chunk)
	}
}

// Run makes one attempt to fetch the chunks, neighbours together, and gives up at the first failure.
func (p *Prefetch) Run(ctx context.Context) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelPrefetches)
	for _, l := range p.order {
		var source cache.Source = l.packed.Load()
		if l.remote != nil {
			source = l.remote
		}
		slices.Sort(p.chunks[l])
		for first, n := range consecutive.RunsUpTo(slices.Compact(p.chunks[l]), cache.MaxFetchChunks) {
			if ctx.Err() != nil {
				break
			}
			g.Go(func() error { return l.set.Fetch(ctx, source, first, first+n-1) })
		}
	}
	return g.Wait()
}
