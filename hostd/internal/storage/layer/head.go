package layer

import (
	"bytes"
	"math/bits"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// State is what a head knows of a block.
type State uint64

// The states.
const (
	Absent State = iota // never written here
	Data                // in the head's file
	Zeroed              // written, and all zeros
)

const (
	wordBlocks = 32 // two bits each
	pageWords  = 512
	pageBlocks = pageWords * wordBlocks
	everyBlock = 0x5555_5555_5555_5555 // times a state, a word full of that state
)

// allocateBytes is the smallest write for which allocating ahead pays.
const allocateBytes = 256 << 10

var zeroBlock [BlockBytes]byte

// Head is a layer that is still being written. Each block lies at its own offset in a sparse file,
// which is made at the first write. Write, Zero, Run and Read may be called at once.
type Head struct {
	lib        *Library
	id         ID
	blocks     uint32
	pages      []atomic.Pointer[[pageWords]atomic.Uint64]
	dirty      atomic.Bool
	dataBlocks atomic.Int64 // whose state is Data

	creating sync.Mutex
	file     atomic.Pointer[os.File]
}

// NewHead returns an empty head for a layered file of that many blocks.
func (lib *Library) NewHead(blocks uint32) *Head {
	pages := make([]atomic.Pointer[[pageWords]atomic.Uint64], (blocks+pageBlocks-1)/pageBlocks)
	return &Head{lib: lib, id: newID(), blocks: blocks, pages: pages}
}

// Empty reports whether nothing has been written.
func (h *Head) Empty() bool { return !h.dirty.Load() }

// DataBytes is the room that the head takes on the disk.
func (h *Head) DataBytes() int64 { return h.dataBlocks.Load() * BlockBytes }

// Write stores whole blocks. Blocks of zeros take no space.
func (h *Head) Write(p []byte, block uint32) error {
	isZero := func(at int) bool { return bytes.Equal(p[at:at+BlockBytes], zeroBlock[:]) }
	for len(p) > 0 {
		zero, n := isZero(0), BlockBytes
		for n < len(p) && isZero(n) == zero {
			n += BlockBytes
		}
		count := uint32(n / BlockBytes)
		if zero {
			h.Zero(block, count)
		} else {
			f, err := h.open()
			if err != nil {
				return err
			}
			if n >= allocateBytes {
				if state, _ := h.Run(block, 1); state != Data {
					allocate(f, unix.FALLOC_FL_KEEP_SIZE, int64(block), int64(count))
				}
			}
			if _, err := f.WriteAt(p[:n], int64(block)*BlockBytes); err != nil {
				return err
			}
			h.mark(block, count, Data)
		}
		p, block = p[n:], block+count
	}
	return nil
}

// Zero makes blocks read as zeros. It must not overlap Seal or Discard.
func (h *Head) Zero(block, count uint32) {
	if hadData := h.mark(block, count, Zeroed); hadData {
		// This only frees space, so a file system without holes is no fault.
		_ = unix.Fallocate(int(h.file.Load().Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(block)*BlockBytes, int64(count)*BlockBytes)
	}
}

// Read fills p from blocks whose state is Data.
func (h *Head) Read(p []byte, block uint32) error {
	_, err := h.file.Load().ReadAt(p, int64(block)*BlockBytes)
	return err
}

func (h *Head) open() (*os.File, error) {
	if f := h.file.Load(); f != nil {
		return f, nil
	}
	h.creating.Lock()
	defer h.creating.Unlock()
	if h.file.Load() == nil {
		f, err := os.OpenFile(h.lib.path(h.id, dataSuffix), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return nil, err
		}
		h.file.Store(f)
	}
	return h.file.Load(), nil
}

func (h *Head) mark(block, count uint32, state State) (hadData bool) {
	gained := 0
	for count > 0 {
		slot := &h.pages[block/pageBlocks]
		if slot.Load() == nil {
			slot.CompareAndSwap(nil, new([pageWords]atomic.Uint64))
			h.dirty.Store(true)
		}
		word := &slot.Load()[block%pageBlocks/wordBlocks]
		n := min(count, wordBlocks-block%wordBlocks)
		mask := ^uint64(0) >> (64 - 2*n) << (2 * (block % wordBlocks))
		old := word.Load()
		if word.CompareAndSwap(old, old&^mask|uint64(state)*everyBlock&mask) {
			had := bits.OnesCount64(old & mask & (uint64(Data) * everyBlock))
			if hadData, gained = hadData || had > 0, gained-had; state == Data {
				gained += int(n)
			}
			block, count = block+n, count-n
		}
	}
	if gained != 0 {
		h.dataBlocks.Add(int64(gained))
	}
	return hadData
}

// Run returns the state of a block, and how many blocks from there on share it, up to limit.
func (h *Head) Run(block, limit uint32) (state State, count uint32) {
	for count < limit {
		at := block + count
		page := h.pages[at/pageBlocks].Load()
		if page == nil {
			if state != Absent {
				break
			}
			count += pageBlocks - at%pageBlocks
			continue
		}
		word := page[at%pageBlocks/wordBlocks].Load() >> (2 * (at % wordBlocks))
		if count == 0 {
			state = State(word & 3)
		}
		left := wordBlocks - at%wordBlocks
		same := min(left, uint32(bits.TrailingZeros64(word^uint64(state)*everyBlock))/2)
		if count += same; same < left {
			break
		}
	}
	return state, min(count, limit)
}

// Seal turns a head that is no longer written into a layer, which takes over its file. The caller
// must release the layer.
func (h *Head) Seal() *Layer {
	extents, dataBlocks := h.extents()
	l := h.lib.newLayer(h.id, extents, dataBlocks)
	if f := h.file.Load(); f != nil {
		l.data = []*os.File{f}
	}
	return h.lib.register(l)
}

func (h *Head) extents() (extents []Extent, dataBlocks uint32) {
	for block := uint32(0); block < h.blocks; {
		state, count := h.Run(block, h.blocks-block)
		switch state {
		case Data:
			extents = append(extents, Extent{Block: block, Count: count, Pos: dataBlocks})
			dataBlocks += count
		case Zeroed:
			extents = append(extents, Extent{Block: block, Count: count, Pos: Zeros})
		case Absent:
		}
		block += count
	}
	return extents, dataBlocks
}

// Discard frees a head that will not be sealed.
func (h *Head) Discard() {
	if f := h.file.Load(); f != nil {
		h.lib.removeFiles(h.id, []*os.File{f})
	}
}
