// Package fusefs presents layered files in a FUSE file system, with one directory for each slot.
//
// The process that serves the mount must not use it, nor make the kernel wait for a reply of its own: if it were killed
// just then, it could never exit.
package fusefs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// readAround is how much of a memory the kernel reads for one page fault. More would mostly fill the
// page cache with what no guest touches.
const readAround = 32 << 10

// FS is a mounted file system.
type FS struct {
	path       string
	conn       *conn
	foreground func()
	ctx        context.Context // ends the requests that wait
	cancel     context.CancelFunc
	served     chan struct{}
	tasks      sync.WaitGroup

	root   *Dir
	nodes  sync.Map      // inode number to *node
	lastID atomic.Uint64 // of inodes and of handles, neither of which is ever reused

	mu       sync.Mutex // guards memories and all that is in them, but for memory.source
	memories map[memoryKey]*memory
}

// Mount replaces whatever is mounted at path with an empty file system. It calls foreground for
// each read and write.
func Mount(path string, foreground func(), log *slog.Logger) (*FS, error) {
	if err := unmount(path); err != nil {
		return nil, fmt.Errorf("clear the old mount at %s: %w", path, err)
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	fs := &FS{path: path, foreground: foreground, served: make(chan struct{}), memories: map[memoryKey]*memory{}}
	fs.ctx, fs.cancel = context.WithCancel(context.Background())
	fs.root = fs.newDir(0, 0o511, nil) // the first node, so it is FUSE_ROOT_ID
	var err error
	fs.conn, err = mount(path, &handler{RawFileSystem: fuse.NewDefaultRawFileSystem(), FS: fs}, &fuse.MountOptions{
		Name:         "warren",
		MaxWrite:     fuse.MAX_KERNEL_WRITE,
		MaxReadAhead: readAround,
		// The kernel's limit is for the whole mount, and read-ahead that waits out an outage must
		// not hold up other slots.
		MaxBackground:            8192,
		ExplicitDataCacheControl: true,
		DisableXAttrs:            true,
		DisableReadDirPlus:       true,
		Logger:                   slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	})
	if err != nil {
		fs.cancel()
		return nil, errors.Join(fmt.Errorf("mount FUSE at %s, which needs root and /dev/fuse: %w", path, err), unmount(path))
	}
	go func() {
		defer close(fs.served)
		fs.conn.serve()
	}()
	fs.tasks.Go(fs.expireMemories)
	return fs, nil
}

// Done is closed when the kernel has ended the connection.
func (fs *FS) Done() <-chan struct{} { return fs.served }

// Close unmounts, and waits for the requests in progress. Files that are still open, and bind
// mounts, fail from then on.
func (fs *FS) Close() error {
	fs.cancel()
	fs.tasks.Wait()
	if err := unmount(fs.path); err != nil {
		return fmt.Errorf("unmount %s: %w", fs.path, err)
	}
	<-fs.served
	return fs.conn.close()
}

func unmount(path string) error {
	for {
		// Force ends the connection, whoever else has the file system mounted.
		err := unix.Unmount(path, unix.MNT_FORCE|unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// prune asks the kernel to forget inodes that are gone and unused. Kernels before 6.18 cannot, and
// forget them when they need the memory.
func (fs *FS) prune(ids ...uint64) {
	if len(ids) > 0 && fs.ctx.Err() == nil {
		fs.conn.prune(ids)
	}
}
