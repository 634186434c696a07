package layer

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Incoming is a new layer whose files another process writes, with a Writer.
//
// Its blocks are packed in the order of their arrival, which makes one large write of many scattered pages. Each concurrent
// write has a file of its own, since a file takes one write at a time.
type Incoming struct {
	lib    *Library
	id     ID
	blocks uint32
}

// NewIncoming names a new layer of a layered file of that many blocks. It touches no file.
func (lib *Library) NewIncoming(blocks uint32) *Incoming {
	return &Incoming{lib: lib, id: newID(), blocks: blocks}
}

// Path is the argument of OpenWriter.
func (in *Incoming) Path() string { return in.lib.path(in.id, "") }

// Take returns a reference to the layer, given the block map from Writer.Finish. If it succeeds, the layer owns the files.
func (in *Incoming) Take(blockMap []byte) (*Layer, error) {
	m, err := decodeMap(in.id, blockMap)
	if err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "the block map is not that of layer %s: %v", in.id, err)
	}
	if n := len(m.extents); n > 0 && m.extents[n-1].End() > in.blocks {
		return nil, rpc.Errorf(rpc.Invalid, "the block map for layer %s reaches outside the memory", in.id)
	}
	taken, err := in.lib.openLocal(in.id, m)
	if err != nil {
		return nil, err
	}
	return in.lib.register(taken), nil
}

// Discard removes what was written of a layer that has not been taken.
func (in *Incoming) Discard() { in.lib.removeFiles(in.id, make([]*os.File, maxDataFiles)) }

const (
	// tableBlocks is the span of one part of a Writer's table.
	tableBlocks = 1024
	// A Writer's file is allocated ahead by its own size, and by at most maxGrowthBlocks.
	maxGrowthBlocks = 4096
)

// Writer writes an Incoming layer. Write and Zero may be called concurrently.
type Writer struct {
	id     ID
	prefix string
	blocks int
	idle   chan *dataFile // that no Write is using

	mu       sync.Mutex
	files    []*dataFile
	table    map[int]*[tableBlocks]blockEntry
	finished bool
}

type dataFile struct {
	*os.File
	number          uint8
	used, allocated int64 // blocks
}

// blockEntry says what was written last to a block.
type blockEntry struct {
	block uint32 // in the file
	file  uint8
	state uint8 // a State
}

// OpenWriter opens the Path of an Incoming layer, of a layered file of that many bytes.
func OpenWriter(path string, bytes int64) (*Writer, error) {
	w := &Writer{prefix: path, blocks: int(bytes / BlockBytes), idle: make(chan *dataFile, maxDataFiles), table: map[int]*[tableBlocks]blockEntry{}}
	if err := w.id.UnmarshalText([]byte(filepath.Base(path))); err != nil {
		return nil, fmt.Errorf("%s is not a layer's path: %w", path, err)
	}
	return w, nil
}

// Write stores the content of runs of blocks, which data has one after the other.
func (w *Writer) Write(runs []consecutive.Run, data []byte) error {
	blocks := consecutive.Total(runs)
	if len(data) != blocks*BlockBytes {
		return fmt.Errorf("%d bytes are not %d blocks", len(data), blocks)
	}
	if err := w.check(runs); err != nil || blocks == 0 {
		return err
	}
	f, err := w.takeFile()
	if err != nil {
		return err
	}
	defer func() { w.idle <- f }()
	if end := f.used + int64(blocks); end > f.allocated {
		end += min(f.used, maxGrowthBlocks)
		allocate(f.File, 0, f.allocated, end-f.allocated)
		f.allocated = end
	}
	if _, err := f.WriteAt(data, f.used*BlockBytes); err != nil {
		return err
	}
	w.record(runs, blockEntry{block: uint32(f.used), file: f.number, state: uint8(Data)})
	f.used += int64(blocks)
	return nil
}

// Zero makes runs of blocks read as zeros.
func (w *Writer) Zero(runs []consecutive.Run) error {
	err := w.check(runs)
	if err == nil {
		w.record(runs, blockEntry{state: uint8(Zeroed)})
	}
	return err
}

func (w *Writer) check(runs []consecutive.Run) error {
	for _, r := range runs {
		if r.First < 0 || r.Count <= 0 || r.End() > w.blocks {
			return fmt.Errorf("%d blocks at %d are not within the memory", r.Count, r.First)
		}
	}
	return nil
}

// takeFile returns a file that no other Write is using.
func (w *Writer) takeFile() (*dataFile, error) {
	w.mu.Lock()
	if len(w.idle) > 0 || len(w.files) == maxDataFiles {
		w.mu.Unlock()
		return <-w.idle, nil
	}
	defer w.mu.Unlock()
	f, err := os.OpenFile(w.prefix+dataFileSuffix(len(w.files)), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	w.files = append(w.files, &dataFile{File: f, number: uint8(len(w.files))})
	return w.files[len(w.files)-1], nil
}

// record enters the runs' blocks, which lie side by side from the first entry on.
func (w *Writer) record(runs []consecutive.Run, entry blockEntry) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, r := range runs {
		for block := r.First; block < r.End(); {
			part := w.table[block/tableBlocks]
			if part == nil {
				part = new([tableBlocks]blockEntry)
				w.table[block/tableBlocks] = part
			}
			for end := min(r.End(), block-block%tableBlocks+tableBlocks); block < end; block++ {
				part[block%tableBlocks] = entry
				entry.block++
			}
		}
	}
}

// Finish ends the writing, and returns the map of where each block is. From then on the files belong to the Incoming layer.
func (w *Writer) Finish() []byte {
	w.finished = true
	m := localMap{files: len(w.files), places: []place{}}
	for _, number := range slices.Sorted(maps.Keys(w.table)) {
		for i, entry := range w.table[number] {
			if State(entry.state) != Absent {
				m.add(uint32(number*tableBlocks+i), State(entry.state), place{file: uint32(entry.file), block: entry.block})
			}
		}
	}
	for _, f := range w.files {
		_ = f.Truncate(f.used * BlockBytes) // which only frees room
	}
	return m.encode(w.id)
}

// Close closes the files. If Finish was not called, it removes them.
func (w *Writer) Close() (err error) {
	for _, f := range w.files {
		if err = errors.Join(err, f.Close()); !w.finished {
			_ = os.Remove(f.Name()) // the lender does so too
		}
	}
	return err
}
