package store

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/warren-vm/warren/internal/rpc"
)

// OwnerKey names the record of which cluster owns the store.
const OwnerKey = "owner.json"

const (
	ownerVersion  = 1
	maxOwnerBytes = 64 << 10
	ownerTimeout  = 10 * time.Second
)

type owner struct {
	Version int    `json:"version"`
	Cluster string `json:"cluster"`
}

// Claim makes the cluster the owner of a store that has none, and then does CheckOwner.
func (s *Store) Claim(ctx context.Context, cluster string) error {
	ctx, cancel := context.WithTimeout(ctx, ownerTimeout)
	defer cancel()
	if err := s.CheckOwner(ctx, cluster); !errors.Is(err, ErrNotFound) {
		return err
	}
	record, err := json.Marshal(owner{Version: ownerVersion, Cluster: cluster})
	if err != nil {
		return err
	}
	if err := s.backend.create(ctx, append(record, '\n')); err != nil {
		return s.wrap("write", OwnerKey, err)
	}
	return s.CheckOwner(ctx, cluster)
}

// CheckOwner returns rpc.Conflict if another cluster owns the store, and ErrNotFound if none does.
func (s *Store) CheckOwner(ctx context.Context, cluster string) error {
	ctx, cancel := context.WithTimeout(ctx, ownerTimeout)
	defer cancel()
	data, err := s.Get(ctx, OwnerKey, maxOwnerBytes)
	if err != nil {
		return err
	}
	var o owner
	switch err := json.Unmarshal(data, &o); {
	case err != nil:
		return rpc.Errorf(rpc.Damaged, "%s in the store %s is unreadable: %v", OwnerKey, s.url, err)
	case o.Version != ownerVersion:
		return rpc.Errorf(rpc.Conflict, "the store %s has format version %d, and this release reads version %d", s.url, o.Version, ownerVersion)
	case o.Cluster != cluster:
		return rpc.Errorf(rpc.Conflict, "the store %s belongs to cluster %q, not to %q", s.url, o.Cluster, cluster)
	}
	s.cluster.Store(&cluster)
	return nil
}

// CheckMayDelete asks the store whether this host's cluster may delete or overwrite in it now. It
// returns rpc.Conflict if the cluster may not. It follows a Claim or a CheckOwner that succeeded.
func (s *Store) CheckMayDelete(ctx context.Context) error {
	cluster := s.cluster.Load()
	if cluster == nil {
		return rpc.Errorf(rpc.Conflict, "the store %s has not been claimed", s.url)
	}
	return s.CheckOwner(ctx, *cluster)
}
