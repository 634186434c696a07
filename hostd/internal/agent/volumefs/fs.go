package volumefs

import (
	"maps"
	"math"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

const blockBytes = 4096

// fileSystem turns the kernel's requests into fileop's. Every reply is valid for no time, so the
// kernel asks again at each use. As on a local disk, a signal interrupts only the wait for a lock.
type fileSystem struct {
	fuse.RawFileSystem
	client *client
	server *fuse.Server
	locks  *locks

	mu sync.Mutex
	// opens counts the open files of each node.
	opens      map[uint64]int
	listings   map[uint64]*listing
	lastHandle uint64
}

// listing is as much of an open directory as was read.
type listing struct {
	sync.Mutex
	entries []fileop.Entry
	ended   bool
}

func newFileSystem() *fileSystem {
	fs := &fileSystem{RawFileSystem: fuse.NewDefaultRawFileSystem(), opens: map[uint64]int{}, listings: map[uint64]*listing{}}
	fs.client = newClient(func() {
		fs.locks.confirmLater()
		fs.dropPages()
	})
	fs.locks = &locks{client: fs.client}
	return fs
}

func (fs *fileSystem) Init(server *fuse.Server) { fs.server = server }

// dropPages drops and unmaps the cached pages of open files. Other files lose theirs when they are next opened.
func (fs *fileSystem) dropPages() {
	fs.mu.Lock()
	nodes := slices.Collect(maps.Keys(fs.opens))
	fs.mu.Unlock()
	for _, node := range nodes {
		fs.server.InodeNotify(node, 0, 0)
	}
}

func (fs *fileSystem) call(req fileop.Request) (fileop.Reply, fuse.Status) {
	call := fs.client.call
	if req.Op.Changes() {
		call = fs.locks.change
	}
	reply := call(req)
	return reply, fuse.Status(reply.Errno)
}

func request(op fileop.Op, node uint64, name string) fileop.Request {
	return fileop.Request{Args: fileop.Args{Op: op, Node: node}, Name: name}
}

func kernelAttr(a fileop.Attr) fuse.Attr {
	out := fuse.Attr{
		Ino: a.Node, Size: uint64(a.Size), Blocks: uint64(a.Size+511) / 512, Blksize: fileop.MaxData / 4,
		Mode: a.Mode, Nlink: a.Links, Owner: fuse.Owner{Uid: a.UID, Gid: a.GID},
	}
	out.SetTimes(new(time.Unix(0, a.Atime)), new(time.Unix(0, a.Mtime)), new(time.Unix(0, a.Ctime)))
	return out
}

func (fs *fileSystem) entry(req fileop.Request, out *fuse.EntryOut) fuse.Status {
	reply, status := fs.call(req)
	*out = fuse.EntryOut{NodeId: reply.Attr.Node, Attr: kernelAttr(reply.Attr)}
	return status
}

func (fs *fileSystem) attr(req fileop.Request, out *fuse.AttrOut) fuse.Status {
	reply, status := fs.call(req)
	*out = fuse.AttrOut{Attr: kernelAttr(reply.Attr)}
	return status
}

func (fs *fileSystem) status(req fileop.Request) fuse.Status {
	_, status := fs.call(req)
	return status
}

func (fs *fileSystem) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return fs.entry(request(fileop.Lookup, in.NodeId, name), out)
}

func (fs *fileSystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return fs.attr(request(fileop.Stat, in.NodeId, ""), out)
}

// nanoseconds clamps a time to the years that fileop can express.
func nanoseconds(t time.Time) int64 {
	const limit = math.MaxInt64/int64(time.Second) - 1
	return min(max(t.Unix(), -limit), limit)*int64(time.Second) + int64(t.Nanosecond())
}

func (fs *fileSystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	req := request(fileop.SetAttr, in.NodeId, "")
	req.Mode, req.UID, req.GID, req.Size = in.Mode, in.Uid, in.Gid, int64(in.Size)
	for bit, flag := range map[uint32]uint32{
		fuse.FATTR_MODE: fileop.SetMode, fuse.FATTR_UID: fileop.SetUID, fuse.FATTR_GID: fileop.SetGID, fuse.FATTR_SIZE: fileop.SetSize,
	} {
		if in.Valid&bit != 0 {
			req.Flags |= flag
		}
	}
	if t, ok := in.GetATime(); ok {
		req.Flags, req.Atime = req.Flags|fileop.SetAtime, nanoseconds(t)
	}
	if t, ok := in.GetMTime(); ok && req.Flags != fileop.SetSize { // a new size sets the time by itself
		req.Flags, req.Mtime = req.Flags|fileop.SetMtime, nanoseconds(t)
	}
	return fs.attr(req, out)
}

func (fs *fileSystem) make(in *fuse.InHeader, name string, mode uint32, target string, out *fuse.EntryOut) fuse.Status {
	req := request(fileop.Make, in.NodeId, name)
	req.Mode, req.UID, req.GID, req.Data = mode, in.Uid, in.Gid, []byte(target)
	return fs.entry(req, out)
}

func (fs *fileSystem) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(&in.InHeader, name, in.Mode, "", out)
}

func (fs *fileSystem) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(&in.InHeader, name, syscall.S_IFDIR|in.Mode, "", out)
}

func (fs *fileSystem) Symlink(_ <-chan struct{}, in *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(in, name, syscall.S_IFLNK|0o777, target, out)
}

func (fs *fileSystem) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	status := fs.make(&in.InHeader, name, syscall.S_IFREG|in.Mode, "", &out.EntryOut)
	if status.Ok() {
		fs.open(out.NodeId, in.Flags, &out.OpenOut)
	} else if status == fuse.Status(syscall.EEXIST) && in.Flags&syscall.O_EXCL == 0 {
		// Another sandbox created the file first. ESTALE makes the kernel look it up again, and check its permissions.
		return fuse.Status(syscall.ESTALE)
	}
	return status
}

func (fs *fileSystem) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	req := request(fileop.Link, in.NodeId, name)
	req.Other = in.Oldnodeid
	return fs.entry(req, out)
}

func (fs *fileSystem) Readlink(_ <-chan struct{}, in *fuse.InHeader) ([]byte, fuse.Status) {
	reply, status := fs.call(request(fileop.Readlink, in.NodeId, ""))
	return reply.Data, status
}

func (fs *fileSystem) Unlink(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.status(request(fileop.Remove, in.NodeId, name))
}

func (fs *fileSystem) Rmdir(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	req := request(fileop.Remove, in.NodeId, name)
	req.Flags = fileop.Directory
	return fs.status(req)
}

func (fs *fileSystem) Rename(_ <-chan struct{}, in *fuse.RenameIn, name, newName string) fuse.Status {
	req := request(fileop.Rename, in.NodeId, name)
	if req.Other, req.NewName = in.Newdir, newName; in.Flags == unix.RENAME_NOREPLACE {
		req.Flags = fileop.NoReplace
	} else if in.Flags != 0 {
		return fuse.EINVAL
	}
	return fs.status(req)
}

// open lets only files that cannot be written use the page cache. So no page is ever dirty, and a
// capture holds no write that each of its restores would make again.
func (fs *fileSystem) open(node uint64, flags uint32, out *fuse.OpenOut) {
	if *out = (fuse.OpenOut{}); flags&syscall.O_ACCMODE != syscall.O_RDONLY {
		out.OpenFlags |= fuse.FOPEN_DIRECT_IO
	}
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.lastHandle++
	out.Fh = fs.lastHandle
	if fs.opens[node]++; fs.opens[node] == 1 {
		fs.client.losses.reopen(node)
	}
}

func (fs *fileSystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	fs.open(in.NodeId, in.Flags, out)
	return fuse.OK
}

func (fs *fileSystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	fs.locks.release(func(h heldLock) bool { return h.handle == in.Fh }) // flock's, and an open file description's
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if fs.opens[in.NodeId]--; fs.opens[in.NodeId] <= 0 {
		delete(fs.opens, in.NodeId)
	}
}

func (fs *fileSystem) Read(_ <-chan struct{}, in *fuse.ReadIn, _ []byte) (fuse.ReadResult, fuse.Status) {
	req := request(fileop.Read, in.NodeId, "")
	req.Offset, req.Size = int64(in.Offset), int64(in.Size)
	reply, status := fs.call(req)
	return fuse.ReadResultData(reply.Data), status
}

func (fs *fileSystem) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	req := request(fileop.Write, in.NodeId, "")
	if req.Offset, req.Data = int64(in.Offset), data; in.Flags&syscall.O_APPEND != 0 {
		req.Flags = fileop.Append
	}
	if in.Flags&syscall.O_DSYNC != 0 { // O_SYNC has that bit too
		req.Flags |= fileop.Durable
	}
	reply, status := fs.call(req)
	return uint32(reply.N), status
}

// Flush comes with each close, which ends the process's fcntl locks on the file.
func (fs *fileSystem) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	fs.locks.release(func(h heldLock) bool { return h.Node == in.NodeId && h.owner == in.LockOwner })
	return fuse.OK
}

func (fs *fileSystem) GetLk(_ <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	other, found, errno := fs.locks.test(requestedLock(in))
	if out.Lk = (fuse.FileLock{Typ: syscall.F_UNLCK}); found {
		out.Lk = fuse.FileLock{Start: other.Start, End: other.End, Typ: syscall.F_RDLCK, Pid: other.pid}
		if other.Exclusive {
			out.Lk.Typ = syscall.F_WRLCK
		}
	}
	return fuse.Status(errno)
}

func (fs *fileSystem) SetLk(_ <-chan struct{}, in *fuse.LkIn) fuse.Status {
	if in.Lk.Typ == syscall.F_UNLCK {
		return fuse.Status(fs.locks.unlock(requestedLock(in)))
	}
	return fuse.Status(fs.locks.try(requestedLock(in)))
}

func (fs *fileSystem) SetLkw(interrupt <-chan struct{}, in *fuse.LkIn) fuse.Status {
	if in.Lk.Typ == syscall.F_UNLCK {
		return fs.SetLk(interrupt, in)
	}
	return fuse.Status(fs.locks.await(interrupt, requestedLock(in)))
}

func requestedLock(in *fuse.LkIn) heldLock {
	return heldLock{
		Lock:  fileop.Lock{Node: in.NodeId, Start: in.Lk.Start, End: in.Lk.End, Exclusive: in.Lk.Typ == syscall.F_WRLCK, Flock: in.LkFlags&fuse.LK_FLOCK != 0},
		owner: in.Owner, handle: in.Fh, pid: in.Lk.Pid,
	}
}

func (fs *fileSystem) sync(node uint64) fuse.Status {
	status := fs.status(request(fileop.Sync, node, ""))
	if fs.client.losses.report(node) {
		return fuse.EIO
	}
	return status
}

func (fs *fileSystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.sync(in.NodeId)
}

func (fs *fileSystem) FsyncDir(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.sync(in.NodeId)
}

func (fs *fileSystem) OpenDir(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.lastHandle++
	fs.listings[fs.lastHandle], *out = &listing{}, fuse.OpenOut{Fh: fs.lastHandle}
	return fuse.OK
}

func (fs *fileSystem) ReleaseDir(in *fuse.ReleaseIn) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	delete(fs.listings, in.Fh)
}

func (fs *fileSystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	fs.mu.Lock()
	l := fs.listings[in.Fh]
	fs.mu.Unlock()
	l.Lock()
	defer l.Unlock()
	if in.Offset == 0 {
		l.entries, l.ended = nil, false
	}
	for in.Offset >= uint64(len(l.entries)) && !l.ended {
		if status := fs.extend(in.NodeId, l); !status.Ok() {
			return status
		}
	}
	for i := in.Offset; i < uint64(len(l.entries)); i++ {
		if e := l.entries[i]; !out.AddDirEntry(fuse.DirEntry{Mode: e.Kind, Name: e.Name, Ino: e.Node, Off: i + 1}) {
			break
		}
	}
	return fuse.OK
}

func (fs *fileSystem) extend(dir uint64, l *listing) fuse.Status {
	req := request(fileop.List, dir, "")
	if len(l.entries) > 0 {
		req.Name = l.entries[len(l.entries)-1].Name
	}
	reply, status := fs.call(req)
	if !status.Ok() {
		return status
	}
	more, err := fileop.DecodeEntries(reply.Data)
	if err != nil {
		return fuse.EIO
	}
	if len(l.entries) == 0 {
		l.entries = []fileop.Entry{{Node: dir, Kind: syscall.S_IFDIR, Name: "."}, {Node: uint64(reply.N), Kind: syscall.S_IFDIR, Name: ".."}}
	}
	l.entries, l.ended = append(l.entries, more...), len(more) == 0
	return fuse.OK
}

func (fs *fileSystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	reply, status := fs.call(request(fileop.Measure, fileop.Root, ""))
	u, _, err := fileop.CutFixed[fileop.Usage](reply.Data)
	if status.Ok() && err != nil {
		return fuse.EIO
	}
	free := uint64(max(u.MaxBytes-u.Bytes, 0)) / blockBytes
	*out = fuse.StatfsOut{
		Blocks: uint64(u.MaxBytes) / blockBytes, Bfree: free, Bavail: free, Bsize: blockBytes, Frsize: blockBytes,
		Files: uint64(u.MaxEntries), Ffree: uint64(max(u.MaxEntries-u.Entries, 0)), NameLen: fileop.MaxName,
	}
	return status
}
