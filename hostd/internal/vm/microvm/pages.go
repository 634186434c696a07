package microvm

import (
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
)

// pageOutput takes the pages that a driver copies for a capture. Closing it cannot lose an error: the volume
// server has the files open too, and syncs them.
type pageOutput interface {
	guestmem.Sink
	io.Closer
}

// openPageOutput opens the layer that the volume server has lent. The server is not restarted with hostd, so
// it can be of a release that lends none.
func (v *VM) openPageOutput(lent *storageapi.Loan) (out pageOutput, err error) {
	if lent != nil {
		out, err = layer.OpenLoan(lent.Path, lent.Bytes)
	} else {
		var f *os.File
		f, err = os.OpenFile(filepath.Join(v.slot.Jail.Volumes, storageapi.MemoryOutFile), os.O_WRONLY, 0)
		out = guestmem.File{File: f}
	}
	if err != nil {
		return nil, fmt.Errorf("open the volume server's file for the memory: %w", err)
	}
	return out, nil
}
