package layer

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/warren-vm/warren/internal/rpc"
)

// Lend returns the file of a new head, for another process to fill through OpenLoan. Nothing else
// may write to the head, and none of what is written counts before Return.
func (h *Head) Lend() (path string, err error) {
	f, err := h.open()
	if err != nil {
		return "", err
	}
	return f.Name(), nil
}

// Return ends a loan, given its receipt.
func (h *Head) Return(receipt []byte) error {
	_, extents, _, err := decodeMap(h.id, receipt)
	if err != nil {
		return rpc.Errorf(rpc.Invalid, "the receipt is not that of layer %s: %v", h.id, err)
	}
	if n := len(extents); n > 0 && extents[n-1].End() > h.blocks {
		return rpc.Errorf(rpc.Invalid, "the receipt for layer %s reaches outside the volume", h.id)
	}
	for _, e := range extents {
		state := Data
		if e.Pos == Zeros {
			state = Zeroed
		}
		h.mark(e.Block, e.Count, state)
	}
	return nil
}

// Loan is a head that belongs to another process.
type Loan struct{ head *Head }

// OpenLoan opens what Lend returned, for a volume of that many bytes.
func OpenLoan(path string, bytes int64) (*Loan, error) {
	var id ID
	if err := id.UnmarshalText([]byte(strings.TrimSuffix(filepath.Base(path), dataSuffix))); err != nil {
		return nil, fmt.Errorf("%s is not a head's file: %w", path, err)
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	h := newHead(nil, id, uint32(bytes/BlockBytes))
	h.file.Store(f)
	return &Loan{h}, nil
}

// WriteAt writes whole blocks. Calls for different blocks may overlap.
func (l *Loan) WriteAt(p []byte, off int64) (int, error) {
	if off < 0 || (off|int64(len(p)))%BlockBytes != 0 || off+int64(len(p)) > int64(l.head.blocks)*BlockBytes {
		return 0, fmt.Errorf("%d bytes at %d are not whole blocks of the volume", len(p), off)
	}
	if err := l.head.Write(p, uint32(off/BlockBytes)); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Receipt says which blocks have been written.
func (l *Loan) Receipt() []byte {
	extents, _ := l.head.extents()
	return encodeMap(l.head.id, "", extents)
}

// Close lets go of the file.
func (l *Loan) Close() error { return l.head.file.Load().Close() }
