package fusefs

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// Reader is the content of a file. It is only asked for bytes within its size. Under a context
// that has ended, it either answers without waiting or returns that context's error.
type Reader interface {
	ReadAt(ctx context.Context, p []byte, off int64) error
}

// Writer is the content of a writable file.
type Writer interface {
	Reader
	Size() int64
	WriteAt(ctx context.Context, p []byte, off int64) error
}

// A Writer may also be either of these.
type (
	// zeroer can have holes punched in it.
	zeroer interface {
		Zero(ctx context.Context, off, n int64) error
	}
	// resizer grows with its writes, and can be truncated.
	resizer interface{ Truncate(size int64) error }
)

// node is an inode.
type node struct {
	id        uint64
	mode, uid uint32
	name      string

	dir    *Dir    // a directory itself, or a file's directory; nil for a memory
	memory *memory // set for a memory
	reader Reader
	writer Writer // nil unless the file is writable
	bytes  int64  // unless there is a writer
	output *Output
	device uint32 // the number of a block device
}

func (n *node) size() int64 {
	if n.writer != nil {
		return n.writer.Size()
	}
	return n.bytes
}

func (fs *FS) register(n *node) *node {
	n.id = fs.lastID.Add(1)
	fs.nodes.Store(n.id, n)
	return n
}

// Dir is a slot's directory.
type Dir struct {
	fs      *FS
	node    *node
	ctx     context.Context // ends with the directory
	cancel  context.CancelFunc
	onFault func()
	fault   atomic.Pointer[fault]

	mu      sync.RWMutex
	entries map[string]*node
}

type fault struct {
	err error
	at  time.Time
}

func (fs *FS) newDir(uid, perm uint32, onFault func()) *Dir {
	d := &Dir{fs: fs, onFault: onFault, entries: map[string]*node{}}
	d.ctx, d.cancel = context.WithCancel(fs.ctx)
	d.node = fs.register(&node{mode: fuse.S_IFDIR | perm, uid: uid, dir: d})
	return d
}

// AddDir makes a directory that only uid and root can enter. onFault is called when it gains a
// fault. The name must be free.
func (fs *FS) AddDir(name string, uid uint32, onFault func()) *Dir {
	d := fs.newDir(uid, 0o500, onFault)
	d.node.name = name
	fs.root.link(name, d.node)
	return d
}

func (d *Dir) link(name string, n *node) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.entries[name] = n
}

func (d *Dir) lookup(name string) *node {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.entries[name]
}

func (d *Dir) names() []string {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return slices.Sorted(maps.Keys(d.entries))
}

func (d *Dir) addFile(n *node, perm uint32) {
	n.mode, n.uid, n.dir = fuse.S_IFREG|perm, d.node.uid, d
	d.link(n.name, d.fs.register(n))
}

// AddReadOnly adds a file that bypasses the page cache. A failed read is a fault.
func (d *Dir) AddReadOnly(name string, r Reader, bytes int64) {
	d.addFile(&node{name: name, reader: r, bytes: bytes}, 0o400)
}

// AddDrive adds a writable file that bypasses the page cache. A failed read or write is a fault.
func (d *Dir) AddDrive(name string, w Writer) {
	d.addFile(&node{name: name, reader: w, writer: w}, 0o600)
}

// Output is a file that a capture is written to. Its failures fail the capture, and not the slot.
type Output struct{ err atomic.Pointer[error] }

// Err returns the file's first failure.
func (o *Output) Err() error {
	if err := o.err.Load(); err != nil {
		return *err
	}
	return nil
}

// AddOutput adds a writable file that bypasses the page cache.
func (d *Dir) AddOutput(name string, w Writer) *Output {
	o := &Output{}
	d.addFile(&node{name: name, reader: w, writer: w, output: o}, 0o600)
	return o
}

// Remove takes a file away, also from those who have it open. A missing one is ignored.
func (d *Dir) Remove(name string) { d.unlink(name) }

func (d *Dir) unlink(name string) *node {
	d.mu.Lock()
	n := d.entries[name]
	delete(d.entries, name)
	d.mu.Unlock()
	if n != nil && n.memory != nil {
		d.fs.leaveMemory(n.memory, d)
		return nil
	} else if n != nil {
		d.fs.nodes.Delete(n.id)
	}
	return n
}

// Close removes the directory and its files, and ends their requests that wait.
func (d *Dir) Close() {
	d.cancel()
	var gone []uint64
	for _, name := range d.names() {
		if n := d.unlink(name); n != nil {
			gone = append(gone, n.id)
		}
	}
	d.fs.root.unlink(d.node.name)
	d.fs.prune(append(gone, d.node.id)...)
}

// Fault returns the first failure of a file that the VM cannot do without.
func (d *Dir) Fault() error {
	if f := d.fault.Load(); f != nil {
		return f.err
	}
	return nil
}

// Fail gives the directory a fault that was found outside any request.
func (d *Dir) Fail(err error) { d.setFault("keep", "the drives", err) }

func (d *Dir) setFault(action, name string, err error) {
	if d.fault.CompareAndSwap(nil, &fault{err: fmt.Errorf("%s %s: %w", action, name, err), at: time.Now()}) {
		d.onFault()
	}
}
