package layered

import (
	"context"
	"iter"
	"maps"
	"slices"
	"sort"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
)

// regionBlocks is the span of one part of the merged index. A new stack copies only the regions
// that its new layers touch, and shares the others with its parent.
const regionBlocks = 2048

// segment is the part of an extent that no higher layer covers.
type segment struct {
	layer.Extent
	layer *layer.Layer
}

// visible counts a layer's blocks that no higher layer covers.
type visible struct{ data, zeros int }

// Stack is an immutable chain of layers with one merged index, so that a read costs the same at
// any depth. Blocks that no layer defines are zeros. Each holder has a reference.
type Stack struct {
	pool    *Pool
	layers  []*layer.Layer // lowest first
	shared  int            // how many of the lowest are never compacted
	regions [][]segment
	visible map[*layer.Layer]visible
	merge   *merge // nil, or a compaction that a descendant may take
	refs    atomic.Int32
}

// NewStack returns the stack of the layers, lowest first, of which the first shared are never
// compacted. It takes its own references.
func (p *Pool) NewStack(layers []*layer.Layer, shared int) *Stack {
	s := &Stack{pool: p, shared: shared, visible: map[*layer.Layer]visible{}}
	for _, l := range layers {
		s.push(l)
	}
	// Start a merge here too, or a sandbox that moves to another host after each capture would never be compacted.
	if len(layers)-shared > maxDepth {
		s.merge = p.startMerge(s)
	}
	return s.finish()
}

// next returns the stack with more layers on top, and with whatever compaction is ready. If share
// is set, the result's layers are never compacted again.
func (s *Stack) next(layers []*layer.Layer, share bool) *Stack {
	if len(layers) == 0 && s.merge == nil && (!share || s.shared == len(s.layers)) {
		return s.Retain()
	}
	n := &Stack{
		pool: s.pool, shared: s.shared,
		layers: slices.Clone(s.layers), regions: slices.Clone(s.regions), visible: maps.Clone(s.visible),
	}
	for _, l := range layers {
		n.push(l)
	}
	var merged *layer.Layer
	if !share {
		merged, n.merge = s.merge.take()
	}
	if merged != nil {
		defer s.pool.lib.Release(merged)
		n.substitute(s.merge.victims, merged)
	}
	n.dropHidden()
	if share {
		n.shared = len(n.layers)
	} else if n.merge == nil {
		n.merge = s.pool.startMerge(n)
	}
	return n.finish()
}

func (s *Stack) finish() *Stack {
	s.pool.lib.Retain(s.layers...)
	return s.Retain()
}

// Retain adds a reference, and returns s.
func (s *Stack) Retain() *Stack {
	s.refs.Add(1)
	return s
}

// Release gives up a reference.
func (s *Stack) Release() {
	if s.refs.Add(-1) == 0 {
		s.merge.release()
		s.pool.lib.Release(s.layers...)
	}
}

// Layers returns the layers, lowest first. The caller must not change it.
func (s *Stack) Layers() []*layer.Layer { return s.layers }

// Shared says how many of the lowest layers are never compacted.
func (s *Stack) Shared() int { return s.shared }

// push lays l over a stack that is being built.
func (s *Stack) push(l *layer.Layer) {
	s.layers = append(s.layers, l)
	var batch []segment // the layer's part of one region
	var total visible
	for _, e := range l.Extents() {
		total.add(e, 1)
		for block := e.Block; block < e.End(); {
			if len(batch) > 0 && batch[0].Block/regionBlocks != block/regionBlocks {
				s.overlay(batch)
				batch = batch[:0]
			}
			part := e.Clip(block, (block/regionBlocks+1)*regionBlocks)
			batch, block = append(batch, segment{part, l}), part.End()
		}
	}
	if len(batch) > 0 {
		s.overlay(batch)
	}
	s.visible[l] = total
}

func (v *visible) add(e layer.Extent, sign int) {
	if e.Pos == layer.Zeros {
		v.zeros += sign * int(e.Count)
	} else {
		v.data += sign * int(e.Count)
	}
}

// overlay replaces one region with a copy in which top covers what was there.
func (s *Stack) overlay(top []segment) {
	r := int(top[0].Block / regionBlocks)
	if r >= len(s.regions) {
		s.regions = append(s.regions, make([][]segment, r+1-len(s.regions))...)
	}
	old := s.regions[r]
	out := make([]segment, 0, len(old)+len(top)+1)
	var done uint32 // all below this block is in out
	for _, t := range top {
		for len(old) > 0 && old[0].Block < t.End() {
			o := old[0]
			if max(o.Block, done) < t.Block {
				out = append(out, segment{o.Clip(done, t.Block), o.layer})
			}
			if o.End() > t.Block {
				v := s.visible[o.layer]
				v.add(o.Clip(t.Block, t.End()), -1)
				s.visible[o.layer] = v
			}
			if o.End() > t.End() {
				break
			}
			old = old[1:]
		}
		out, done = append(out, t), t.End()
	}
	if len(old) > 0 {
		out = append(append(out, segment{old[0].Clip(done, old[0].End()), old[0].layer}), old[1:]...)
	}
	s.regions[r] = out
}

// dropHidden removes the layers that higher ones cover entirely.
func (s *Stack) dropHidden() {
	kept := s.layers[:s.shared]
	for _, l := range s.layers[s.shared:] {
		if s.visible[l] == (visible{}) {
			delete(s.visible, l)
		} else {
			kept = append(kept, l)
		}
	}
	clear(s.layers[len(kept):])
	s.layers = kept
}

// ReadAt fills p from any offset. See cache.NoWait for a read that does not wait for the store.
func (s *Stack) ReadAt(ctx context.Context, p []byte, off int64) error {
	return readUnaligned(ctx, s, p, off)
}

func (s *Stack) readBlocks(ctx context.Context, p []byte, block uint32) error {
	var gaveUp error
	first, end := block, block+uint32(len(p)/layer.BlockBytes)
	span := func(from, to uint32) []byte {
		return p[int(from-first)*layer.BlockBytes : int(to-first)*layer.BlockBytes]
	}
	for seg := range s.data(first, end) {
		clear(span(block, seg.Block))
		if err := seg.layer.Read(ctx, span(seg.Block, seg.End()), seg.Block, seg.Pos); err != nil {
			if gaveUp = err; ctx.Err() == nil {
				return err
			}
		}
		block = seg.End()
	}
	clear(span(block, end))
	return gaveUp
}

// data yields, in order, what layers have of the blocks from first up to end, other than zeros.
func (s *Stack) data(first, end uint32) iter.Seq[segment] {
	return func(yield func(segment) bool) {
		for r := int(first / regionBlocks); r < len(s.regions) && uint32(r)*regionBlocks < end; r++ {
			segments := s.regions[r]
			i := sort.Search(len(segments), func(i int) bool { return segments[i].End() > first })
			for ; i < len(segments) && segments[i].Block < end; i++ {
				if seg := segments[i]; seg.Pos != layer.Zeros && !yield(segment{seg.Clip(first, end), seg.layer}) {
					return
				}
			}
		}
	}
}

// With returns a reference to the stack with one more layer on top. If share is set, that stack's layers
// are never compacted.
func (s *Stack) With(top *layer.Layer, share bool) *Stack { return s.next([]*layer.Layer{top}, share) }
