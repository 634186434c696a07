package fusefs

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/diskroom"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/hostd/internal/storage/ublk"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testsize"
)

const block = layer.BlockBytes

// newDrive returns a directory that is not mounted, and a drive of four blocks: one in the cache,
// one in a local layer, and two unwritten.
func newDrive(t *testing.T) (_ *Dir, _ *layered.File, content []byte) {
	dir, log, pacer := t.TempDir(), slog.New(slog.DiscardHandler), &layer.Pacer{}
	st := ensure.Value(store.Open(t.Context(), filepath.Join(dir, "store"), time.Minute))
	ensure.NoError(t, st.Claim(t.Context(), "test"))
	chunks := ensure.Value(cache.Open(filepath.Join(dir, "cache"), cache.MinBytes))
	lib, _, err := layer.OpenLibrary(layer.Config{Dir: filepath.Join(dir, "layers"), Store: st, Cache: chunks, BootID: "boot", Pacer: pacer, Logger: log}, nil)
	ensure.NoError(t, err)
	pool := layered.NewPool(lib, log)
	f := pool.NewFile(pool.NewStack(nil, 0), 4*block)
	t.Cleanup(func() {
		f.Close()
		pool.Close()
		lib.Close()
		ensure.NoError(t, chunks.Close())
	})
	content = make([]byte, f.Size())
	_, _ = rand.Read(content[:3*block])
	for i := range 2 {
		ensure.NoError(t, f.WriteAt(t.Context(), content[i*block:][:block], int64(i)*block))
		if f.Seal(); i == 0 {
			ensure.NoError(t, f.Freeze(true).Layers()[0].Upload(t.Context()))
		}
	}
	f.Freeze(true)
	disk := ensure.Value(diskroom.Open(diskroom.Config{Dir: dir, Cache: chunks, Library: lib, Pool: pool, Changed: func() {}, Logger: log}))
	t.Cleanup(disk.Close)
	f.Gate = disk.Add("drive", unmoved{f})
	fs := &FS{foreground: pacer.Foreground, ctx: context.Background()}
	return fs.newDir(0, 0o500, func() {}), f, content
}

type unmoved struct{ *layered.File }

func (unmoved) Move(context.Context) (int64, error) { return 0, nil }

func wantNoAllocations(t *testing.T, got, want []byte, requests func()) {
	t.Helper()
	if n := testing.AllocsPerRun(500, requests); n > 0 {
		t.Errorf("a write and a read made %v allocations", n)
	}
	if !bytes.Equal(got, want) {
		t.Error("the read gave the wrong bytes")
	}
}

func raw[T any](v *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)) }

// The kernel is played by a socket, since a process must not use a mount that it serves.
func TestFUSERequestsDoNotAllocate(t *testing.T) {
	d, f, content := newDrive(t)
	d.AddDrive("disk", f)
	ends := ensure.Value(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(ends[0])
	defer unix.Close(ends[1])
	c, m := newConn(ends[:1], &handler{FS: d.fs}, &fuse.MountOptions{Name: "test"}).queues[0], new(message)
	id := d.lookup("disk").id
	write := append(raw(&fuse.WriteIn{InHeader: fuse.InHeader{Opcode: opWrite, NodeId: id}, Offset: 2 * block, Size: block}), content[2*block:][:block]...)
	read := raw(&fuse.ReadIn{InHeader: fuse.InHeader{Opcode: opRead, NodeId: id}, Size: 4 * block})
	reply := make([]byte, headerBytes+len(content))
	wantNoAllocations(t, reply[headerBytes:], content, func() {
		for _, request := range [...][]byte{write, read} {
			ensure.Value(unix.Write(ends[1], request))
			c.answer(ensure.Value(c.receive(m)))
			ensure.Value(unix.Read(ends[1], reply))
		}
	})
}

func TestUblkRequestsDoNotAllocate(t *testing.T) {
	if !testsize.Lab() {
		t.Skip("only the lab runs this: it uses a device that it serves, so it would hang if it were killed")
	}
	ensure.NoError(t, exec.Command("modprobe", "ublk_drv").Run())
	d, f, content := newDrive(t)
	dev := ensure.Value(ublk.New(1))
	defer func() { ensure.NoError(t, dev.Close()) }()
	ensure.NoError(t, d.AddDevice("disk", f, false, dev))
	number := uint64(d.lookup("disk").device)
	name := ensure.Value(filepath.EvalSymlinks(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(number), unix.Minor(number))))
	fd := ensure.Value(unix.Open("/dev/"+filepath.Base(name), unix.O_RDWR|unix.O_DIRECT|unix.O_CLOEXEC, 0))
	defer unix.Close(fd)
	got := make([]byte, len(content))
	wantNoAllocations(t, got, content, func() {
		ensure.Value(unix.Pwrite(fd, content[2*block:][:block], 2*block))
		ensure.Value(unix.Pread(fd, got, 0))
	})
}
