package store

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const identityVersion = 1

// identity is a store's random ID, which only copies of the store share. It is written once.
type identity struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
}

// knownStatus is what the control plane has said about the store, and what this host last read from it.
type knownStatus struct {
	mu      sync.Mutex
	cluster string
	status  hostrpc.StoreStatus
	// refreshedAt is when the Refresh that gave status began.
	refreshedAt time.Time
	// refusedAt is when the store last refused a write for lack of room.
	refusedAt time.Time
}

// SetCluster says whose store this should be. Claim does so too.
func (s *Store) SetCluster(cluster string) {
	s.known.mu.Lock()
	defer s.known.mu.Unlock()
	s.known.cluster = cluster
}

func (s *Store) owner() string {
	s.known.mu.Lock()
	defer s.known.mu.Unlock()
	return s.known.cluster
}

// Expect says which store is the cluster's. If this is another, it behaves as in an outage.
func (s *Store) Expect(c hostrpc.ClusterStore) {
	s.known.mu.Lock()
	defer s.known.mu.Unlock()
	s.known.status.Told = c
}

// Status is the outcome of the last Refresh that the store answered.
func (s *Store) Status() hostrpc.StoreStatus {
	s.known.mu.Lock()
	defer s.known.mu.Unlock()
	status := s.known.status
	status.Full = status.Full || time.Since(s.known.refusedAt) < fullFor
	return status
}

// Refresh reads the store's records, and updates Status. It fails only if the store does not answer.
func (s *Store) Refresh(ctx context.Context) error {
	began, seen := time.Now(), hostrpc.StoreStatus{Location: s.backend.location()}
	var id identity
	o, err := s.readOwner(ctx, s.owner())
	if errors.Is(err, ErrNotFound) {
		err = fmt.Errorf("the store %s has lost its %s: it is not mounted, or was emptied", s.url, OwnerKey)
	} else if err == nil {
		if err = s.readRecord(ctx, identityKey, &id); errors.Is(err, ErrNotFound) {
			err = nil
		}
	}
	if errors.Is(err, rpc.Unavailable) {
		return err
	} else if err != nil {
		seen.Problem = err.Error()
	}
	seen.ID, seen.Collector, seen.Full = id.ID, o.Collector, s.backend.nearlyFull(ctx)
	s.known.mu.Lock()
	defer s.known.mu.Unlock()
	if !began.Before(s.known.refreshedAt) {
		seen.Told = s.known.status.Told
		s.known.status, s.known.refreshedAt = seen, began
	}
	return nil
}

// Mismatch returns rpc.Unavailable if the last Refresh found that this is not the cluster's store.
func (s *Store) Mismatch() error { return mismatch(s.Status()) }

func mismatch(status hostrpc.StoreStatus) error {
	if why := status.Mismatch(status.Told); why != "" {
		return rpc.Errorf(rpc.Unavailable, "%s", why)
	}
	return nil
}

// refreshAndCheck is Refresh and then Mismatch.
func (s *Store) refreshAndCheck(ctx context.Context) (hostrpc.StoreStatus, error) {
	if err := s.Refresh(ctx); err != nil {
		return hostrpc.StoreStatus{}, err
	}
	status := s.Status()
	return status, mismatch(status)
}

// CheckAgain is Mismatch, but refreshes before it fails, in case the store is back.
func (s *Store) CheckAgain(ctx context.Context) (err error) {
	if s.Mismatch() != nil {
		_, err = s.refreshAndCheck(ctx)
	}
	return err
}

// checkIdentity makes sure, with one small read, that the store has not been emptied or exchanged since the last Refresh.
func (s *Store) checkIdentity(ctx context.Context) error {
	var id identity
	if status := s.Status(); mismatch(status) == nil {
		if status.Told.ID == "" {
			return nil
		}
		if err := s.readRecord(ctx, identityKey, &id); err == nil && id.ID == status.Told.ID {
			return nil
		}
	}
	_, err := s.refreshAndCheck(ctx)
	return err
}

// Identify returns the store's identity, and first gives it one if it has none.
func (s *Store) Identify(ctx context.Context) (string, error) {
	if err := s.Claim(ctx, s.owner()); err != nil {
		return "", err
	}
	var id identity
	err := s.readRecord(ctx, identityKey, &id)
	if errors.Is(err, ErrNotFound) {
		// Another host may win, so the identity is what the store has afterwards.
		if err = s.writeRecord(ctx, identityKey, identity{identityVersion, strings.ToLower(rand.Text())}, s.backend.create); err == nil {
			err = s.readRecord(ctx, identityKey, &id)
		}
	}
	if err != nil {
		return "", err
	}
	if id.ID == "" {
		return "", rpc.Errorf(rpc.Damaged, "%s in the store %s holds no identity", identityKey, s.url)
	}
	return id.ID, s.Refresh(ctx)
}

// probe names a probe as a partial object, so that collection deletes one that is left behind.
func probe(name string) (key string, _ error) {
	if name == "" || len(name) > 128 || strings.ContainsAny(name, "/.") {
		return "", rpc.Errorf(rpc.Invalid, "%.80q is not the name of a probe", name)
	}
	return probeKey + "." + name + partialSuffix, nil
}

// PutProbe serves hostrpc.PutProbe.
func (s *Store) PutProbe(ctx context.Context, name string) error {
	key, err := probe(name)
	if err != nil {
		return err
	}
	return s.writeRecord(ctx, key, rpc.Empty{}, s.backend.put)
}

// TakeProbe serves hostrpc.TakeProbe.
func (s *Store) TakeProbe(ctx context.Context, name string) (found bool, _ error) {
	key, err := probe(name)
	if err != nil {
		return false, err
	}
	if err := s.readRecord(ctx, key, new(rpc.Empty)); errors.Is(err, ErrNotFound) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	return true, s.wrap("delete", key, s.backend.remove(ctx, key))
}
