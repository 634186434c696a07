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

// pageOutput takes the pages that a driver copies for a capture. Closing it cannot lose an error: the storage
// server has the files open too, and syncs them.
type pageOutput interface {
	guestmem.Sink
	io.Closer
}

// openPageOutput opens the capture's memory layer, or else MemoryOutFile. The storage server is not restarted with hostd,
// so it can be the first release's, which offers no layer.
func (v *VM) openPageOutput(offered *storageapi.MemoryLayer) (out pageOutput, err error) {
	if offered != nil {
		out, err = layer.OpenWriter(offered.Path, offered.Bytes)
	} else {
		var f *os.File
		f, err = os.OpenFile(filepath.Join(v.slot.Jail.FilesDir, storageapi.MemoryOutFile), os.O_WRONLY, 0)
		out = guestmem.File{File: f}
	}
	if err != nil {
		return nil, fmt.Errorf("open the storage server's file for the memory: %w", err)
	}
	return out, nil
}
