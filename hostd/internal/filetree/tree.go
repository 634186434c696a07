// Package filetree stores persistent volumes, and serves them to guests' mounts and to E2B's
// content API.
//
// Names, links, owners and modes are records in a database, and each file's bytes are a host file
// named by its number. So nothing that a guest chooses ever becomes a path, a link, a device or a
// mode on the host.
package filetree

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/rpc"
)

// What a tree's directory holds.
const (
	homeFile   = "home"     // the ID of the host that serves it
	indexFile  = "index.db" // its lock keeps two hosts from having the tree open
	dataDir    = "data"
	appendsDir = "appends"
)

const (
	formatVersion = 1
	// maxEntries bounds a tree's names.
	maxEntries = 1_000_000
	// lockWait outlasts the time that a former home takes to let go.
	lockWait = 3 * tendInterval
	// listPage is how many entries are read at a time.
	listPage = 512
)

var errClosed = rpc.Errorf(rpc.Unavailable, "the volume is being closed on this host")

// tree is an open tree. A file's own refusal is a bare syscall.Errno; any other error is the host's.
type tree struct {
	dir        string
	db         *bbolt.DB
	maxEntries int64

	// mu is locked for each change, and read-locked for all else.
	mu       sync.RWMutex
	closed   bool
	maxBytes int64
	// bytes and entries include the orphans.
	bytes, entries int64
	receipts       map[string]receipt

	orphans orphans
}

func openTree(dir string, create bool) (_ *tree, err error) {
	t := &tree{dir: dir, maxEntries: maxEntries, receipts: map[string]receipt{}}
	t.db, err = bbolt.Open(filepath.Join(dir, indexFile), 0o600, &bbolt.Options{
		Timeout: lockWait,
		OpenFile: func(name string, flag int, mode os.FileMode) (*os.File, error) {
			if !create {
				flag &^= os.O_CREATE // a lost tree must not come back empty
			}
			return os.OpenFile(name, flag, mode)
		},
	})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, rpc.Errorf(rpc.Unavailable, "another host still has the volume open")
	} else if err != nil {
		return nil, err
	}
	if create {
		err = t.format()
	}
	if err == nil {
		err = t.db.View(t.load)
	}
	if err != nil {
		return nil, errors.Join(err, t.db.Close())
	}
	return t, nil
}

func (t *tree) format() error {
	err := errors.Join(os.MkdirAll(filepath.Join(t.dir, dataDir), 0o700), os.MkdirAll(filepath.Join(t.dir, appendsDir), 0o700))
	if err != nil {
		return err
	}
	return errors.Join(t.db.Update(formatIndex), syncPath(t.dir), syncPath(filepath.Dir(t.dir)))
}

// load counts what the tree holds, and removes the bytes of files that a crash left half deleted.
func (t *tree) load(tx *bbolt.Tx) error {
	x := &index{Tx: tx}
	if v := x.setting(versionKey); v != formatVersion {
		return rpc.Errorf(rpc.Damaged, "the volume has format version %d, and this release reads %d", v, formatVersion)
	}
	t.maxBytes = x.setting(maxBytesKey)
	t.entries = int64(tx.Bucket(namesBucket).Stats().KeyN)
	files, err := os.ReadDir(filepath.Join(t.dir, dataDir))
	if err != nil {
		return err
	}
	sizes := make(map[uint64]int64, len(files))
	for _, f := range files {
		id, err := strconv.ParseUint(f.Name(), 10, 64)
		if err != nil {
			continue // not ours, such as an NFS client's marker
		}
		var info fs.FileInfo
		if _, err = x.node(id); errors.Is(err, syscall.ESTALE) {
			err = os.Remove(t.dataPath(id))
		} else if info, err = f.Info(); err == nil {
			sizes[id] = info.Size()
			t.bytes += info.Size()
		}
		if err != nil {
			return err
		}
	}
	for _, id := range x.orphans() {
		t.orphans.add(id)
		t.entries++
	}
	return t.loadReceipts(x, sizes)
}

func (t *tree) close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	return t.db.Close()
}

// view calls f with the index, while nothing changes.
func (t *tree) view(f func(*index) error) error {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if t.closed {
		return errClosed
	}
	return t.read(f)
}

// exclusive calls f while nothing else uses the tree.
func (t *tree) exclusive(f func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return errClosed
	}
	return f()
}

// read needs mu.
func (t *tree) read(f func(*index) error) error {
	return t.db.View(func(tx *bbolt.Tx) error { return f(&index{Tx: tx}) })
}

// update commits all that f does or none of it, durably. It needs mu locked.
func (t *tree) update(f func(*index) error) error {
	x := &index{now: time.Now().UnixNano()}
	err := t.db.Update(func(tx *bbolt.Tx) error {
		x.Tx = tx
		if err := f(x); err != nil {
			return err
		}
		if x.added > 0 && t.entries+x.added > t.maxEntries {
			return syscall.ENOSPC
		}
		return x.err
	})
	if err != nil {
		return err
	}
	t.entries += x.added
	for _, id := range x.orphaned {
		t.orphans.add(id)
	}
	for _, id := range x.adopted {
		t.orphans.remove(id)
	}
	return nil
}

func (t *tree) setLimit(maxBytes int64) error {
	return t.exclusive(func() error {
		err := t.update(func(x *index) error {
			x.setSetting(maxBytesKey, maxBytes)
			return nil
		})
		if err == nil {
			t.maxBytes = maxBytes
		}
		return err
	})
}

// usage leaves out the orphans, whose room is to be had. It needs mu.
func (t *tree) usage() fileop.Usage {
	u := fileop.Usage{Bytes: t.bytes, MaxBytes: t.maxBytes, Entries: t.entries, MaxEntries: t.maxEntries}
	for _, o := range t.orphans.oldestFirst() {
		size, _ := t.size(o.id) // a file that cannot be measured stays counted
		u.Bytes, u.Entries = u.Bytes-size, u.Entries-1
	}
	return u
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := f.Sync(); err != nil {
		return fmt.Errorf("sync: %w", err)
	}
	return nil
}
