// Package volume serves persistent volumes to guests' mounts and to E2B's content API, and keeps
// them in the store.
//
// Names, links, owners, modes and the places of files' bytes are records in an index. So nothing that
// a guest chooses ever becomes a path, a link, a device or a mode on the host. Written bytes are
// appended to the open segment. That is then sealed with the records that changed, and goes to the
// store through package volumelog.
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

// What a volume's directory holds, besides a file for each segment that is on the host.
const (
	indexFile = "index.db"
	// stampFile names the boot and the claim that the other files belong to.
	stampFile = "stamp"
)

const (
	// maxEntries bounds a volume's names.
	maxEntries = 1_000_000
	// listPage is how many entries are read at a time.
	listPage = 512
)

var errClosed = rpc.Errorf(rpc.Unavailable, "the volume is being closed on this host")

// volume is an open volume. An error for the guest is a bare syscall.Errno; any other error is the host's.
type volume struct {
	dir, legacyDir string
	log            volumelog.Log
	// claim is zero if the volume is a copy that can only be read.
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
	// tidied is the position up to which the volume needs no more tidying.
	tidied atomic.Uint64
}

func (v *volume) readOnly() bool { return v.claim == volumelog.Claim{} }

// openIndex makes the index if it is missing.
func (v *volume) openIndex() (err error) {
	v.db, err = bbolt.Open(filepath.Join(v.dir, indexFile), 0o600, &bbolt.Options{
		Timeout: time.Second, NoSync: true, NoGrowSync: true, NoFreelistSync: true, FreelistType: bbolt.FreelistMapType,
	})
	if err != nil {
		return err
	}
	return v.db.Update(func(tx *bbolt.Tx) error {
		for _, name := range append([][]byte{changedBucket, sealedBucket, progressBucket, condemnedBucket}, storedBuckets...) {
			if _, err := tx.CreateBucketIfNotExists(name); err != nil {
				return err
			}
		}
		return nil
	})
}

// load counts what the index holds, and carries on with the open segment.
func (v *volume) load(x *index) error {
	v.maxBytes = int64(x.get(settingsBucket, maxBytesKey))
	v.entries = int64(x.Bucket(namesBucket).Stats().KeyN)
	for _, id := range x.orphans() {
		v.orphans.add(id)
		v.entries++
	}
	err := x.Bucket(nodesBucket).ForEach(func(_, value []byte) error {
		n, err := decodeNode(value)
		if n.Is(syscall.S_IFREG) {
			v.bytes += n.Size
		}
		return err
	})
	return errors.Join(err, v.loadSegments(x))
}

// close leaves the volume's files as the next hostd needs them.
func (v *volume) close() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.closed = true
	v.cache.forget(v.dir)
	if v.open.file != nil {
		v.open.file.Close()
	}
	if v.db == nil {
		return nil
	}
	return v.db.Close()
}

// view calls f with the index, while nothing changes.
func (v *volume) view(f func(*index) error) error {
	v.mu.RLock()
	defer v.mu.RUnlock()
	if v.closed {
		return errClosed
	}
	return v.read(f)
}

// exclusive calls f while nothing else uses the volume.
func (v *volume) exclusive(f func() error) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.closed {
		return errClosed
	}
	return f()
}

// read calls f with the index. The caller holds mu.
func (v *volume) read(f func(*index) error) error {
	return v.db.View(func(tx *bbolt.Tx) error { return f(&index{Tx: tx}) })
}

// transact commits all that f does or none of it. The caller holds mu for writing.
func (v *volume) transact(f func(*index) error) (*index, error) {
	x := &index{now: time.Now().UnixNano()}
	return x, v.db.Update(func(tx *bbolt.Tx) error {
		x.Tx = tx
		if err := f(x); err != nil {
			return err
		}
		return x.err
	})
}

// update is transact for a change that is a part of the open segment.
func (v *volume) update(f func(*index) error) error {
	if v.ended.Load() {
		return volumelog.ErrFenced
	} else if v.open.bytes >= segmentBytes {
		if err := v.seal(); err != nil {
			return err
		}
	}
	x, err := v.transact(func(x *index) error {
		err := f(x)
		if err == nil && x.added > 0 && v.entries+x.added > v.maxEntries {
			return syscall.ENOSPC
		}
		return err
	})
	if err != nil {
		return err
	}
	v.entries, v.bytes = v.entries+x.added, v.bytes+x.grown
	for _, id := range x.orphaned {
		v.orphans.add(id)
	}
	for _, id := range x.adopted {
		v.orphans.remove(id)
	}
	if x.changed {
		v.noteChange(v.open.position)
	}
	return nil
}

func (v *volume) setLimit(maxBytes int64) error {
	return v.exclusive(func() error {
		if maxBytes == v.maxBytes {
			return nil
		}
		err := v.update(func(x *index) error {
			x.put(settingsBucket, maxBytesKey, number(uint64(maxBytes)))
			return nil
		})
		if err == nil {
			v.maxBytes = maxBytes
		}
		return err
	})
}

// usage measures the volume without its orphans, which can be purged for room. The caller holds mu.
func (v *volume) usage(x *index) fileop.Usage {
	u := fileop.Usage{Bytes: v.bytes, MaxBytes: v.maxBytes, Entries: v.entries, MaxEntries: v.maxEntries}
	for _, o := range v.orphans.oldestFirst() {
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
