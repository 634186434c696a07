package store

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// The store's own records, which lie beside its folders.
const (
	// OwnerKey names the record of which cluster owns the store.
	OwnerKey    = "owner.json"
	identityKey = "identity.json"
	probeKey    = "probe"
)

const (
	// collectorVersion is that of an owner record that names a collector. Releases that would delete
	// without heeding the collector refuse it.
	ownerVersion, collectorVersion = 1, 2

	maxRecordBytes = 64 << 10
	recordTimeout  = 10 * time.Second
)

type owner struct {
	Version   int    `json:"version"`
	Cluster   string `json:"cluster"`
	Collector string `json:"collector,omitempty"`
}

// IsRecord reports whether the key is that of one of the store's own records, or of a partial one.
func IsRecord(key string) bool {
	for _, record := range [...]string{OwnerKey, identityKey, probeKey} {
		if key == record || strings.HasPrefix(key, record+".") {
			return true
		}
	}
	return false
}

// Claim makes the cluster the owner of a store that has none, and then does CheckOwner. It returns rpc.Conflict if
// the store has none and ignores the condition of a write.
func (s *Store) Claim(ctx context.Context, cluster string) error {
	s.SetCluster(cluster)
	if err := s.CheckOwner(ctx, cluster); !errors.Is(err, ErrNotFound) {
		return err
	}
	if err := s.writeRecord(ctx, OwnerKey, owner{Version: ownerVersion, Cluster: cluster}, s.backend.create); err != nil {
		return err
	}
	return s.CheckOwner(ctx, cluster)
}

// CheckOwner returns rpc.Conflict if another cluster owns the store, and ErrNotFound if none does.
func (s *Store) CheckOwner(ctx context.Context, cluster string) error {
	_, err := s.readOwner(ctx, cluster)
	return err
}

func (s *Store) readOwner(ctx context.Context, cluster string) (o owner, _ error) {
	switch err := s.readRecord(ctx, OwnerKey, &o); {
	case err != nil:
		return o, err
	case o.Version != ownerVersion && o.Version != collectorVersion:
		return o, rpc.Errorf(rpc.Conflict, "the store %s has format version %d, and this release reads up to version %d", s.url, o.Version, collectorVersion)
	case o.Cluster != cluster:
		return o, rpc.Errorf(rpc.Conflict, "the store %s belongs to cluster %q, not to %q", s.url, o.Cluster, cluster)
	}
	return o, nil
}

// CheckMayDelete asks the store whether this host's cluster may delete or overwrite in it now. It
// returns rpc.Conflict if the cluster may not, and rpc.Unavailable if the store is down or is not
// the cluster's.
func (s *Store) CheckMayDelete(ctx context.Context) error {
	status, err := s.refreshAndCheck(ctx)
	if err == nil && status.Collector != status.Told.Collector {
		return rpc.Errorf(rpc.Conflict, "this cluster may not delete in the store %s: either it was restored from a backup and is not confirmed, or a cluster that was has taken its place", s.url)
	}
	return err
}

// SetCollector makes this host's cluster the only one that may delete in its store.
func (s *Store) SetCollector(ctx context.Context, c hostrpc.ClusterStore) error {
	s.Expect(c)
	if _, err := s.refreshAndCheck(ctx); err != nil {
		return err
	}
	if err := s.writeRecord(ctx, OwnerKey, owner{collectorVersion, s.owner(), c.Collector}, s.backend.put); err != nil {
		return err
	}
	return s.CheckMayDelete(ctx)
}

// readRecord and writeRecord work on any store, whether or not it is the cluster's.
func (s *Store) readRecord(ctx context.Context, key string, record any) error {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	data, err := s.backend.get(ctx, key, maxRecordBytes)
	if err != nil {
		return s.wrap("read", key, err)
	}
	if err := json.Unmarshal(data, record); err != nil {
		return rpc.Errorf(rpc.Damaged, "%s in the store %s is unreadable: %v", key, s.url, err)
	}
	return nil
}

func (s *Store) writeRecord(ctx context.Context, key string, record any, write func(context.Context, string, []byte) error) error {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return s.wrap("write", key, write(ctx, key, append(data, '\n')))
}
