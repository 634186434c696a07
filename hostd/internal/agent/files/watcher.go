package files

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	maxPendingEvents = 65536

	watchMask = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO |
		unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK
)

var errOverflow = envd.Errorf(envd.DataLoss, "the watch has ended: changes came faster than they were read, and some were lost")

// watcher collects the changes under a directory.
type watcher struct {
	root     string
	req      envd.WatchRequest
	accounts *account.Directory
	file     *os.File
	conn     syscall.RawConn
	wake     chan struct{}
	done     chan struct{}

	mu      sync.Mutex
	dirs    map[int]string // by watch descriptor, relative to root
	pending []envd.FileEvent
	err     error
}

func (s *Service) watch(user string, req envd.WatchRequest) (*watcher, error) {
	_, root, err := s.resolve(user, req.Path)
	if err != nil {
		return nil, err
	}
	if err := requireDir(root); err != nil {
		return nil, err
	}
	if !req.AllowNetworkMounts && onNetwork(root) {
		return nil, envd.Errorf(envd.InvalidArgument,
			"path '%s' is on a network file system, where changes made elsewhere go unseen; allowNetworkMounts watches it anyway", root)
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("watch '%s': %w", root, err)
	}
	w := &watcher{
		root: root, req: req, accounts: s.accounts, file: os.NewFile(uintptr(fd), "inotify"),
		wake: make(chan struct{}, 1), done: make(chan struct{}), dirs: map[int]string{},
	}
	if w.conn, err = w.file.SyscallConn(); err == nil {
		err = w.add(fd, ".", false)
	}
	if err != nil {
		_ = w.file.Close()
		return nil, err
	}
	go func() {
		defer close(w.done)
		_ = w.conn.Read(func(fd uintptr) bool { return !w.drain(int(fd)) }) // until it fails or is closed
	}()
	return w, nil
}

func onNetwork(path string) bool {
	var fs unix.Statfs_t
	if unix.Statfs(path, &fs) != nil {
		return false
	}
	switch fs.Type {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC, unix.V9FS_MAGIC:
		return true
	}
	return false
}

func (w *watcher) close() {
	_ = w.file.Close()
	<-w.done
}

// take returns every change made before the call and not yet taken. A failure is returned only
// after the changes that came before it.
func (w *watcher) take() ([]envd.FileEvent, error) {
	if w.conn.Control(func(fd uintptr) { w.drain(int(fd)) }) != nil {
		return nil, envd.Errorf(envd.NotFound, "the watcher was removed")
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	events := w.pending
	w.pending = nil
	if len(events) > 0 {
		return events, nil
	}
	return []envd.FileEvent{}, w.err
}

// drain handles what the kernel has queued, and reports whether the watch goes on.
func (w *watcher) drain(fd int) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	var buf [4096]byte
	for w.err == nil {
		n, err := unix.Read(fd, buf[:])
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		if err != nil {
			w.err = fmt.Errorf("read the changes under '%s': %w", w.root, err)
			break
		}
		// struct inotify_event: the watch, the mask, a cookie, the name's length, and the padded name.
		for rest := buf[:n]; len(rest) > 0 && w.err == nil; {
			order := binary.NativeEndian
			end := unix.SizeofInotifyEvent + order.Uint32(rest[12:])
			w.handle(fd, int(int32(order.Uint32(rest))), order.Uint32(rest[4:]), unix.ByteSliceToString(rest[unix.SizeofInotifyEvent:end]))
			rest = rest[end:]
		}
	}
	if len(w.pending) > 0 || w.err != nil {
		await.Nudge(w.wake)
	}
	return w.err == nil
}

func (w *watcher) handle(fd, watch int, mask uint32, base string) {
	dir, known := w.dirs[watch]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		w.err = errOverflow
		return
	case mask&unix.IN_IGNORED != 0:
		delete(w.dirs, watch)
		return
	case !known, base == "" && dir != ".": // a subdirectory's own changes are reported by its parent
		return
	}
	name := filepath.Join(dir, base)
	subtree := w.req.Recursive && mask&unix.IN_ISDIR != 0 && base != ""
	switch {
	case mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0:
		w.emit(name, envd.EventCreate)
		if subtree {
			if err := w.add(fd, name, mask&unix.IN_CREATE != 0); err != nil {
				w.err = err
			}
		}
	case mask&unix.IN_MODIFY != 0:
		w.emit(name, envd.EventWrite)
	case mask&unix.IN_ATTRIB != 0:
		w.emit(name, envd.EventChmod)
	case mask&(unix.IN_DELETE|unix.IN_DELETE_SELF) != 0:
		w.emit(name, envd.EventRemove)
	case mask&(unix.IN_MOVED_FROM|unix.IN_MOVE_SELF) != 0:
		w.emit(name, envd.EventRename)
		if subtree {
			w.drop(fd, name)
		}
	}
}

func (w *watcher) emit(name string, eventType envd.EventType) {
	if len(w.pending) == maxPendingEvents {
		w.err = errOverflow
		return
	}
	event := envd.FileEvent{Name: name, Type: eventType}
	if w.req.IncludeEntry && eventType != envd.EventRemove && eventType != envd.EventRename {
		if entry, err := describe(filepath.Join(w.root, name), w.accounts.Names()); err == nil {
			event.Entry = &entry
		}
	}
	w.pending = append(w.pending, event)
}

// add watches a directory and, for a recursive watch, those under it. A new directory may have been
// filled before its watch was in place, so with announce its content is reported as well.
func (w *watcher) add(fd int, dir string, announce bool) error {
	path, mask := filepath.Join(w.root, dir), uint32(watchMask)
	if dir != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	watch, err := unix.InotifyAddWatch(fd, path, mask)
	switch {
	case missing(err) && dir != ".":
		return nil // it has already gone
	case errors.Is(err, unix.ENOSPC):
		return envd.Errorf(envd.ResourceExhausted, "watch '%s': too many directories are watched (fs.inotify.max_user_watches)", path)
	case err != nil:
		return fmt.Errorf("watch '%s': %w", path, err)
	}
	w.dirs[watch] = dir
	if !w.req.Recursive {
		return nil
	}
	children, err := os.ReadDir(path)
	if err != nil && !missing(err) {
		return err
	}
	for _, child := range children {
		name := filepath.Join(dir, child.Name())
		if announce {
			w.emit(name, envd.EventCreate)
			if info, err := child.Info(); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
				w.emit(name, envd.EventWrite)
			}
		}
		if child.IsDir() {
			if err := w.add(fd, name, announce); err != nil {
				return err
			}
		}
	}
	return nil
}

// drop stops watching a directory that has moved. If it is still under the root, add finds it again.
func (w *watcher) drop(fd int, moved string) {
	for watch, dir := range w.dirs {
		if dir == moved || strings.HasPrefix(dir, moved+"/") {
			_, _ = unix.InotifyRmWatch(fd, uint32(watch)) // the directory may be gone
			delete(w.dirs, watch)
		}
	}
}
