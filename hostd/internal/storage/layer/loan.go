package layer

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Lent is a new layer whose files another process writes, through OpenLoan.
//
// Its blocks are packed in the order of their arrival, which makes one large write of many scattered pages.
// Each writer has a file of its own, since a file takes one write at a time.
type Lent struct {
	lib    *Library
	id     ID
	blocks uint32
}

// Lend names a new layer of a volume of that many blocks. It touches no file.
func (lib *Library) Lend(blocks uint32) *Lent { return &Lent{lib: lib, id: newID(), blocks: blocks} }

// Path is the argument of OpenLoan.
func (l *Lent) Path() string { return l.lib.path(l.id, "") }

// Take returns a reference to the layer that a Loan's receipt describes. If it succeeds, the layer owns the files.
func (l *Lent) Take(receipt []byte) (*Layer, error) {
	m, err := decodeMap(l.id, receipt)
	if err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "the receipt is not that of layer %s: %v", l.id, err)
	}
	if n := len(m.extents); n > 0 && m.extents[n-1].End() > l.blocks {
		return nil, rpc.Errorf(rpc.Invalid, "the receipt for layer %s reaches outside the volume", l.id)
	}
	taken, err := l.lib.openLocal(l.id, m)
	if err != nil {
		return nil, err
	}
	return l.lib.register(taken), nil
}

// Discard removes what was written of a layer that has not been taken.
func (l *Lent) Discard() { l.lib.removeFiles(l.id, make([]*os.File, maxDataFiles)) }

const (
	// tableBlocks is the span of one part of a loan's table.
	tableBlocks = 1024
	// A loan's file grows by its own size, and by at most maxGrowthBlocks. ext4 would otherwise find room for each
	// page as it is written, which takes a third longer.
	maxGrowthBlocks = 4096
)

// Loan writes a Lent layer. Its methods Write and Zero may be called at once.
type Loan struct {
	id     ID
	prefix string
	blocks int
	idle   chan *loanFile // that no Write is using

	mu       sync.Mutex
	files    []*loanFile
	table    map[int]*[tableBlocks]loanEntry
	returned bool
}

type loanFile struct {
	*os.File
	number        uint8
	used, granted int64 // blocks
}

// loanEntry says what was written last to a block.
type loanEntry struct {
	block uint32 // in the file
	file  uint8
	state uint8 // a State
}

// OpenLoan opens the Path of a Lent layer, of a volume of that many bytes.
func OpenLoan(path string, bytes int64) (*Loan, error) {
	l := &Loan{prefix: path, blocks: int(bytes / BlockBytes), idle: make(chan *loanFile, maxDataFiles), table: map[int]*[tableBlocks]loanEntry{}}
	if err := l.id.UnmarshalText([]byte(filepath.Base(path))); err != nil {
		return nil, fmt.Errorf("%s is not a layer's path: %w", path, err)
	}
	return l, nil
}

// Write stores the content of runs of blocks, which data has one after the other.
func (l *Loan) Write(runs []consecutive.Run, data []byte) error {
	blocks := consecutive.Total(runs)
	if len(data) != blocks*BlockBytes {
		return fmt.Errorf("%d bytes are not %d blocks", len(data), blocks)
	}
	if err := l.check(runs); err != nil || blocks == 0 {
		return err
	}
	f, err := l.takeFile()
	if err != nil {
		return err
	}
	defer func() { l.idle <- f }()
	if end := f.used + int64(blocks); end > f.granted {
		end += min(f.used, maxGrowthBlocks)
		_ = unix.Fallocate(int(f.Fd()), 0, f.granted*BlockBytes, (end-f.granted)*BlockBytes) // the write reports any lack of room
		f.granted = end
	}
	if _, err := f.WriteAt(data, f.used*BlockBytes); err != nil {
		return err
	}
	l.record(runs, loanEntry{block: uint32(f.used), file: f.number, state: uint8(Data)})
	f.used += int64(blocks)
	return nil
}

// Zero makes runs of blocks read as zeros.
func (l *Loan) Zero(runs []consecutive.Run) error {
	err := l.check(runs)
	if err == nil {
		l.record(runs, loanEntry{state: uint8(Zeroed)})
	}
	return err
}

func (l *Loan) check(runs []consecutive.Run) error {
	for _, r := range runs {
		if r.First < 0 || r.Count <= 0 || r.End() > l.blocks {
			return fmt.Errorf("%d blocks at %d are not within the volume", r.Count, r.First)
		}
	}
	return nil
}

// takeFile returns a file that no other Write is using.
func (l *Loan) takeFile() (*loanFile, error) {
	l.mu.Lock()
	if len(l.idle) > 0 || len(l.files) == maxDataFiles {
		l.mu.Unlock()
		return <-l.idle, nil
	}
	defer l.mu.Unlock()
	f, err := os.OpenFile(l.prefix+dataFileSuffix(len(l.files)), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	l.files = append(l.files, &loanFile{File: f, number: uint8(len(l.files))})
	return l.files[len(l.files)-1], nil
}

// record enters the runs' blocks, which lie side by side from the first entry on.
func (l *Loan) record(runs []consecutive.Run, entry loanEntry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range runs {
		for block := r.First; block < r.End(); {
			part := l.table[block/tableBlocks]
			if part == nil {
				part = new([tableBlocks]loanEntry)
				l.table[block/tableBlocks] = part
			}
			for end := min(r.End(), block-block%tableBlocks+tableBlocks); block < end; block++ {
				part[block%tableBlocks] = entry
				entry.block++
			}
		}
	}
}

// Receipt ends the writing, and says where each block is. From then on the files are the lender's to remove.
func (l *Loan) Receipt() []byte {
	l.returned = true
	m := localMap{files: len(l.files), places: []place{}}
	for _, number := range slices.Sorted(maps.Keys(l.table)) {
		for i, entry := range l.table[number] {
			if State(entry.state) != Absent {
				m.add(uint32(number*tableBlocks+i), State(entry.state), place{file: uint32(entry.file), block: entry.block})
			}
		}
	}
	for _, f := range l.files {
		_ = f.Truncate(f.used * BlockBytes) // which only frees room
	}
	return m.encode(l.id)
}

// Close lets go of the files. If there was no Receipt, it removes them.
func (l *Loan) Close() (err error) {
	for _, f := range l.files {
		if err = errors.Join(err, f.Close()); !l.returned {
			_ = os.Remove(f.Name()) // the lender does so too
		}
	}
	return err
}
