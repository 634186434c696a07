// Package layer holds the immutable layers of drives and memory, and the heads that they are sealed from.
//
// A layer starts local: a head's sparse file or a Writer's packed ones, and its list of extents. Upload writes it to the
// store as packs of chunks and an index. From then on it is read through the cache, and the local files are gone. Its
// extents are the same in both forms.
package layer

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Layer is an open layer. Each holder has a reference, and a local layer is deleted with its last.
type Layer struct {
	lib        *Library
	id         ID
	extents    []Extent
	dataBlocks uint32
	set        *cache.Set
	packed     atomic.Pointer[packed] // nil while the layer is local
	data       []*os.File             // empty if the layer has no local data; closed once it is stored
	places     []place                // as in localMap
	remote     *remote                // nil unless the data is outside the store
	refs       int                    // guarded by lib.mu

	files         sync.Mutex // orders changes to the local files, and is never held over a sync
	saved, synced bool
	lost          error // the kernel failed to write the file back

	uploading chan struct{} // a lock, which guards the rest
	recovered bool          // an earlier process may have finished the upload
	announced bool          // Config.Uploading has been called
	draft     *index
	packsDone []bool
}

// ID returns the layer's name.
func (l *Layer) ID() ID { return l.id }

// Extents returns what the layer defines, in order. The caller must not change it.
func (l *Layer) Extents() []Extent { return l.extents }

// DataBlocks counts the blocks that are not zeros.
func (l *Layer) DataBlocks() uint32 { return l.dataBlocks }

// KeptBlocks is the space that the layer's data takes, which is less once it is compressed.
func (l *Layer) KeptBlocks() int {
	if p := l.packed.Load(); p != nil {
		return int((p.bytes + BlockBytes - 1) / BlockBytes)
	}
	return int(l.dataBlocks)
}

// Stored reports whether the layer is in the store.
func (l *Layer) Stored() bool { return l.packed.Load() != nil }

// Read fills p, which is whole blocks within one data extent, from the given block and Pos on. It
// waits out an outage of the store; see cache.NoWait for not waiting.
func (l *Layer) Read(ctx context.Context, p []byte, block, pos uint32) error {
	if l.remote != nil {
		return l.readRemote(ctx, p, pos)
	}
	if !l.Stored() {
		if err := l.readLocal(p, block); err == nil || !l.Stored() {
			return err
		}
	}
	if l.set.Read(cache.NoWait, l.packed.Load(), p, int64(pos)*BlockBytes) == nil {
		return nil
	}
	return l.readSlowly(ctx, p, pos)
}

func (l *Layer) readSlowly(ctx context.Context, p []byte, pos uint32) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return l.lib.store.Retry(ctx, func(ctx context.Context) error {
		return l.set.Read(ctx, l.packed.Load(), p, int64(pos)*BlockBytes)
	})
}

// Save makes a local layer survive the process. It does not sync.
func (l *Layer) Save() error {
	l.files.Lock()
	defer l.files.Unlock()
	if l.saved || l.Stored() {
		return nil
	}
	m := localMap{bootID: l.lib.bootID, extents: l.extents, files: len(l.data), places: l.places}
	if err := os.WriteFile(l.lib.path(l.id, mapSuffix), m.encode(l.id), 0o600); err != nil {
		return fmt.Errorf("save layer %s: %w", l.id, err)
	}
	l.saved = true
	return nil
}

// Sync makes a saved layer survive a power loss.
func (l *Layer) Sync() error {
	l.files.Lock()
	done := l.synced
	l.files.Unlock()
	if done || l.Stored() {
		return nil
	}
	var err error
	for _, f := range l.data {
		err = l.noteLoss(f.Sync())
	}
	err = errors.Join(err, store.Sync(l.lib.path(l.id, mapSuffix)), store.Sync(l.lib.dir))
	l.files.Lock()
	if err == nil && !l.Stored() {
		err = os.WriteFile(l.lib.path(l.id, syncedSuffix), nil, 0o600)
		l.synced = err == nil
	}
	l.files.Unlock()
	if l.Stored() {
		return nil // the files went away meanwhile
	}
	return errors.Join(err, store.Sync(l.lib.dir))
}

// noteLoss records a failure to write the file back, which the kernel reports only once. It returns the first such failure,
// or nil.
func (l *Layer) noteLoss(err error) error {
	l.files.Lock()
	defer l.files.Unlock()
	if err != nil && !errors.Is(err, fs.ErrClosed) && l.lost == nil {
		l.lost = rpc.Errorf(rpc.Damaged, "the host's disk lost data of layer %s: %v", l.id, err)
		_ = os.Remove(l.lib.path(l.id, mapSuffix)) // so that a restart does not trust the file
	}
	return l.lost
}
