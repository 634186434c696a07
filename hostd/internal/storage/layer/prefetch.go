package layer

import (
	"context"
	"iter"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/internal/consecutive"
)

// MaxAheadBytes is how far ahead of one reader it is worth fetching.
func (lib *Library) MaxAheadBytes() int64 { return lib.cache.MaxAheadBytes() }

// Prefetch gathers chunks to bring into the cache. The zero value is ready.
type Prefetch struct {
	order  []*Layer
	chunks map[*Layer][]int
}

// Add asks for the chunks of a data extent, unless they are on this host.
func (p *Prefetch) Add(l *Layer, e Extent) {
	if !l.Stored() && l.remote == nil {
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
	g.SetLimit(cache.ParallelFetches() / 2) // the rest is for reads that a guest waits for
	for _, l := range p.order {
		for first, n := range p.runs(l) {
			if ctx.Err() != nil {
				break
			}
			g.Go(func() error { return l.set.Fetch(ctx, l.source(), first, first+n-1) })
		}
	}
	return g.Wait()
}

// Start begins the fetches that the cache has room for now, and reports whether that was all of them.
// It does not wait. See cache.Set.FetchAhead.
func (p *Prefetch) Start() bool {
	for _, l := range p.order {
		if !l.fetchAhead(p.runs(l)) {
			return false
		}
	}
	return true
}

func (l *Layer) fetchAhead(runs iter.Seq2[int, int]) bool {
	for first, n := range runs {
		if !l.set.FetchAhead(l.source(), first, first+n-1) {
			return false
		}
	}
	return true
}

// runs yields the first chunk and the length of each fetch from a layer.
func (p *Prefetch) runs(l *Layer) iter.Seq2[int, int] {
	slices.Sort(p.chunks[l])
	p.chunks[l] = slices.Compact(p.chunks[l])
	return consecutive.RunsUpTo(p.chunks[l], cache.MaxFetchChunks)
}

func (l *Layer) source() cache.Source {
	if l.remote != nil {
		return l.remote
	}
	return l.packed.Load()
}
