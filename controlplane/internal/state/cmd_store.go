package state

import (
	"slices"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ErrStoreChanged refuses a change that was decided on an earlier record of the store.
var ErrStoreChanged = rpc.Errorf(rpc.Conflict, "the cluster's store has changed meanwhile")

// StoreRecord is what the cluster knows of the store that its hosts share.
type StoreRecord struct {
	hostrpc.ClusterStore
	// RestoredTerm is set from the restore of a backup until an admin confirms it. The restored
	// cluster has led in no earlier term, and the former cluster in no later one.
	RestoredTerm uint64 `json:"restored_term,omitempty"`
}

// StoreRecord returns the zero record until a store is adopted or a backup is restored.
func (v View) StoreRecord() StoreRecord {
	cluster, _ := v.Cluster()
	return cluster.Store
}

// Unconfirmed reports whether the cluster was restored from a backup, and may delete nothing yet.
func (v View) Unconfirmed() bool { return v.StoreRecord().RestoredTerm != 0 }

func (tx *tx) putStoreRecord(r StoreRecord) error {
	cluster, ok := tx.view().Cluster()
	if !ok {
		return rpc.Errorf(rpc.Conflict, "the cluster does not exist yet")
	}
	cluster.Store = r
	clusters.put(tx.txn, cluster)
	return nil
}

// SetStore records the identity and the locations of a store that has the cluster's data.
type SetStore struct {
	// Was is the record on which the leader decided.
	Was       hostrpc.ClusterStore `json:"was,omitzero"`
	ID        string               `json:"id"`
	Locations []string             `json:"locations"`
}

func (c SetStore) apply(tx *tx) error {
	r := tx.view().StoreRecord()
	if !r.Equal(c.Was) {
		return ErrStoreChanged
	}
	r.ID, r.Locations = c.ID, c.Locations
	return tx.putStoreRecord(r)
}

// StartOverInStore is SetStore for a store that lacks the cluster's data. It builds the base
// template again, and fails if the cluster has anything else stored.
type StartOverInStore struct {
	SetStore
	// Collector is what that store names.
	Collector string `json:"collector,omitempty"`
	Base      Build  `json:"base"`
}

func (c StartOverInStore) apply(tx *tx) error {
	if err := c.SetStore.apply(tx); err != nil {
		return err
	}
	if err := tx.view().CheckOnlyBaseIsStored(); err != nil {
		return err
	}
	base, err := tx.view().Templates().Find(SystemTeam, BaseTemplate)
	if err != nil {
		return err
	}
	base.Attempt = c.Base
	tx.activate(base, Build{}, base.TaggedAt)
	r := tx.view().StoreRecord()
	if !tx.view().Unconfirmed() {
		r.Collector = c.Collector
	}
	return tx.putStoreRecord(r)
}

// CheckOnlyBaseIsStored names something that the cluster could not make again in an empty store.
func (v View) CheckOnlyBaseIsStored() error {
	base, _ := v.Templates().Find(SystemTeam, BaseTemplate)
	for sb := range sandboxes.under(v.txn, byID, "") {
		if sb.Phase != Ended && sb.Phase != Warm {
			return rpc.Errorf(rpc.Conflict, "the cluster has sandbox %s", sb.ID)
		}
	}
	for t := range templates.under(v.txn, byID, "") {
		if t.ID != base.ID && len(t.captures()) > 0 {
			return rpc.Errorf(rpc.Conflict, "the cluster has template %q of team %s", t.Name, t.Team)
		}
	}
	if s, ok := snapshots.first(v.txn, byID+"_prefix", ""); ok {
		return rpc.Errorf(rpc.Conflict, "the cluster has snapshot %s", s.ID)
	}
	if vol, ok := volumes.first(v.txn, byName+"_prefix", ""); ok {
		return rpc.Errorf(rpc.Conflict, "the cluster has volume %q of team %s", vol.Name, vol.Team)
	}
	if b, ok := backups.first(v.txn, byID+"_prefix", ""); ok {
		return rpc.Errorf(rpc.Conflict, "the cluster has backup %s", b.ID)
	}
	for c := range v.Captures() {
		if !slices.Contains(base.Active.Captures, c.ID) && !slices.Contains(base.Active.Captures, c.SizeOf) {
			return rpc.Errorf(rpc.Conflict, "the cluster has capture %s, of an image or a build's cache", c.ID)
		}
	}
	return nil
}

// BeginRestore is applied to the state of a backup before a cluster starts from it.
type BeginRestore struct {
	Collector string `json:"collector"`
	Term      uint64 `json:"term"`
}

func (c BeginRestore) apply(tx *tx) error {
	r := tx.view().StoreRecord()
	r.Collector, r.RestoredTerm = c.Collector, c.Term
	return tx.putStoreRecord(r)
}

// ConfirmRestore lets a restored cluster delete. The store names its collector by then.
type ConfirmRestore struct{}

func (ConfirmRestore) apply(tx *tx) error {
	r := tx.view().StoreRecord()
	r.RestoredTerm = 0
	return tx.putStoreRecord(r)
}
