package storage

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/diskroom"
	"github.com/warren-vm/warren/hostd/internal/storage/fusefs"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/linked"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

type server struct {
	cfg        Config
	dir        string
	fs         *fusefs.FS
	devices    *deviceMaker
	pacer      layer.Pacer
	registries *linked.Registries

	calls       sync.RWMutex // shared by calls, so that close waits for them
	closed      bool
	configuring sync.Mutex
	storage     atomic.Pointer[storage] // nil until Configure
	refusal     atomic.Pointer[error]   // the outcome of the last Configure

	mu      sync.Mutex
	slots   map[string]*slot
	version uint64
	changes await.Signal // with each version
}

// storage is what Configure opens.
type storage struct {
	cfg        storageapi.Config
	store      *store.Store
	cache      *cache.Cache
	registries *linked.Registries
	disk       *diskroom.Governor
	// sharesDisk says that the store is a directory on the file system that disk governs.
	sharesDisk bool
	*capture.Manager
	// stopWatching ends watchStore, and waits for it.
	stopWatching func()
}

func newServer(cfg Config) *server {
	return &server{
		cfg: cfg, dir: filepath.Join(cfg.DataDir, "volumes"), slots: map[string]*slot{}, registries: linked.New(cfg.Logger),
		// Start from the time, so that a watcher does not mistake a new process's versions for the old one's.
		version: uint64(time.Now().UnixMicro()),
	}
}

func (s *server) close() error {
	s.calls.Lock()
	defer s.calls.Unlock()
	s.closed = true
	err := s.fs.Close()
	var closing sync.WaitGroup
	for _, slot := range s.slots {
		closing.Go(slot.close)
	}
	closing.Wait()
	if st := s.storage.Load(); st != nil {
		st.disk.Close()
		st.stopWatching()
		st.Close()
		err = errors.Join(err, st.cache.Close())
	}
	return err
}

func (s *server) configure(ctx context.Context, cfg storageapi.Config) (err error) {
	s.configuring.Lock()
	defer s.configuring.Unlock()
	defer func() { s.refusal.Store(new(err)) }()
	cfg.Store = strings.TrimRight(cfg.Store, "/")
	if st := s.storage.Load(); st != nil {
		if st.cfg.Store != cfg.Store || st.cfg.ClusterID != cfg.ClusterID {
			return rpc.Errorf(rpc.Conflict, "the storage server has the store %s of cluster %q; restart it to change either", st.cfg.Store, st.cfg.ClusterID)
		}
		if st.cfg.CacheBytes != cfg.CacheBytes {
			s.cfg.Logger.Warn("The cache keeps its size until the storage server restarts", "bytes", st.cfg.CacheBytes)
		}
		return nil
	}
	if cfg.ClusterID == "" || len(cfg.ClusterID) > 256 {
		return rpc.Errorf(rpc.Invalid, "the cluster's ID must be 1 to 256 bytes")
	}
	if cfg.CacheBytes < cache.MinBytes {
		return rpc.Errorf(rpc.Invalid, "the cache's size is %d bytes, and must be at least 1 MiB", cfg.CacheBytes)
	}
	bootID, err := os.ReadFile(bootIDFile)
	if err != nil {
		return fmt.Errorf("identify this boot: %w", err)
	}
	st := &storage{cfg: cfg, registries: s.registries}
	if st.store, err = store.Open(ctx, cfg.Store, s.cfg.OutageLimit); err != nil {
		return err
	}
	if err := s.claim(ctx, st); err != nil {
		return err
	}
	if st.sharesDisk, err = st.store.SharesFileSystem(ctx, s.dir); err != nil {
		return err
	}
	if st.cache, err = cache.Open(filepath.Join(s.dir, "cache"), cfg.CacheBytes); err != nil {
		return err
	}
	st.Manager, err = capture.Open(capture.Config{
		Dir: s.dir, Store: st.store, Cluster: cfg.ClusterID, Cache: st.cache,
		BootID: strings.TrimSpace(string(bootID)), Pacer: &s.pacer, Logger: s.cfg.Logger, Changed: s.changed,
		OpenRemote: s.registries.Open,
	})
	if err != nil {
		return errors.Join(err, st.cache.Close())
	}
	if err := st.governDisk(s); err != nil {
		st.Close()
		return errors.Join(err, st.cache.Close())
	}
	watching, stop := context.WithCancel(context.WithoutCancel(ctx))
	var watcher sync.WaitGroup
	watcher.Go(func() { s.watchStore(watching, st.store) })
	st.stopWatching = func() { stop(); watcher.Wait() }
	s.storage.Store(st)
	return nil
}

func (s *server) changed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version++
	s.changes.Raise()
}

func (s *server) watch(ctx context.Context, st *storage, req storageapi.WatchRequest) (storageapi.Status, error) {
	s.mu.Lock()
	version, changes := s.version, s.changes.Next()
	s.mu.Unlock()
	if version == req.Version {
		select {
		case <-changes:
		case <-ctx.Done():
			return storageapi.Status{}, ctx.Err()
		}
	}
	s.mu.Lock()
	status := storageapi.Status{Version: s.version, Slots: make([]storageapi.SlotStatus, 0, len(s.slots))}
	for name, slot := range s.slots {
		entry := storageapi.SlotStatus{Slot: storageapi.Slot{Name: name}}
		if err := slot.dir.Fault(); err != nil {
			entry.Fault, entry.Damaged = err.Error(), errors.Is(err, rpc.Damaged)
		}
		status.Slots = append(status.Slots, entry)
	}
	s.mu.Unlock()
	slices.SortFunc(status.Slots, func(a, b storageapi.SlotStatus) int { return strings.Compare(a.Name, b.Name) })
	status.Captures, status.Stats, status.Store = st.Held(), st.stats(), st.storeStatus()
	return status, nil
}

func (st *storage) stats() storageapi.Stats {
	stats := storageapi.Stats{
		FetchedBytes: st.store.FetchedBytes() + st.registries.FetchedBytes(), UploadedBytes: st.store.UploadedBytes(),
		CacheBytes: st.cache.Bytes(), PendingBytes: st.PendingBytes(), Goroutines: runtime.NumGoroutine(), Disk: st.disk.Status(),
	}
	stats.RunningMerges, stats.Merges = st.Pool().Merges()
	return stats
}

func (s *server) addSlot(req storageapi.AddSlotRequest) error {
	if req.Name == "" || len(req.Name) > 64 || strings.Trim(req.Name, "abcdefghijklmnopqrstuvwxyz0123456789-") != "" {
		return rpc.Errorf(rpc.Invalid, "slot name %.80q is not 1 to 64 lower-case letters, digits and hyphens", req.Name)
	}
	devices, err := s.devices.forSlot(req.Block)
	if err != nil {
		return err
	}
	s.mu.Lock()
	exists := s.slots[req.Name] != nil
	if !exists {
		s.slots[req.Name] = newSlot(req.Name, s.fs.AddDir(req.Name, req.UID, s.changed), devices)
	}
	s.mu.Unlock()
	if exists {
		devices.close()
		return rpc.Errorf(rpc.Conflict, "slot %s exists", req.Name)
	}
	return nil
}

func (s *server) removeSlot(name string) {
	s.mu.Lock()
	slot := s.slots[name]
	s.mu.Unlock()
	if slot == nil {
		return
	}
	slot.close()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.slots[name] == slot {
		delete(s.slots, name)
	}
}

// withSlot calls f with a slot locked.
func (s *server) withSlot(name string, f func(*slot) error) error {
	s.pacer.Foreground()
	s.mu.Lock()
	slot := s.slots[name]
	s.mu.Unlock()
	if slot != nil {
		slot.mu.Lock()
		defer slot.mu.Unlock()
	}
	if slot == nil || slot.closed {
		return rpc.Errorf(rpc.NotFound, "there is no slot %.80q", name)
	}
	return f(slot)
}
