// Package volume serves persistent volumes to guests' mounts and to E2B's content API, and keeps
// them in the store.
//
// Names, links, owners, modes and the places of files' bytes are records in an index. So nothing that
// a guest chooses ever becomes a path, a link, a device or a mode on the host. Written bytes are
// appended to the open segment. That is then sealed with the records that changed, and goes to the
// store through package treelog.
//
// The home's own files are never synced. They outlive hostd, and are thrown away after a boot.
package volume

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.etcd.io/bbolt"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// What a tree's directory holds, besides a file for each segment that is on the host.
const (
	indexFile = "index.db"
	// stampFile names the boot and the claim that the other files belong to.
	stampFile = "stamp"
)

const (
	// maxEntries bounds a tree's names.
	maxEntries = 1_000_000
	// listPage is how many entries are read at a time.
	listPage = 512
)

var errClosed = rpc.Errorf(rpc.Unavailable, "the volume is being closed on this host")

// tree is an open tree. A file's own refusal is a bare syscall.Errno; any other error is the host's.
type tree struct {
	dir, legacyDir string
	log            volumelog.Log
	// claim is zero if the tree is a copy that can only be read.
	claim      volumelog.Claim
	lease      time.Duration
	db         *bbolt.DB
	cache      *cache
	maxEntries int64

	// mu is locked for each change, and read-locked for all else.
	mu       sync.RWMutex
	closed   bool
	maxBytes int64
	// bytes and entries include the orphans.
	bytes, entries int64
	open           openSegment

	orphans orphans
	holders holders
	uploads
	// tidying is held to compact, to write a checkpoint and to sweep.
	tidying sync.Mutex
	// tidied is the position up to which the tree needs no more tidying.
	tidied atomic.Uint64
}

func (t *tree) readOnly() bool { return t.claim == volumelog.Claim{} }

// openIndex makes the index if it is missing.
func (t *tree) openIndex() (err error) {
	t.db, err = bbolt.Open(filepath.Join(t.dir, indexFile), 0o600, &bbolt.Options{
		Timeout: time.Second, NoSync: true, NoGrowSync: true, NoFreelistSync: true, FreelistType: bbolt.FreelistMapType,
	})
	if err != nil {
		return err
	}
	return t.db.Update(func(tx *bbolt.Tx) error {
		for _, name := range append([][]byte{changedBucket, sealedBucket, progressBucket, condemnedBucket}, storedBuckets...) {
			if _, err := tx.CreateBucketIfNotExists(name); err != nil {
				return err
			}
		}
		return nil
	})
}

// load counts what the index holds, and carries on with the open segment.
func (t *tree) load(x *index) error {
	t.maxBytes = int64(x.get(settingsBucket, maxBytesKey))
	t.entries = int64(x.Bucket(namesBucket).Stats().KeyN)
	for _, id := range x.orphans() {
		t.orphans.add(id)
		t.entries++
	}
	err := x.Bucket(nodesBucket).ForEach(func(_, value []byte) error {
		n, err := decodeNode(value)
		if n.Is(syscall.S_IFREG) {
			t.bytes += n.Size
		}
		return err
	})
	return errors.Join(err, t.loadSegments(x))
}

// close leaves the tree's files as the next hostd needs them.
func (t *tree) close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	t.cache.forget(t.dir)
	if t.open.file != nil {
		t.open.file.Close()
	}
	if t.db == nil {
		return nil
	}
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

// transact commits all that f does or none of it. It needs mu locked.
func (t *tree) transact(f func(*index) error) (*index, error) {
	x := &index{now: time.Now().UnixNano()}
	return x, t.db.Update(func(tx *bbolt.Tx) error {
		x.Tx = tx
		if err := f(x); err != nil {
			return err
		}
		return x.err
	})
}

// update is transact for a change that is a part of the open segment.
func (t *tree) update(f func(*index) error) error {
	if t.ended.Load() {
		return volumelog.ErrFenced
	} else if t.open.bytes >= segmentBytes {
		if err := t.seal(); err != nil {
			return err
		}
	}
	x, err := t.transact(func(x *index) error {
		err := f(x)
		if err == nil && x.added > 0 && t.entries+x.added > t.maxEntries {
			return syscall.ENOSPC
		}
		return err
	})
	if err != nil {
		return err
	}
	t.entries, t.bytes = t.entries+x.added, t.bytes+x.grown
	for _, id := range x.orphaned {
		t.orphans.add(id)
	}
	for _, id := range x.adopted {
		t.orphans.remove(id)
	}
	if x.changed {
		t.noteChange(t.open.position)
	}
	return nil
}

func (t *tree) setLimit(maxBytes int64) error {
	return t.exclusive(func() error {
		if maxBytes == t.maxBytes {
			return nil
		}
		err := t.update(func(x *index) error {
			x.put(settingsBucket, maxBytesKey, number(uint64(maxBytes)))
			return nil
		})
		if err == nil {
			t.maxBytes = maxBytes
		}
		return err
	})
}

// usage leaves out the orphans, whose room is to be had. It needs mu.
func (t *tree) usage(x *index) fileop.Usage {
	u := fileop.Usage{Bytes: t.bytes, MaxBytes: t.maxBytes, Entries: t.entries, MaxEntries: t.maxEntries}
	for _, o := range t.orphans.oldestFirst() {
		n, _ := x.node(o.id) // a file that cannot be measured stays counted
		u.Bytes, u.Entries = u.Bytes-n.Size, u.Entries-1
	}
	return u
}

func removeFile(path string) error {
	if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
