package fusefs

import (
	"context"
	"errors"
	"fmt"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
)

// Each request is first tried under cache.NoWait, which needs no set-up. Only one that must wait for the store or for room,
// or that fails, goes on to handler.doWaiting.

func (h *handler) Read(interrupt <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	data, code := h.readInto(interrupt, in, buf)
	if !code.Ok() {
		return nil, code
	}
	return fuse.ReadResultData(data), fuse.OK
}

// readInto serves a read, and returns the part of buf that it filled.
func (h *handler) readInto(interrupt <-chan struct{}, in *fuse.ReadIn, buf []byte) ([]byte, fuse.Status) {
	n := h.node(in.NodeId)
	if n == nil {
		return nil, stale
	}
	h.foreground()
	off := int64(in.Offset)
	p := buf[:max(0, min(int64(in.Size), n.size()-off))]
	ahead := n.memory != nil && in.Flags&unix.O_NOATIME != 0 // see storageapi.FirstPages
	if n.memory != nil && n.memory.onRead != nil && !ahead {
		n.memory.onRead(off, len(p))
	}
	if len(p) > 0 && n.read(cache.NoWait, p, off) != nil {
		if ahead {
			return nil, fuse.EIO
		}
		r := request{node: n, handle: in.Fh, thread: in.Pid, interrupt: interrupt, action: "read"}
		if code := h.doWaiting(r, func(ctx context.Context) error { return n.read(ctx, p, off) }); !code.Ok() {
			return nil, code
		}
	}
	return p, fuse.OK
}

func (n *node) read(ctx context.Context, p []byte, off int64) error {
	if n.memory == nil {
		return n.reader.ReadAt(ctx, p, off)
	}
	if stack := n.memory.source.Load(); stack != nil {
		return stack.ReadAt(ctx, p, off)
	}
	return unix.ESTALE
}

func (h *handler) Write(interrupt <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	n := h.node(in.NodeId)
	if n != nil && n.memory != nil {
		h.invalidate(n.memory)
	}
	if code := n.writable(); !code.Ok() {
		return 0, code
	}
	h.foreground()
	off := int64(in.Offset)
	if _, grows := n.writer.(resizer); !grows && int64(len(data)) > n.size()-off {
		return 0, n.refuse("write", fmt.Errorf("the file ends at %d bytes: %w", n.size(), unix.EFBIG))
	}
	if n.writer.WriteAt(cache.NoWait, data, off) != nil {
		r := request{node: n, thread: in.Pid, interrupt: interrupt, action: "write"}
		if code := h.doWaiting(r, func(ctx context.Context) error { return n.writer.WriteAt(ctx, data, off) }); !code.Ok() {
			return 0, code
		}
	}
	return uint32(len(data)), fuse.OK
}

func (n *node) writable() fuse.Status {
	switch {
	case n == nil:
		return stale
	case n.writer == nil:
		return fuse.EPERM
	}
	return fuse.OK
}

func (h *handler) Fallocate(interrupt <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	n := h.node(in.NodeId)
	if n != nil && n.memory != nil && in.Mode&unix.FALLOC_FL_PUNCH_HOLE != 0 {
		return fuse.OK // only a lenient memory can be open for writing
	}
	if code := n.writable(); !code.Ok() {
		return code
	}
	z, ok := n.writer.(zeroer)
	off, length := int64(in.Offset), min(int64(in.Length), n.size()-int64(in.Offset))
	switch mode := in.Mode &^ unix.FALLOC_FL_KEEP_SIZE; {
	case !ok || mode != 0 && mode != unix.FALLOC_FL_PUNCH_HOLE && mode != unix.FALLOC_FL_ZERO_RANGE:
		return fuse.ENOTSUP
	case mode == in.Mode && length < int64(in.Length):
		return fuse.Status(unix.EFBIG)
	case mode == 0 || length <= 0: // there is nothing to reserve
		return fuse.OK
	}
	h.foreground()
	if z.Zero(cache.NoWait, off, length) == nil {
		return fuse.OK
	}
	r := request{node: n, thread: in.Pid, interrupt: interrupt, action: "zero"}
	return h.doWaiting(r, func(ctx context.Context) error { return z.Zero(ctx, off, length) })
}

// refuse fails a request that changed nothing. The slot gets no fault, but an output file records the error, which fails
// its capture.
func (n *node) refuse(action string, err error) fuse.Status {
	if n.output != nil {
		err := fmt.Errorf("%s %s: %w", action, n.name, err)
		n.output.err.CompareAndSwap(nil, &err)
	}
	return status(err)
}

func status(err error) fuse.Status {
	if err == nil {
		return fuse.OK
	}
	for _, errno := range [...]unix.Errno{unix.ENOSPC, unix.EDQUOT, unix.EFBIG, unix.EPERM} {
		if errors.Is(err, errno) {
			return fuse.Status(errno)
		}
	}
	return fuse.EIO
}
