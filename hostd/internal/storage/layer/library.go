package layer

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
)

// The files of a local layer.
const (
	dataSuffix   = ".data"
	mapSuffix    = ".map"
	syncedSuffix = ".synced" // empty; says that the others are on the disk
)

// Config is what a Library needs.
type Config struct {
	// Dir holds heads and local layers.
	Dir   string
	Store *store.Store
	Cache *cache.Cache
	// BootID differs after each boot of the host. Unsynced files of another boot are not trusted.
	BootID string
	Pacer  *Pacer
	Logger *slog.Logger
	// OpenRemote finds the data of a remote layer, given its origin. It must not wait.
	OpenRemote func(origin []byte) (Remote, error)
	// Uploading, unless it is nil, is called once for each layer, before any of it is written to the store.
	Uploading func(id ID, packs int)
}

// Library has one Layer for each ID in use, so that all chains share its index and its chunks.
type Library struct {
	dir        string
	store      *store.Store
	cache      *cache.Cache
	bootID     string
	pacer      *Pacer
	log        *slog.Logger
	packing    chan struct{} // bounds the packs in memory
	wholePacks chan struct{} // bounds those that are being fetched
	pending    atomic.Int64
	tasks      sync.WaitGroup

	openRemote func(origin []byte) (Remote, error)
	uploading  func(id ID, packs int)

	mu     sync.Mutex
	layers map[ID]*Layer
}

// OpenLibrary opens the directory. It returns those of the wanted layers that are whole there, each
// with a reference for the caller, and deletes everything else.
func OpenLibrary(cfg Config, wanted map[ID]bool) (*Library, map[ID]*Layer, error) {
	lib := &Library{
		dir: cfg.Dir, store: cfg.Store, cache: cfg.Cache, bootID: cfg.BootID, pacer: cfg.Pacer, log: cfg.Logger,
		packing:    make(chan struct{}, max(min(runtime.GOMAXPROCS(0), 14), runtime.GOMAXPROCS(0)/2)+2),
		wholePacks: make(chan struct{}, parallelPacks),
		layers:     map[ID]*Layer{}, openRemote: cfg.OpenRemote, uploading: cfg.Uploading,
	}
	if err := os.MkdirAll(lib.dir, 0o700); err != nil {
		return nil, nil, err
	}
	entries, err := os.ReadDir(lib.dir)
	if err != nil {
		return nil, nil, err
	}
	found := map[ID]*Layer{}
	for id := range wanted {
		l, err := lib.recover(id)
		if err != nil {
			lib.Close()
			return nil, nil, fmt.Errorf("recover layer %s: %w", id, err)
		}
		if l != nil {
			found[id] = l
		}
	}
	for _, e := range entries {
		var id ID
		if name, _, _ := strings.Cut(e.Name(), "."); id.UnmarshalText([]byte(name)) == nil && found[id] == nil {
			lib.remove(filepath.Join(lib.dir, e.Name()))
		}
	}
	return lib, found, nil
}

// recover opens a saved layer. It returns nil if the layer is not here, or cannot be trusted.
func (lib *Library) recover(id ID) (*Layer, error) {
	record, err := os.ReadFile(lib.path(id, mapSuffix))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	m, err := decodeMap(id, record)
	if errors.Is(err, ErrVersion) {
		return nil, err // the release that wrote it can still upload it
	} else if err != nil {
		lib.log.Warn("A local layer's map is damaged", "layer", id, "error", err)
		return nil, nil
	}
	_, err = os.Stat(lib.path(id, syncedSuffix))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	synced := err == nil
	if !synced && m.bootID != lib.bootID {
		lib.log.Warn("The host went down before a layer was on its disk", "layer", id)
		return nil, nil
	}
	l, err := lib.openLocal(id, m)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	l.saved, l.synced, l.recovered = true, synced, true
	return lib.register(l), nil
}

// Close closes the layers that still have references, and leaves their files for the next start.
func (lib *Library) Close() {
	lib.tasks.Wait()
	lib.mu.Lock()
	defer lib.mu.Unlock()
	for _, l := range lib.layers {
		closeAll(l.data)
	}
}

// LocalBytes is the size of the sealed data that is not in the store.
func (lib *Library) LocalBytes() int64 { return lib.pending.Load() }

// Pacer returns the pacer of background work.
func (lib *Library) Pacer() *Pacer { return lib.pacer }

// Open returns a reference to a layer that is open already or is in the store.
func (lib *Library) Open(ctx context.Context, id ID) (*Layer, error) {
	lib.mu.Lock()
	l := lib.layers[id]
	if l != nil {
		l.refs++
	}
	lib.mu.Unlock()
	if l != nil {
		return l, nil
	}
	var x *index
	err := lib.store.Retry(ctx, func(ctx context.Context) (err error) {
		x, err = fetchIndex(ctx, lib.store, id)
		return err
	})
	if err != nil {
		return nil, err
	}
	var outside *remote
	if x.origin != nil {
		source, err := lib.openRemote(x.origin)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", id.indexKey(), err)
		}
		outside = newRemote(x, source)
	}
	l = lib.newLayer(id, x.extents, x.dataBlocks)
	l.remote = outside
	l.packed.Store(newPacked(x, l))
	return lib.register(l), nil
}

func (lib *Library) newLayer(id ID, extents []Extent, dataBlocks uint32) *Layer {
	return &Layer{
		lib: lib, id: id, extents: extents, dataBlocks: dataBlocks,
		set:       lib.cache.OpenSet(cache.Key(id), chunkCount(dataBlocks)),
		uploading: make(chan struct{}, 1),
	}
}

// register returns a reference to l, or to the same layer if another caller opened it first.
func (lib *Library) register(l *Layer) *Layer {
	lib.mu.Lock()
	defer lib.mu.Unlock()
	if first := lib.layers[l.id]; first != nil {
		l.set.Close()
		l = first
	} else if lib.layers[l.id] = l; !l.Stored() {
		lib.pending.Add(int64(l.dataBlocks) * BlockBytes)
	}
	l.refs++
	return l
}

// Retain adds a reference to layers that the caller already has one to.
func (lib *Library) Retain(layers ...*Layer) {
	lib.mu.Lock()
	defer lib.mu.Unlock()
	for _, l := range layers {
		l.refs++
	}
}

// Release gives up a reference to each layer.
func (lib *Library) Release(layers ...*Layer) {
	lib.mu.Lock()
	defer lib.mu.Unlock()
	for _, l := range layers {
		if l.refs--; l.refs > 0 {
			continue
		}
		delete(lib.layers, l.id)
		l.set.Close()
		if !l.Stored() {
			lib.pending.Add(-int64(l.dataBlocks) * BlockBytes)
			lib.removeFiles(l.id, l.data)
			lib.tasks.Go(func() { lib.cache.Drop(cache.Key(l.id)) })
		}
	}
}

func (lib *Library) path(id ID, suffix string) string {
	return filepath.Join(lib.dir, id.String()+suffix)
}

// removeFiles deletes a local layer in the background, since freeing a large file takes a while.
func (lib *Library) removeFiles(id ID, data []*os.File) {
	lib.tasks.Go(func() {
		lib.remove(lib.path(id, mapSuffix))
		lib.remove(lib.path(id, syncedSuffix))
		for i := range data {
			lib.remove(lib.path(id, dataFileSuffix(i)))
		}
		closeAll(data)
	})
}

func (lib *Library) remove(name string) {
	if err := os.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		lib.log.Warn("Cannot remove a local layer's file", "error", err)
	}
}
