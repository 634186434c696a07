// Package layered makes arrays of blocks out of layers: an immutable Stack, and a File that adds a writable head. A guest's
// drives and memory are such files. The package knows nothing of how they are presented to a VMM.
//
// Reads wait for no lock, and writes only for their own file's. Neither allocates, unless it starts a fetch from the store,
// or waits for one or for room on the disk.
package layered

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MaxBytes is the size of the largest file.
const MaxBytes = layer.MaxBlocks * layer.BlockBytes

var (
	// ErrClosed is the result of using a closed file.
	ErrClosed = errors.New("the layered file is closed")
	// ErrRange is the result of a request that reaches outside the memory.
	ErrRange = errors.New("the range is outside the layered file")
)

var (
	blockBuffers = sync.Pool{New: func() any { return new([layer.BlockBytes]byte) }}
	zeros        [layer.BlockBytes]byte
)

// CheckSize returns rpc.Invalid, naming what, unless a file can have that size.
func CheckSize(what string, bytes int64) error {
	if bytes <= 0 || bytes > MaxBytes || bytes%layer.BlockBytes != 0 {
		return rpc.Errorf(rpc.Invalid, "%s is %d bytes, and must be a multiple of 4096 from 4096 to 1 TiB", what, bytes)
	}
	return nil
}

// File is a stack with a writable head. It is safe for concurrent use.
type File struct {
	// OnRead, if it is set before the first read, is told of each.
	OnRead func(off int64, bytes int)
	// Gate, if it is set before the first write, decides when each may go ahead.
	Gate Gate

	// inherited is the layers that the file started with and that were not in the store then.
	inherited []*layer.Layer

	pool  *Pool
	bytes int64
	view  atomic.Pointer[view] // nil once closed

	// writing is shared by writes of whole blocks. It is exclusive for a write of part of a block,
	// and for replacing the head.
	writing sync.RWMutex
	// changing orders the replacements of view.
	changing sync.Mutex

	mark    *mark  // nil unless a Discard is expected; guarded by writing
	marks   uint64 // counts the calls of Mark; guarded by writing
	streams streams
}

// view is what a file consists of at one time.
type view struct {
	heads []*layer.Head // the writable one, and then the sealed ones from the newest down
	stack *Stack
}

// NewFile returns a file that starts as the stack, of a size that CheckSize accepts. It takes
// its own reference.
func (p *Pool) NewFile(stack *Stack, bytes int64) *File {
	f := &File{pool: p, bytes: bytes, inherited: stack.localLayers()}
	f.view.Store(&view{heads: []*layer.Head{f.newHead()}, stack: stack.Retain()})
	return f
}

func (f *File) newHead() *layer.Head { return f.pool.lib.NewHead(uint32(f.bytes / layer.BlockBytes)) }

// Head returns the head that takes the writes until the next Seal.
func (f *File) Head() *layer.Head { return f.view.Load().heads[0] }

// Size returns the file's length in bytes.
func (f *File) Size() int64 { return f.bytes }

func (f *File) outside(off, n int64) bool { return off < 0 || n < 0 || n > f.bytes-off }

// ReadAt fills p from any offset. See cache.NoWait for a read that does not wait for the store.
// Sequential reads that follow such a read's failure are fetched ahead.
func (f *File) ReadAt(ctx context.Context, p []byte, off int64) error {
	if f.outside(off, int64(len(p))) {
		return ErrRange
	}
	if f.OnRead != nil {
		f.OnRead(off, len(p))
	}
	err := readUnaligned(ctx, f, p, off)
	f.noteRead(off, off+int64(len(p)), err != nil)
	return err
}

func (f *File) readBlocks(ctx context.Context, p []byte, block uint32) error {
	for {
		view := f.view.Load()
		if view == nil {
			return ErrClosed
		}
		// Try again if the view was replaced, since its heads and layers can close during the read.
		if err := view.read(ctx, 0, p, block); err == nil || f.view.Load() == view {
			return err
		}
	}
}

// run returns the state of a block in the highest head that has it, and how many blocks from there
// on share that, up to limit. Absent blocks are the stack's.
func (w *view) run(block, limit uint32) (state layer.State, count uint32) {
	for _, head := range w.heads {
		if state, limit = head.Run(block, limit); state != layer.Absent {
			break
		}
	}
	return state, limit
}

// read fills p from the heads from depth down, and the stack.
func (w *view) read(ctx context.Context, depth int, p []byte, block uint32) error {
	if depth == len(w.heads) {
		return w.stack.readBlocks(ctx, p, block)
	}
	var gaveUp error
	for head := w.heads[depth]; len(p) > 0; {
		state, count := head.Run(block, uint32(len(p)/layer.BlockBytes))
		part := p[:int(count)*layer.BlockBytes]
		var err error
		switch state {
		case layer.Data:
			err = head.Read(part, block)
		case layer.Zeroed:
			clear(part)
		case layer.Absent:
			err = w.read(ctx, depth+1, part, block)
		}
		if err != nil {
			if gaveUp = err; ctx.Err() == nil {
				return err
			}
		}
		p, block = p[len(part):], block+count
	}
	return gaveUp
}

// blockReader reads whole blocks. Once ctx has ended, it still starts all the fetches that p needs.
type blockReader interface {
	readBlocks(ctx context.Context, p []byte, block uint32) error
}

func readUnaligned(ctx context.Context, r blockReader, p []byte, off int64) error {
	for len(p) > 0 {
		block, within := uint32(off/layer.BlockBytes), int(off%layer.BlockBytes)
		n := len(p) - len(p)%layer.BlockBytes
		var err error
		if within == 0 && n > 0 {
			err = r.readBlocks(ctx, p[:n], block)
		} else {
			buf := blockBuffers.Get().(*[layer.BlockBytes]byte)
			err = r.readBlocks(ctx, buf[:], block)
			n = copy(p, buf[within:])
			blockBuffers.Put(buf)
		}
		if err != nil {
			return err
		}
		p, off = p[n:], off+int64(n)
	}
	return nil
}

// WriteAt writes p at any offset. ctx bounds the wait at the gate, and the read that part of a block needs.
func (f *File) WriteAt(ctx context.Context, p []byte, off int64) error {
	return f.changeWhenRoom(ctx, p, off, int64(len(p)))
}

// Zero makes n bytes at any offset read as zeros, and frees their space.
func (f *File) Zero(ctx context.Context, off, n int64) error {
	return f.changeWhenRoom(ctx, nil, off, n)
}

// change writes p, or n zeros if p is nil.
func (f *File) change(ctx context.Context, p []byte, off, n int64) error {
	if f.outside(off, n) {
		return ErrRange
	}
	for n > 0 {
		block, within := uint32(off/layer.BlockBytes), off%layer.BlockBytes
		step := n - n%layer.BlockBytes
		var err error
		if within == 0 && step > 0 {
			err = f.writeBlocks(p, block, uint32(step/layer.BlockBytes))
		} else {
			step = min(n, layer.BlockBytes-within)
			part := p
			if p == nil {
				part = zeros[:]
			}
			err = f.patch(ctx, part[:step], block, within)
		}
		if err != nil {
			return err
		}
		if off, n = off+step, n-step; p != nil {
			p = p[step:]
		}
	}
	return nil
}

func (f *File) writeBlocks(p []byte, block, count uint32) error {
	f.writing.RLock()
	defer f.writing.RUnlock()
	f.noteWrite(block, count)
	view := f.view.Load()
	switch {
	case view == nil:
		return ErrClosed
	case p == nil:
		view.heads[0].Zero(block, count)
		return nil
	}
	return view.heads[0].Write(p[:int(count)*layer.BlockBytes], block)
}

// patch changes part of a block.
func (f *File) patch(ctx context.Context, part []byte, block uint32, within int64) error {
	buf := blockBuffers.Get().(*[layer.BlockBytes]byte)
	defer blockBuffers.Put(buf)
	f.writing.Lock()
	defer f.writing.Unlock()
	if f.readBlocks(cache.NoWait, buf[:], block) != nil {
		// Wait for the store without the lock. What arrives is stale only if the block is written
		// meanwhile, and then it is either local again, or in a stack that came later.
		for stale := true; stale; {
			before := f.view.Load()
			f.writing.Unlock()
			err := f.readBlocks(ctx, buf[:], block)
			f.writing.Lock()
			if err != nil {
				return err
			}
			if stale = before == nil || f.view.Load() != before; !stale {
				state, _ := before.heads[0].Run(block, 1)
				stale = state != layer.Absent
			}
			if stale && f.readBlocks(cache.NoWait, buf[:], block) == nil {
				break
			}
		}
	}
	copy(buf[within:], part)
	f.noteWrite(block, 1)
	return f.view.Load().heads[0].Write(buf[:], block)
}

// Seal starts a new head. It does no I/O, and costs the same whatever has been written.
func (f *File) Seal() {
	f.changing.Lock()
	defer f.changing.Unlock()
	f.writing.Lock()
	defer f.writing.Unlock()
	if old := f.view.Load(); !old.heads[0].Empty() {
		f.view.Store(&view{heads: append([]*layer.Head{f.newHead()}, old.heads...), stack: old.stack})
	}
}

// Freeze turns all that has been sealed into layers, and returns a reference to the stack of the
// file as it was at the last Seal. If share is set, that stack's layers are never compacted.
func (f *File) Freeze(share bool) *Stack {
	f.changing.Lock()
	defer f.changing.Unlock()
	old := f.view.Load()
	var layers []*layer.Layer
	for _, head := range slices.Backward(old.heads[1:]) {
		layers = append(layers, head.Seal())
	}
	stack := old.stack.next(layers, share)
	f.view.Store(&view{heads: []*layer.Head{old.heads[0]}, stack: stack})
	f.pool.lib.Release(layers...)
	old.stack.Release()
	return stack.Retain()
}

// Close discards what has not been frozen. Seal and Freeze must not follow it.
func (f *File) Close() {
	f.changing.Lock()
	defer f.changing.Unlock()
	f.writing.Lock()
	defer f.writing.Unlock()
	if old := f.view.Swap(nil); old != nil {
		for _, head := range old.heads {
			head.Discard()
		}
		old.stack.Release()
	}
}
