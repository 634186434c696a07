package storage

import (
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"reflect"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/jsonfile"
)

const (
	// refreshInterval is how often the server checks that its store is still the cluster's. Writes, and reads of missing
	// objects, also check.
	refreshInterval = 5 * time.Second
	// noticeInterval is how soon watchers hear of a change that any of those checks has found.
	noticeInterval = 250 * time.Millisecond
)

// claimRecord says which store this host has used, and what it was last told of the cluster's.
type claimRecord struct {
	Version int                  `json:"version"`
	Cluster string               `json:"cluster"`
	Store   string               `json:"store"`
	Told    hostrpc.ClusterStore `json:"told,omitzero"`
}

func (s *server) claimFile() string { return filepath.Join(s.dir, "store.json") }

func (s *server) saveClaim(cfg storageapi.Config, told hostrpc.ClusterStore) error {
	return jsonfile.Write(s.claimFile(), claimRecord{Version: 1, Cluster: cfg.ClusterID, Store: cfg.Store, Told: told}, 0o600)
}

// claim makes the cluster the store's owner, unless this host has used the store before. If a store that it has used is now
// empty, like a share that is not mounted, the server starts and treats it as down.
func (s *server) claim(ctx context.Context, st *storage) error {
	var last claimRecord
	if jsonfile.Read(s.claimFile(), &last) != nil || last.Cluster != st.cfg.ClusterID {
		last = claimRecord{}
	}
	if last.Store == st.cfg.Store {
		st.store.SetCluster(st.cfg.ClusterID)
		if err := st.store.CheckOwner(ctx, st.cfg.ClusterID); err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
	} else if err := s.claimAnother(ctx, st, &last); err != nil {
		return err
	}
	st.store.Expect(last.Told)
	return st.store.Refresh(ctx)
}

// claimAnother is claim for a store other than the last.
func (s *server) claimAnother(ctx context.Context, st *storage, last *claimRecord) error {
	if err := st.store.Claim(ctx, st.cfg.ClusterID); err != nil {
		return err
	}
	if last.Store != "" {
		if err := capture.MarkAllPending(s.dir); err != nil {
			return err
		}
		if len(last.Told.Locations) == 0 { // nothing is uploaded until the control plane has judged the new store
			last.Told.Locations = []string{last.Store}
		}
	}
	return s.saveClaim(st.cfg, last.Told)
}

// watchStore refreshes the store's status until ctx ends, and tells watchers when it changes.
func (s *server) watchStore(ctx context.Context, st *store.Store) {
	for announced, refreshed := st.Status(), time.Now(); await.Sleep(ctx, noticeInterval); {
		if time.Since(refreshed) >= refreshInterval {
			_ = st.Refresh(ctx) // an outage changes nothing
			refreshed = time.Now()
		}
		status := st.Status()
		if reflect.DeepEqual(status, announced) {
			continue
		}
		if why := status.Mismatch(status.Told); why != "" && why != announced.Mismatch(announced.Told) {
			s.cfg.Logger.Warn("This host takes no work", "reason", why)
		}
		announced = status
		s.changed()
	}
}

// storeStatus returns the store's status. A store on the host's own disk also counts as full while that disk is too full
// for new sandboxes.
func (st *storage) storeStatus() hostrpc.StoreStatus {
	status := st.store.Status()
	status.Full = status.Full || st.sharesDisk && st.disk.Status().Level >= storageapi.DiskRefusing
	return status
}

// WaitDurable is Manager.WaitDurable, but also fails if the store is not the cluster's.
func (st *storage) WaitDurable(ctx context.Context, id string) error {
	if err := st.Manager.WaitDurable(ctx, id); err != nil {
		return err
	}
	return st.store.CheckAgain(ctx)
}

func (s *server) identityRoutes(mux *http.ServeMux) {
	command(s, mux, hostrpc.SetClusterStore, func(ctx context.Context, st *storage, told hostrpc.ClusterStore) error {
		defer s.changed()
		s.configuring.Lock()
		st.store.Expect(told)
		err := s.saveClaim(st.cfg, told)
		s.configuring.Unlock()
		_ = st.store.CheckAgain(ctx) // the next report has the outcome
		return err
	})
	query(s, mux, hostrpc.FindMissing, func(ctx context.Context, st *storage, req hostrpc.CaptureList) (hostrpc.CaptureList, error) {
		missing, err := st.FindMissing(ctx, req.Captures)
		return hostrpc.CaptureList{Captures: missing}, err
	})
	query(s, mux, hostrpc.IdentifyStore, func(ctx context.Context, st *storage, _ rpc.Empty) (string, error) {
		return st.store.Identify(ctx)
	})
	command(s, mux, hostrpc.PutProbe, func(ctx context.Context, st *storage, name string) error {
		return st.store.PutProbe(ctx, name)
	})
	query(s, mux, hostrpc.TakeProbe, func(ctx context.Context, st *storage, name string) (bool, error) {
		return st.store.TakeProbe(ctx, name)
	})
	command(s, mux, hostrpc.SetCollector, func(ctx context.Context, st *storage, c hostrpc.ClusterStore) error {
		defer s.changed()
		return st.store.SetCollector(ctx, c)
	})
	storageapi.DescribeStore.Handle(mux, func(ctx context.Context, _ rpc.Empty) (hostrpc.StoreStatus, error) {
		if st := s.storage.Load(); st != nil {
			err := st.store.Refresh(ctx)
			return st.storeStatus(), err
		}
		if err := s.refusal.Load(); err != nil && *err != nil {
			return hostrpc.StoreStatus{}, *err
		}
		return hostrpc.StoreStatus{}, rpc.Errorf(rpc.NotFound, "hostd has not named a store yet")
	})
}
