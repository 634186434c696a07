package capture

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// touchedBlocks bounds what is recorded of a memory, and of a drive.
	touchedBlocks = 48 << 20 / layer.BlockBytes
	// A record is stored saveDelay after it has grown by a quarter.
	saveDelay   = 2 * time.Second
	saveTimeout = 2 * time.Second
)

// WorkingSet is what the restores of one template read first. All that descends from the template
// shares it, since a guest's kernel and programs stay where they are.
type WorkingSet struct {
	manager *Manager
	id      layer.ID
	loaded  chan struct{}
	grown   chan struct{}
	used    time.Time // guarded by manager.mu

	mu           sync.Mutex
	memory, disk record
	saved        int // blocks; -1 until the store has said what it has
}

// record is a set of blocks in the order of their first reads.
type record struct {
	spans []layer.Span
	has   map[uint32]uint64 // a bit for each block
	count int
}

func (r *record) add(s layer.Span) {
	if r.has == nil {
		r.has = map[uint32]uint64{}
	}
	for block := s.Block; block < s.Block+s.Count && r.count < touchedBlocks; block++ {
		bit := uint64(1) << (block % 64)
		if r.has[block/64]&bit != 0 {
			continue
		}
		r.has[block/64] |= bit
		r.count++
		if last := len(r.spans) - 1; last >= 0 && r.spans[last].Block+r.spans[last].Count == block {
			r.spans[last].Count++
		} else {
			r.spans = append(r.spans, layer.Span{Block: block, Count: 1})
		}
	}
}

// prepend puts spans before those that r has.
func (r *record) prepend(spans []layer.Span) {
	own := r.spans
	*r = record{}
	for _, s := range slices.Concat(spans, own) {
		r.add(s)
	}
}

// WorkingSet returns that of a capture's template, or nil if it has none.
func (mgr *Manager) WorkingSet(c *Capture) *WorkingSet {
	if c.Memory.Stack == nil || c.Memory.Stack.Shared() == 0 {
		return nil
	}
	id := c.Memory.Stack.Layers()[c.Memory.Stack.Shared()-1].ID()
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	if mgr.ctx.Err() != nil {
		return nil
	}
	w := mgr.workingSets[id]
	if w == nil {
		w = &WorkingSet{manager: mgr, id: id, loaded: make(chan struct{}), grown: make(chan struct{}, 1), saved: -1}
		if len(mgr.workingSets) < maxLoaded {
			mgr.workingSets[id] = w
		}
		mgr.work.Go(w.load)
	}
	w.used = time.Now()
	return w
}

func (w *WorkingSet) load() {
	defer close(w.loaded)
	t, err := w.manager.lib.ReadTouched(w.manager.ctx, w.id)
	// A missing or damaged record is made anew. One that could not be read, or has a later format, is not overwritten.
	if err != nil && (!errors.Is(err, rpc.Damaged) || errors.Is(err, layer.ErrVersion)) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.memory.prepend(t.Memory)
	w.disk.prepend(t.Disk)
	w.saved = 0
	for _, s := range slices.Concat(t.Memory, t.Disk) {
		w.saved += int(s.Count)
	}
	w.noteGrowth()
}

// noteGrowth is called with mu held.
func (w *WorkingSet) noteGrowth() {
	if w.worthSaving() {
		await.Nudge(w.grown)
	}
}

func (w *WorkingSet) worthSaving() bool {
	return w.saved >= 0 && w.memory.count+w.disk.count > w.saved+w.saved/4
}

// Keep stores the record as it grows, and once more when ctx ends. The caller must pin the template
// meanwhile, so that no record outlives its layer.
func (w *WorkingSet) Keep(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-w.grown:
			await.Sleep(ctx, saveDelay)
		case <-ctx.Done():
		}
		w.save()
	}
}

func (w *WorkingSet) save() {
	w.mu.Lock()
	if !w.worthSaving() {
		w.mu.Unlock()
		return
	}
	t := w.touched()
	w.saved = w.memory.count + w.disk.count
	w.mu.Unlock()
	mgr := w.manager
	ctx, cancel := context.WithTimeout(mgr.ctx, saveTimeout)
	defer cancel()
	if err := mgr.lib.WriteTouched(ctx, w.id, t); err != nil {
		mgr.cfg.Logger.Debug("Cannot store a working set", "layer", w.id, "error", err)
	}
}

func (w *WorkingSet) touched() layer.Touched {
	return layer.Touched{Memory: slices.Clone(w.memory.spans), Disk: slices.Clone(w.disk.spans)}
}

// Recorders returns a function to call with each read of the memory, and one for the root drive. Each records only its
// first reads, and after those costs one atomic load.
func (w *WorkingSet) Recorders() (memory, disk func(off int64, bytes int)) {
	return w.recorder(&w.memory), w.recorder(&w.disk)
}

func (w *WorkingSet) recorder(r *record) func(off int64, bytes int) {
	var seen atomic.Int64
	return func(off int64, bytes int) {
		if seen.Load() >= touchedBlocks {
			return
		}
		span := layer.Span{Block: uint32(off / layer.BlockBytes), Count: uint32((bytes + layer.BlockBytes - 1) / layer.BlockBytes)}
		seen.Add(int64(span.Count))
		// The record is only a hint, so skip this read rather than wait for other sandboxes'.
		if w.mu.TryLock() {
			defer w.mu.Unlock()
			r.add(span)
			w.noteGrowth()
		}
	}
}

// Fetch brings the working set of a capture into the cache, unless that is small. It calls started
// as soon as the memory's part is there, with that part in order.
func (w *WorkingSet) Fetch(ctx context.Context, c *Capture, started func([]layer.Span)) error {
	select {
	case <-w.loaded:
	case <-ctx.Done():
		return ctx.Err()
	}
	w.mu.Lock()
	t, blocks := w.touched(), w.memory.count+w.disk.count
	w.mu.Unlock()
	start := inOrder(t.Memory)
	if int64(blocks)*layer.BlockBytes > w.manager.cfg.Cache.Capacity()/4 {
		started(start)
		return nil
	}
	var first layer.Prefetch
	c.State.Stack.Want(&first, []layer.Span{{Count: MaxStateBytes / layer.BlockBytes}})
	c.Memory.Stack.Want(&first, start)
	if err := first.Run(ctx); err != nil {
		return err
	}
	started(start)
	var rest layer.Prefetch
	c.Drives[0].Stack.Want(&rest, t.Disk)
	return rest.Run(ctx)
}

// inOrder sorts spans, and returns them with neighbours joined.
func inOrder(spans []layer.Span) (joined []layer.Span) {
	slices.SortFunc(spans, func(a, b layer.Span) int { return cmp.Compare(a.Block, b.Block) })
	for _, s := range spans {
		if last := len(joined) - 1; last >= 0 && joined[last].Block+joined[last].Count == s.Block {
			joined[last].Count += s.Count
		} else {
			joined = append(joined, s)
		}
	}
	return joined
}
