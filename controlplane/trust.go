package controlplane

import (
	"context"
	"crypto/ed25519"
	"fmt"
	"slices"
	"sync"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

// This file keeps whoever has a backup, and so the authority's key, from posing as a member. A certificate counts
// only with an endorsement, whose key follows from the key for secrets, or if its owner was a member before that rule.

// describeNode is served by every node, like the other keyMethods.
const describeNode rpc.Method[rpc.Empty, nodeKey] = keyMethods + "describe"

type nodeKey struct {
	Node   string `json:"node"`
	Digest string `json:"digest"`
}

func (k *keyKeeper) describe(context.Context, rpc.Empty) (nodeKey, error) {
	return nodeKey{k.raft.ID, k.identity.KeyDigest()}, nil
}

// establishTrust starts the rule, unless the cluster has it. Only a leader can. The first release recorded no node's
// key, so every node must answer: one that was left out would be shut out.
func (k *keyKeeper) establishTrust(ctx context.Context) error {
	if k.store.View().Secrets().Trust() != nil {
		return nil
	}
	key, err := k.ring.Current()
	if err != nil {
		return err
	}
	k.membership.Lock()
	defer k.membership.Unlock()
	var mu sync.Mutex
	trust := pki.Trust{Endorser: key.Endorser().Public().(ed25519.PublicKey), NodeKeys: []string{k.identity.KeyDigest()}}
	_, failures := k.askPeers(ctx, func(ctx context.Context, id string, peer rpc.Client) error {
		told, err := describeNode.Call(ctx, peer, rpc.Empty{})
		if err != nil {
			return fmt.Errorf("node %s: %w", id, err)
		} else if told.Node != id {
			return fmt.Errorf("node %s answers at the address of node %s", told.Node, id)
		}
		mu.Lock()
		defer mu.Unlock()
		trust.NodeKeys = append(trust.NodeKeys, told.Digest)
		return nil
	})
	if failures != nil {
		return fmt.Errorf("whoever has a backup can pose as a node until every node runs this release or is removed: %w", failures)
	}
	slices.Sort(trust.NodeKeys)
	return k.raft.Apply(state.SetTrust{Trust: trust})
}

// requireTrust has this node go by the cluster's rule. The node keeps a copy, since its replica is empty or behind
// after a restart.
func (k *keyKeeper) requireTrust() error {
	if trust := k.store.View().Secrets().Trust(); trust != nil {
		return k.identity.Require(trust, raftDir(k.cfg.DataDir))
	}
	return nil
}

// admitUnendorsedHost judges a host that joined under the first release, or before a restore without the key.
func (k *keyKeeper) admitUnendorsedHost(name string) error {
	view := k.store.View()
	switch _, recorded := view.Hosts().Get(name); {
	case recorded:
		return nil
	case view.Unconfirmed() && !view.Secrets().Any():
		return nil // it may have joined after the backup
	case k.raft.Leader().ID == "":
		return rpc.Errorf(rpc.Unavailable, "this node has no leader, and no record of host %s", name)
	}
	return rpc.Errorf(rpc.Conflict, "the cluster has no record of host %s, and has not endorsed it; give it a valid --join-token-file", name)
}
