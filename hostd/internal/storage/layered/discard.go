package layered

import (
	"slices"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// discardBatchBlocks is how much Discard looks at while writes and Seal wait.
const discardBatchBlocks = 1024

// ErrStaleMark is the result of a Discard whose mark has been used or replaced.
var ErrStaleMark = rpc.Errorf(rpc.Conflict, "the drive's mark has been used or replaced")

// mark records the writes since one call of Mark.
type mark struct {
	id uint64
	// written serves only as a map of blocks: those that are not Absent. It never holds data.
	written *layer.Head
}

// Mark starts to record which blocks are written, and returns the ID that Discard needs. It
// replaces any earlier mark.
//
// A guest's list of free blocks is out of date by the time it arrives. But a file system writes a
// block before it relies on its content. So a block that was free at any time after the mark, and
// has not been written since the mark, holds nothing that the guest needs.
func (f *File) Mark() uint64 {
	written := f.newHead()
	f.writing.Lock()
	defer f.writing.Unlock()
	f.marks++
	f.mark = &mark{id: f.marks, written: written}
	return f.marks
}

// noteWrite is called with v.writing held, shared or not.
func (f *File) noteWrite(block, count uint32) {
	if f.mark != nil {
		f.mark.written.Zero(block, count)
	}
}

// Discard zeroes the free blocks, which must be in order, and uses up the mark. It leaves alone the
// blocks that were written since the mark, and those whose data is in a shared layer, since zeroing
// them would save nothing. It returns how many blocks it has zeroed, also after an error.
func (f *File) Discard(markID uint64, free []layer.Span) (zeroed int64, _ error) {
	var end int64
	for _, s := range free {
		if int64(s.Block) < end {
			return 0, rpc.Errorf(rpc.Invalid, "the free blocks are out of order at block %d", s.Block)
		}
		if end = int64(s.Block) + int64(s.Count); end > f.bytes/layer.BlockBytes {
			return 0, rpc.Errorf(rpc.Invalid, "free block %d is outside the drive", end-1)
		}
	}
	for _, s := range free {
		for block, end := s.Block, s.Block+s.Count; block < end; block += discardBatchBlocks {
			err := f.withMark(markID, func(w *view) {
				zeroed += w.discard(f.mark.written, block, min(end, block+discardBatchBlocks))
			})
			if err != nil {
				return zeroed, err
			}
		}
	}
	return zeroed, f.withMark(markID, func(*view) { f.mark = nil })
}

// withMark calls f while nothing is written, if the mark is still the file's.
func (f *File) withMark(id uint64, do func(*view)) error {
	f.writing.Lock()
	defer f.writing.Unlock()
	w := f.view.Load()
	switch {
	case w == nil:
		return ErrClosed
	case f.mark == nil || f.mark.id != id:
		return ErrStaleMark
	}
	do(w)
	return nil
}

func (w *view) discard(written *layer.Head, block, end uint32) (zeroed int64) {
	zero := func(block, count uint32) {
		w.heads[0].Zero(block, count)
		zeroed += int64(count)
	}
	shared := w.stack.layers[:w.stack.shared]
	for block < end {
		state, count := written.Run(block, end-block)
		if state == layer.Absent {
			switch state, count = w.run(block, count); state {
			case layer.Data:
				zero(block, count)
			case layer.Absent:
				for seg := range w.stack.data(block, block+count) {
					if !slices.Contains(shared, seg.layer) {
						zero(seg.Block, seg.Count)
					}
				}
			case layer.Zeroed:
			}
		}
		block += count
	}
	return zeroed
}

// OwnBytes is the size of the data in the heads and the unshared layers, and so the most that
// Discard could free. A block that several heads and layers have may count more than once.
func (f *File) OwnBytes() int64 {
	w := f.view.Load()
	if w == nil {
		return 0
	}
	var blocks int64
	for _, l := range w.stack.layers[w.stack.shared:] {
		blocks += int64(w.stack.visible[l].data)
	}
	for _, head := range w.heads {
		for block, end := uint32(0), uint32(f.bytes/layer.BlockBytes); block < end; {
			state, count := head.Run(block, end-block)
			if block += count; state == layer.Data {
				blocks += int64(count)
			}
		}
	}
	return blocks * layer.BlockBytes
}
