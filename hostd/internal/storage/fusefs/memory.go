package fusefs

import (
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/internal/await"
)

// A memory that no slot uses keeps its inode, and so its pages, for idleTime. At most maxIdle do.
const (
	idleTime   = 2 * time.Minute
	maxIdle    = 32
	expireTick = 5 * time.Second
)

type memoryKey struct {
	layers       string // the IDs of all, joined
	bytes        int64
	lenient      bool
	invalidInode uint64 // the inode, once no new slot may have it
}

// memory is a read-only file that is one inode in many directories.
type memory struct {
	key    memoryKey
	node   *node
	onRead func(off int64, bytes int)    // may be nil
	source atomic.Pointer[layered.Stack] // a reference; nil while no directory has the file

	// users has the thread that last looked the file up in each directory, and when. An open names
	// only the inode, and this is how it is traced to its slot.
	users     map[*Dir]lookup
	handles   map[uint64]*Dir // nil where the slot is unknown
	idleSince time.Time
}

type lookup struct {
	thread uint32
	order  uint64
}

// AddMemory adds a read-only file that keeps its page cache. Files of the same layers and size are one inode. A lenient
// file can be opened for writing and have holes punched in it, to no effect. A failed read is a fault, and so is a write.
//
// It reports whether the inode is new. If so, onRead is called with each read by a VMM, unless it is nil.
func (d *Dir) AddMemory(name string, stack *layered.Stack, bytes int64, lenient bool, onRead func(off int64, bytes int)) (isNew bool) {
	var layers []byte
	for _, l := range stack.Layers() {
		id := l.ID()
		layers = append(layers, id[:]...)
	}
	fs, key := d.fs, memoryKey{layers: string(layers), bytes: bytes, lenient: lenient}
	fs.mu.Lock()
	m := fs.memories[key]
	if isNew = m == nil; isNew {
		m = &memory{key: key, onRead: onRead, users: map[*Dir]lookup{}, handles: map[uint64]*Dir{}}
		m.node = &node{name: name, mode: fuse.S_IFREG | 0o444, bytes: bytes, memory: m}
		if lenient {
			m.node.mode |= 0o222
		}
		fs.register(m.node)
		fs.memories[key] = m
	}
	if len(m.users) == 0 {
		m.source.Store(stack.Retain())
	}
	m.users[d] = lookup{}
	fs.mu.Unlock()
	d.link(name, m.node)
	return isNew
}

func (fs *FS) leaveMemory(m *memory, d *Dir) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if delete(m.users, d); len(m.users) == 0 {
		m.source.Swap(nil).Release()
		m.idleSince = time.Now()
	}
}

// invalidate handles a write to a memory. Some kernels keep the bytes of a refused write in the page cache, where every
// slot would see them. So the slots that have the inode get a fault, and later ones get a new inode.
func (fs *FS) invalidate(m *memory) {
	fs.mu.Lock()
	if fs.memories[m.key] == m {
		delete(fs.memories, m.key)
		m.key.invalidInode = m.node.id
		fs.memories[m.key] = m
	}
	users := slices.Collect(maps.Keys(m.users))
	fs.mu.Unlock()
	for _, d := range users {
		d.setFault("write", m.node.name, errors.New("a VMM wrote to memory that sandboxes share"))
	}
}

func (fs *FS) noteLookup(m *memory, d *Dir, thread uint32) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if _, ok := m.users[d]; ok {
		m.users[d] = lookup{thread: thread, order: fs.lastID.Add(1)}
	}
}

func (fs *FS) openMemory(m *memory, thread uint32) (handle uint64) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	var from *Dir
	for d, l := range m.users {
		if thread != 0 && l.thread == thread && l.order > m.users[from].order {
			from = d
		}
	}
	handle = fs.lastID.Add(1)
	m.handles[handle] = from
	return handle
}

func (fs *FS) releaseMemory(m *memory, handle uint64) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	delete(m.handles, handle)
}

// readers returns the directory that a handle was opened in, or else all that have the memory.
func (fs *FS) readers(m *memory, handle uint64) []*Dir {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if d := m.handles[handle]; d != nil {
		return []*Dir{d}
	}
	var dirs []*Dir
	for d := range m.users {
		dirs = append(dirs, d)
	}
	return dirs
}

// expireMemories frees the pages of idle memories, until the file system closes.
func (fs *FS) expireMemories() {
	for await.Sleep(fs.ctx, expireTick) {
		for _, id := range fs.takeExpired() {
			// Nobody has it open, so the kernel does not wait for a read.
			fs.conn.dropPages(id)
			fs.prune(id)
		}
	}
}

func (fs *FS) takeExpired() (ids []uint64) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	var idle []*memory
	for _, m := range fs.memories {
		if len(m.users) == 0 && len(m.handles) == 0 {
			idle = append(idle, m)
		}
	}
	slices.SortFunc(idle, func(a, b *memory) int { return b.idleSince.Compare(a.idleSince) })
	for i, m := range idle {
		if i >= maxIdle || time.Since(m.idleSince) > idleTime {
			delete(fs.memories, m.key)
			fs.nodes.Delete(m.node.id)
			ids = append(ids, m.node.id)
		}
	}
	return ids
}
