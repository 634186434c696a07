package fusefs

import (
	"fmt"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
)

// attrTime is how long the kernel may keep attributes that never change. Names are never kept.
const attrTime = time.Hour

const stale = fuse.Status(unix.ESTALE)

// handler answers the kernel. What it leaves out is answered with ENOSYS.
type handler struct {
	fuse.RawFileSystem
	*FS
}

func (h *handler) node(id uint64) *node {
	n, _ := h.nodes.Load(id)
	found, _ := n.(*node)
	return found
}

func (n *node) describe(out *fuse.Attr) time.Duration {
	size := uint64(n.size())
	*out = fuse.Attr{
		Ino: n.id, Mode: n.mode, Nlink: 1, Owner: fuse.Owner{Uid: n.uid, Gid: n.uid},
		Size: size, Blocks: (size + 511) / 512, Blksize: layer.BlockBytes, Rdev: n.device,
	}
	if _, grows := n.writer.(resizer); grows {
		return 0
	}
	return attrTime
}

func (h *handler) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	parent := h.node(in.NodeId)
	if parent == nil || parent.dir == nil {
		return fuse.ENOENT
	}
	n := parent.dir.lookup(name)
	if n == nil {
		return fuse.ENOENT
	}
	if n.memory != nil {
		h.noteLookup(n.memory, parent.dir, in.Pid)
	}
	out.NodeId = n.id
	out.SetAttrTimeout(n.describe(&out.Attr))
	return fuse.OK
}

func (h *handler) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := h.node(in.NodeId)
	if n == nil {
		return stale
	}
	out.SetTimeout(n.describe(&out.Attr))
	return fuse.OK
}

// SetAttr ignores times, and refuses any change but that of a growing file's size.
func (h *handler) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := h.node(in.NodeId)
	if n == nil {
		return stale
	}
	if in.Valid&(fuse.FATTR_MODE|fuse.FATTR_UID|fuse.FATTR_GID) != 0 {
		return fuse.EPERM
	}
	if size, ok := in.GetSize(); ok && size != uint64(n.size()) {
		r, ok := n.writer.(resizer)
		if !ok {
			return n.refuse("truncate", fmt.Errorf("the size is fixed at %d bytes: %w", n.size(), unix.EPERM))
		}
		if err := r.Truncate(int64(size)); err != nil {
			return n.refuse("truncate", err)
		}
	}
	out.SetTimeout(n.describe(&out.Attr))
	return fuse.OK
}

func (h *handler) Create(<-chan struct{}, *fuse.CreateIn, string, *fuse.CreateOut) fuse.Status {
	return fuse.EPERM
}

func (h *handler) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	n := h.node(in.NodeId)
	if n == nil {
		return fuse.ENOENT
	}
	// The kernel lets root past the mode.
	if in.Flags&unix.O_ACCMODE != unix.O_RDONLY && n.mode&0o200 == 0 {
		return fuse.EACCES
	}
	if n.memory != nil {
		out.Fh, out.OpenFlags = h.openMemory(n.memory, in.Pid), fuse.FOPEN_KEEP_CACHE|fuse.FOPEN_NOFLUSH
	} else {
		out.OpenFlags = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_PARALLEL_DIRECT_WRITES | fuse.FOPEN_NOFLUSH
	}
	return fuse.OK
}

func (h *handler) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	if n := h.node(in.NodeId); n != nil && n.memory != nil {
		h.releaseMemory(n.memory, in.Fh)
	}
}

// Fsync only reports earlier failures. Nothing of a slot needs to be durable but its captures, which are synced elsewhere.
func (h *handler) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	switch n := h.node(in.NodeId); {
	case n == nil:
		return stale
	case n.output != nil:
		return status(n.output.Err())
	case n.writer != nil && n.dir.Fault() != nil:
		return fuse.EIO
	}
	return fuse.OK
}

func (h *handler) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status { return fuse.OK }

func (h *handler) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	n := h.node(in.NodeId)
	if n == nil || n.dir == nil {
		return fuse.ENOENT
	}
	names := n.dir.names()
	for i := in.Offset; i < uint64(len(names)); i++ {
		e := n.dir.lookup(names[i])
		if e != nil && !out.AddDirEntry(fuse.DirEntry{Name: names[i], Ino: e.id, Mode: e.mode, Off: i + 1}) {
			break
		}
	}
	return fuse.OK
}

func (h *handler) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: layer.BlockBytes, Frsize: layer.BlockBytes, NameLen: 255}
	return fuse.OK
}
