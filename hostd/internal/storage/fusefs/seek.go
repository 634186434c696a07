package fusefs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/layered"
)

// Lseek finds the larger holes of a memory. Any other file is data throughout.
func (h *handler) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	n := h.node(in.NodeId)
	if n == nil {
		return stale
	}
	var stack *layered.Stack
	if n.memory != nil {
		stack = n.memory.source.Load()
	}
	off, size, wantData := int64(in.Offset), n.size(), in.Whence == unix.SEEK_DATA
	if off < 0 || off >= size {
		return fuse.Status(unix.ENXIO)
	}
	if stack == nil && !wantData {
		off = size
	}
	for stack != nil && off < size && stack.HasData(off) != wantData {
		off += layered.HoleBytes - off%layered.HoleBytes
	}
	if off >= size && wantData {
		return fuse.Status(unix.ENXIO)
	}
	out.Offset = uint64(min(off, size))
	return fuse.OK
}
