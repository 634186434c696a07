package fusefs

import (
	"context"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storage/ublk"
)

// AddDevice starts a block device for a drive, and adds its node, which only the directory's uid and
// root can open. Requests wait and fail as those of a file do. Close the device after the directory.
func (d *Dir) AddDevice(name string, f *layered.File, readOnly bool, dev *ublk.Device) error {
	n := &node{name: name, mode: unix.S_IFBLK | 0o600, uid: d.node.uid, dir: d}
	if readOnly {
		n.mode &^= 0o200
	}
	number, err := dev.Start(&device{handler: handler{FS: d.fs}, node: n, file: f, readOnly: readOnly}, f.Size(), readOnly)
	if err != nil {
		return err
	}
	n.device = uint32(number)
	d.link(name, d.fs.register(n))
	return nil
}

// device implements ublk.Handler.
type device struct {
	handler  handler
	node     *node
	file     *layered.File
	readOnly bool
}

func (d *device) do(ctx context.Context, r ublk.Request) error {
	switch r.Op {
	case ublk.Read:
		return d.file.ReadAt(ctx, r.Data, r.Offset)
	case ublk.Write:
		return d.file.WriteAt(ctx, r.Data, r.Offset)
	}
	return d.file.Zero(ctx, r.Offset, r.Bytes)
}

// refuses reports a write to a read-only drive. The kernel's read-only flag is not enough, since root can clear it.
func (d *device) refuses(r ublk.Request) bool { return d.readOnly && r.Op != ublk.Read }

func (d *device) Try(r ublk.Request) bool {
	d.handler.foreground()
	return !d.refuses(r) && d.do(cache.NoWait, r) == nil
}

func (d *device) Do(r ublk.Request) error {
	if d.refuses(r) {
		return unix.EROFS
	}
	action := [...]string{ublk.Read: "read", ublk.Write: "write", ublk.Zero: "zero"}[r.Op]
	if d.handler.doWaiting(request{node: d.node, action: action}, func(ctx context.Context) error { return d.do(ctx, r) }) != fuse.OK {
		return unix.EIO
	}
	return nil
}

func (d *device) Lost(err error) { d.node.dir.setFault("serve", d.node.name, err) }
