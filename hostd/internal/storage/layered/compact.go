package layered

import (
	"cmp"
	"context"
	"log/slog"
	"runtime"
	"slices"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
)

// When layers are merged. Depth costs a read nothing, so the aims are to free data that higher layers cover, and to bound
// what must be fetched to open a chain.
const (
	// A layer is mostly covered once copying its visible part costs at most 1/coveredRatio of keeping it. So merging such
	// layers adds at most 1/(coveredRatio-1) to the bytes that a lineage stores. The visible part is assumed not to
	// compress, however well the rest did.
	coveredRatio = 8
	// layerCostBlocks is what keeping a layer is taken to cost beyond its data.
	layerCostBlocks = 32
	// Mostly covered layers are merged once there are minMostlyCovered, or they keep minCoveredBlocks of covered data.
	minMostlyCovered = 4
	minCoveredBlocks = 4096
	// Past maxDepth unshared layers, the smallest deepMerge are merged, however little of them is covered.
	maxDepth  = 256
	deepMerge = 64

	copyBlocks = 64
)

var parallelMerges = max(2, runtime.GOMAXPROCS(0)/8)

// Pool makes stacks and files, and owns their background compaction.
type Pool struct {
	lib     *layer.Library
	log     *slog.Logger
	ctx     context.Context
	cancel  context.CancelFunc
	merges  sync.WaitGroup
	merging chan struct{}
	running atomic.Int64
	applied atomic.Int64
	// mergeBytes is the most that one merge may write.
	mergeBytes atomic.Int64
}

// NewPool returns a pool over the library's layers.
func NewPool(lib *layer.Library, log *slog.Logger) *Pool {
	ctx, cancel := context.WithCancel(context.Background())
	p := &Pool{lib: lib, log: log, ctx: ctx, cancel: cancel, merging: make(chan struct{}, parallelMerges)}
	p.mergeBytes.Store(MaxBytes)
	return p
}

// Close abandons the merges and waits for them.
func (p *Pool) Close() {
	p.cancel()
	p.merges.Wait()
}

// Merges counts the merges in progress, and those that chains have taken.
func (p *Pool) Merges() (running, applied int64) { return p.running.Load(), p.applied.Load() }

// merge copies what one stack shows of some layers, the victims, into a new local layer. The stack
// and its descendants each have a reference, and the first to grow after it is done takes it.
//
// Only one may: once a capture has used the layer, a collection can delete it with that capture.
type merge struct {
	pool    *Pool
	victims map[layer.ID]bool
	cancel  context.CancelFunc

	mu     sync.Mutex
	refs   int
	done   bool
	result *layer.Layer
}

// chooseVictims returns the layers that are worth merging now.
func (s *Stack) chooseVictims() []*layer.Layer {
	cost := func(l *layer.Layer) int { return s.visible[l].data + len(l.Extents())/256 }
	var mostlyCovered, others []*layer.Layer
	covered := 0
	for _, l := range s.layers[s.shared:] {
		if cost(l)*coveredRatio <= l.KeptBlocks()+layerCostBlocks {
			mostlyCovered = append(mostlyCovered, l)
			covered += int(l.DataBlocks()) - s.visible[l].data
		} else {
			others = append(others, l)
		}
	}
	switch {
	case len(others) > maxDepth:
		slices.SortStableFunc(others, func(a, b *layer.Layer) int { return cmp.Compare(cost(a), cost(b)) })
		return append(mostlyCovered, others[:len(others)-maxDepth+deepMerge-1]...)
	case len(mostlyCovered) >= minMostlyCovered || covered >= minCoveredBlocks:
		return mostlyCovered
	}
	return nil
}

// startMerge returns a reference to a new merge, or nil if none is due or the disk has no room for it.
func (p *Pool) startMerge(s *Stack) *merge {
	victims := s.chooseVictims()
	var bytes int64
	for _, l := range victims {
		bytes += int64(s.visible[l].data) * layer.BlockBytes
	}
	if len(victims) == 0 || bytes > p.mergeBytes.Load() {
		return nil
	}
	ctx, cancel := context.WithCancel(p.ctx)
	m := &merge{pool: p, victims: map[layer.ID]bool{}, cancel: cancel, refs: 1}
	for _, l := range victims {
		m.victims[l.ID()] = true
	}
	p.lib.Retain(victims...)
	p.running.Add(1)
	p.merges.Go(func() {
		defer p.running.Add(-1)
		defer p.lib.Release(victims...)
		defer cancel()
		result, err := m.run(ctx, s.regions, bytes)
		if err != nil && ctx.Err() == nil {
			p.log.Warn("Compaction failed, and the next capture will try again", "error", err)
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		m.done, m.result = true, result
		m.dropIfUnused()
	})
	return m
}

// run copies the victims' visible blocks to a new layer. It returns no layer if the disk no longer has room for it.
func (m *merge) run(ctx context.Context, regions [][]segment, bytes int64) (*layer.Layer, error) {
	select {
	case m.pool.merging <- struct{}{}:
		defer func() { <-m.pool.merging }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if bytes > m.pool.mergeBytes.Load() {
		return nil, nil
	}
	head := m.pool.lib.NewHead(uint32(len(regions)) * regionBlocks)
	buf := make([]byte, copyBlocks*layer.BlockBytes)
	for _, region := range regions {
		for _, seg := range region {
			if !m.victims[seg.layer.ID()] {
				continue
			}
			if err := m.copySegment(ctx, head, seg, buf); err != nil {
				head.Discard()
				return nil, err
			}
		}
	}
	return head.Seal(), nil
}

func (m *merge) copySegment(ctx context.Context, head *layer.Head, seg segment, buf []byte) error {
	if seg.Pos == layer.Zeros {
		head.Zero(seg.Block, seg.Count)
		return nil
	}
	for block := seg.Block; block < seg.End(); block += copyBlocks {
		e := seg.Clip(block, block+copyBlocks)
		p := buf[:e.Count*layer.BlockBytes]
		if err := m.pool.lib.Pacer().Yield(ctx); err != nil {
			return err
		}
		if err := seg.layer.Read(ctx, p, e.Block, e.Pos); err != nil {
			return err
		}
		if err := head.Write(p, e.Block); err != nil {
			return err
		}
	}
	return nil
}

// take returns a reference to the merged layer if it is ready, or to the merge if that still runs.
// It returns neither if there is no merge, or if it failed or was taken.
func (m *merge) take() (*layer.Layer, *merge) {
	if m == nil {
		return nil, nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.done {
		m.refs++
		return nil, m
	}
	result := m.result
	m.result = nil
	return result, nil
}

func (m *merge) release() {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refs--
	m.dropIfUnused()
}

func (m *merge) dropIfUnused() {
	if m.refs > 0 {
		return
	}
	m.cancel()
	if m.result != nil {
		m.pool.lib.Release(m.result)
		m.result = nil
	}
}

// substitute puts the merged layer in the victims' place, in a stack that is being built.
//
// The victims need not be neighbours. The merged layer has only blocks that were visible when the
// merge began, so no older layer above a victim defines them, and every newer layer is above all
// victims. It is therefore right at the place of the highest victim that remains.
func (s *Stack) substitute(victims map[layer.ID]bool, merged *layer.Layer) {
	gone := map[*layer.Layer]bool{}
	var kept []*layer.Layer
	place := -1
	for _, l := range s.layers {
		if victims[l.ID()] {
			gone[l], place = true, len(kept)
			delete(s.visible, l)
		} else {
			kept = append(kept, l)
		}
	}
	if place < 0 {
		return
	}
	s.layers = slices.Insert(kept, place, merged)
	s.pool.applied.Add(1)

	extents := merged.Extents()
	var total visible
	for r, region := range s.regions {
		start := uint32(r) * regionBlocks
		extents = extents[sort.Search(len(extents), func(i int) bool { return extents[i].End() > start }):]
		if len(extents) == 0 || extents[0].Block >= start+regionBlocks {
			continue
		}
		out := make([]segment, 0, len(region))
		rest := extents
		for _, seg := range region {
			if !gone[seg.layer] {
				out = append(out, seg)
				continue
			}
			for block := seg.Block; block < seg.End(); {
				for rest[0].End() <= block {
					rest = rest[1:]
				}
				part := rest[0].Clip(block, seg.End())
				total.add(part, 1)
				out, block = append(out, segment{part, merged}), part.End()
			}
		}
		s.regions[r] = out
	}
	s.visible[merged] = total
}
