package state

import (
	"slices"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// InitCluster is a cluster's first command.
type InitCluster struct {
	Cluster Cluster  `json:"cluster"`
	Base    Template `json:"base"`
}

func (c InitCluster) apply(tx *tx) error {
	if _, ok := tx.view().Cluster(); ok {
		return rpc.Errorf(rpc.Conflict, "the cluster exists already")
	}
	clusters.put(tx.txn, c.Cluster)
	tx.putTemplate(c.Base)
	return nil
}

// AddJoinToken records a token that admits hosts.
type AddJoinToken struct {
	Hash string `json:"hash"`
}

func (c AddJoinToken) apply(tx *tx) error {
	cluster, ok := tx.view().Cluster()
	if !ok {
		return rpc.Errorf(rpc.Conflict, "the cluster does not exist yet")
	}
	cluster.JoinTokenHashes = append(slices.Clone(cluster.JoinTokenHashes), c.Hash)
	clusters.put(tx.txn, cluster)
	return nil
}

// AddHost records a host, before any work is placed on it.
type AddHost struct {
	Host Host `json:"host"`
}

func (c AddHost) apply(tx *tx) error {
	if _, ok := tx.view().Hosts().Get(c.Host.ID); !ok {
		hosts.put(tx.txn, c.Host)
	}
	return nil
}
