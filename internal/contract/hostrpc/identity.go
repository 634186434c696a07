package hostrpc

import (
	"fmt"
	"slices"
	"strings"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods by which the control plane finds out which hosts have the cluster's store.
const (
	// SetClusterStore tells a host what Raft records. From then on the host takes any other store
	// for one that is down: it writes nothing there, and calls nothing missing or durable.
	SetClusterStore rpc.Method[ClusterStore, rpc.Empty] = "/host/v1/set-cluster-store"
	// FindMissing names those of the captures whose manifests are not in the host's store.
	FindMissing rpc.Method[CaptureList, CaptureList] = "/host/v1/find-missing"
	// IdentifyStore returns the identity of the host's store, which it first gives one if it has none.
	IdentifyStore rpc.Method[rpc.Empty, string] = "/host/v1/identify-store"
	// PutProbe writes an empty object of that name. TakeProbe deletes it, and says whether it was
	// there. Called on two hosts, they tell two ways to one store from a store and its copy.
	PutProbe  rpc.Method[string, rpc.Empty] = "/host/v1/put-probe"
	TakeProbe rpc.Method[string, bool]      = "/host/v1/take-probe"
	// SetCollector writes a ClusterStore's Collector into the store, which ends the right of every
	// other cluster to delete there.
	SetCollector rpc.Method[ClusterStore, rpc.Empty] = "/host/v1/set-collector"
)

// ClusterStore is what a cluster knows of its store.
type ClusterStore struct {
	// ID is the store's identity. It is empty until the cluster has adopted a store.
	ID string `json:"id,omitempty"`
	// Locations are the ways to the store that have been checked. A copy has the same ID.
	Locations []string `json:"locations,omitempty"`
	// Collector is new with each restore of a backup, and empty before the first. A cluster may
	// delete only in a store that names its collector.
	Collector string `json:"collector,omitempty"`
}

// Equal reports whether both say the same.
func (c ClusterStore) Equal(other ClusterStore) bool {
	return c.ID == other.ID && c.Collector == other.Collector && slices.Equal(c.Locations, other.Locations)
}

// StoreStatus is what a host last saw of its store. An outage leaves it as it was. It is zero if the
// storage server is down, or is of a release that does not say.
type StoreStatus struct {
	// Location is the store's directory, or its URL with any endpoint.
	Location string `json:"location,omitempty"`
	// ID and Collector are what the store says. Either may be empty.
	ID        string `json:"id,omitempty"`
	Collector string `json:"collector,omitempty"`
	// Problem says that the store's owner record is gone, unreadable or another cluster's.
	Problem string `json:"problem,omitempty"`
	// Full says that the store has little room, or has just refused a write for lack of it.
	Full bool `json:"full,omitempty"`
	// Told is what SetClusterStore last said.
	Told ClusterStore `json:"told,omitzero"`
}

// Mismatch says why this is not the cluster's store. It is empty if nothing says so.
func (s StoreStatus) Mismatch(want ClusterStore) string {
	known := strings.Join(want.Locations, " or ")
	switch {
	case s.Problem != "":
		return s.Problem
	case want.ID != "" && s.ID == "":
		return fmt.Sprintf("the store %s is not the cluster's: it has no identity, and the cluster's, which hosts have reached as %s, has %s", s.Location, known, want.ID)
	case want.ID != "" && s.ID != want.ID:
		return fmt.Sprintf("the store %s is not the cluster's: it has the identity %s, and the cluster's, which hosts have reached as %s, has %s", s.Location, s.ID, known, want.ID)
	case len(want.Locations) > 0 && !slices.Contains(want.Locations, s.Location):
		return fmt.Sprintf("the store %s has not been found to be the cluster's, which hosts have reached as %s", s.Location, known)
	}
	return ""
}
