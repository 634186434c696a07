package capture

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/collection/ledger"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// keepLedgerFor is how long a ledger stays in memory without a call. A leader makes a pass at least every 10 minutes.
const keepLedgerFor = time.Hour

// OpenLedger serves hostrpc.OpenLedger.
func (mgr *Manager) OpenLedger(ctx context.Context, session string) (hostrpc.OpenLedgerReply, error) {
	return mgr.Sweeper.Open(ctx, ledgerStore{mgr, mgr.cfg.Store}, session)
}

// Sweep serves hostrpc.Sweep. All that nothing refers to also leaves this host's cache, without a grace period.
func (mgr *Manager) Sweep(ctx context.Context, req hostrpc.SweepRequest) (hostrpc.SweepResult, error) {
	cached := mgr.cfg.Cache.Keys()
	mgr.mu.Lock()
	mgr.newCollection("").addTo(&req.Pins)
	mgr.condemned = map[string]bool{}
	began := time.Now()
	mgr.mu.Unlock()
	return mgr.Sweeper.Sweep(ctx, req, func(needed ledger.Needed) {
		mgr.mu.Lock()
		for id, lc := range mgr.loaded {
			if lc.used.Before(began) && !needed.Capture(id) {
				mgr.unload(id)
			}
		}
		mgr.mu.Unlock()
		for _, key := range cached {
			if !needed.Layer(ledger.LayerID(key)) {
				mgr.cfg.Cache.Drop(key)
			}
		}
	})
}

// ledgerStore implements ledger.Store.
type ledgerStore struct {
	manager *Manager
	store   *store.Store
}

func (s ledgerStore) Collector(ctx context.Context) (string, error) {
	err := s.store.Persist(ctx, func() error { return s.store.CheckMayDelete(ctx) })
	return s.store.Status().Told.Collector, err
}

func (s ledgerStore) Manifest(ctx context.Context, id string) (hostrpc.ManifestSummary, error) {
	m, err := s.manager.fetchManifest(ctx, id)
	if err != nil {
		return hostrpc.ManifestSummary{}, err
	}
	return m.summary(), nil
}

func (s ledgerStore) LayerObjects(ctx context.Context, id ledger.LayerID) (objects []store.Object, _ error) {
	err := s.store.Persist(ctx, func() (err error) {
		objects, err = s.manager.lib.Objects(ctx, layer.ID(id))
		return err
	})
	return objects, err
}

func (s ledgerStore) Walk(ctx context.Context, folder string, visit func([]store.Object)) error {
	return s.store.Walk(ctx, folder, func(page []store.Object) {
		if folder == "" {
			page = slices.DeleteFunc(page, func(o store.Object) bool { return !o.Partial() || !store.IsRecord(o.Key) })
		}
		visit(page)
	})
}

func (s ledgerStore) Get(ctx context.Context, key string, maxBytes int64) (data []byte, _ error) {
	err := s.store.Persist(ctx, func() (err error) {
		data, err = s.store.Get(ctx, key, maxBytes)
		return err
	})
	return data, err
}

// Put does not wait for room in a full store, where only the next sweep can make any.
func (s ledgerStore) Put(ctx context.Context, key string, data []byte) error {
	if _, err := s.Collector(ctx); err != nil {
		return err
	}
	return s.store.Persist(ctx, func() error {
		err := s.store.Put(ctx, key, data)
		if err != nil && s.store.Status().Full {
			return errors.New(err.Error())
		}
		return err
	})
}

// Delete also makes this host refuse to open the captures, since it may still have their manifests in memory.
func (s ledgerStore) Delete(ctx context.Context, objects []store.Object) error {
	mgr := s.manager
	mgr.mu.Lock()
	for _, o := range objects {
		if id, ok := strings.CutPrefix(o.Key, folder); ok && !o.Partial() {
			mgr.condemned[id] = true
			mgr.unload(id)
		}
	}
	mgr.mu.Unlock()
	for batch := range slices.Chunk(objects, store.DeleteBatch) {
		if err := s.store.Persist(ctx, func() error { return s.store.Delete(ctx, batch) }); err != nil {
			if errors.Is(err, rpc.Conflict) { // another cluster has taken over, and may open these
				mgr.mu.Lock()
				clear(mgr.condemned)
				mgr.mu.Unlock()
			}
			return err
		}
	}
	return nil
}
