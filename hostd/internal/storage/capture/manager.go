// Package capture records captures on this host, uploads them, opens them, and collects what nothing refers to.
//
// The store is written from the leaves up (packs, index, manifest) and deleted from the root down, so a manifest that is
// there has all its layers, wherever a process dies.
package capture

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// A held capture's manifest is a file named by its ID, with one of these endings.
const (
	pendingSuffix = ".pending"
	durableSuffix = ".durable"
	partialSuffix = ".tmp"
)

// Config is what a Manager needs.
type Config struct {
	// Dir holds the folders "captures" and "layers".
	Dir     string
	Store   *store.Store
	Cluster string
	Cache   *cache.Cache
	BootID  string
	Pacer   *layer.Pacer
	Logger  *slog.Logger
	// OpenRemote is layer.Config's field of that name.
	OpenRemote func(origin []byte) (layer.Remote, error)
	// Changed is called when Held would give a new answer.
	Changed func()
}

// Manager holds this host's captures. It is safe for concurrent use.
type Manager struct {
	// Sweeper has a ledger while this host is the sweeper.
	Sweeper ledger.Sweeper

	cfg  Config
	dir  string
	lib  *layer.Library
	pool *layered.Pool

	ctx     context.Context
	cancel  context.CancelFunc
	work    sync.WaitGroup
	uploads chan struct{}
	stall   atomic.Pointer[stall]

	mu         sync.Mutex
	held       map[string]*hold
	committing map[string]bool
	loaded     map[string]*loadedCapture
	pins       map[*Pin]bool
	collection *collection
	condemned  map[string]bool // the captures that the last sweep has deleted
	written    written

	workingSets map[layer.ID]*WorkingSet
}

// Open recovers the captures that an earlier process held, and resumes their uploads.
func Open(cfg Config) (*Manager, error) {
	mgr := &Manager{
		cfg: cfg, dir: filepath.Join(cfg.Dir, "captures"), uploads: make(chan struct{}, parallelUploads),
		held: map[string]*hold{}, committing: map[string]bool{}, loaded: map[string]*loadedCapture{}, pins: map[*Pin]bool{},
		workingSets: map[layer.ID]*WorkingSet{},
	}
	if err := mgr.readHolds(); err != nil {
		return nil, fmt.Errorf("recover the held captures: %w", err)
	}
	wanted := map[layer.ID]bool{}
	for _, h := range mgr.held {
		for _, id := range h.layerIDs() {
			if !h.durable {
				wanted[id] = true
			}
		}
	}
	lib, local, err := layer.OpenLibrary(layer.Config{
		Dir: filepath.Join(cfg.Dir, "layers"), Store: cfg.Store, Cache: cfg.Cache,
		BootID: cfg.BootID, Pacer: cfg.Pacer, Logger: cfg.Logger, OpenRemote: cfg.OpenRemote, Uploading: mgr.noteLayerUpload,
	}, wanted)
	if err != nil {
		return nil, err
	}
	mgr.lib, mgr.pool = lib, layered.NewPool(lib, cfg.Logger)
	mgr.ctx, mgr.cancel = context.WithCancel(context.Background())
	for _, h := range mgr.held {
		if h.durable {
			continue
		}
		for _, id := range h.layerIDs() {
			if l := local[id]; l != nil {
				h.local = append(h.local, l)
			}
		}
		lib.Retain(h.local...)
		mgr.startUpload(h)
	}
	for _, l := range local {
		lib.Release(l)
	}
	mgr.work.Go(mgr.expire)
	return mgr, nil
}

func (mgr *Manager) readHolds() error {
	if err := os.MkdirAll(mgr.dir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(mgr.dir)
	if err != nil {
		return err
	}
	for _, e := range entries {
		name, suffix := filepath.Join(mgr.dir, e.Name()), filepath.Ext(e.Name())
		switch id := strings.TrimSuffix(e.Name(), suffix); suffix {
		case partialSuffix:
			if err := os.Remove(name); err != nil {
				return err
			}
		case pendingSuffix, durableSuffix:
			h := &hold{id: id, recovered: true, durable: suffix == durableSuffix}
			if h.encoded, err = os.ReadFile(name); err != nil {
				return err
			}
			if h.manifest, err = decodeManifest(id, h.encoded); errors.Is(err, layer.ErrVersion) {
				return err // going on would delete its layers
			} else if err != nil {
				mgr.cfg.Logger.Warn("A held capture's manifest is damaged", "capture", id, "error", err)
			}
			mgr.held[id] = h
		}
	}
	return nil
}

// Close stops the uploads, and syncs what they had not finished. All stacks and files must have been released.
func (mgr *Manager) Close() {
	mgr.mu.Lock()
	mgr.cancel()
	mgr.mu.Unlock()
	mgr.work.Wait()
	mgr.mu.Lock()
	for id := range mgr.loaded {
		mgr.unload(id)
	}
	mgr.mu.Unlock()
	mgr.pool.Close()
	mgr.lib.Close()
}

// Pool returns the pool whose stacks Commit accepts.
func (mgr *Manager) Pool() *layered.Pool { return mgr.pool }

// Library returns the library of the layers in those stacks.
func (mgr *Manager) Library() *layer.Library { return mgr.lib }

// PendingBytes is the size, before compression, of the sealed data that is only on this host.
func (mgr *Manager) PendingBytes() int64 { return mgr.lib.LocalBytes() }

// Held lists the captures that were committed here and are not forgotten.
func (mgr *Manager) Held() []hostrpc.CaptureStatus {
	mgr.mu.Lock()
	list := make([]hostrpc.CaptureStatus, 0, len(mgr.held))
	for id, h := range mgr.held {
		list = append(list, hostrpc.CaptureStatus{ID: id, Durable: h.durable})
	}
	mgr.mu.Unlock()
	slices.SortFunc(list, func(a, b hostrpc.CaptureStatus) int { return strings.Compare(a.ID, b.ID) })
	return list
}

func (mgr *Manager) path(id, suffix string) string { return filepath.Join(mgr.dir, id+suffix) }
