package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// maxNodes leaves room to replace the nodes of a cluster of five, or even seven, before removing any.
const maxNodes = 9

// enlist is served by the leader to a node that is new, has moved, or has lost touch. The reply is
// the index that the node must reach before it asks for its vote.
const enlist rpc.Method[enlistRequest, uint64] = "/node/v1/enlist"

type enlistRequest struct {
	Address  string `json:"address"`
	Hostname string `json:"hostname"`
	// CaughtUp asks for a vote. A node that got one sooner could stall the cluster while it catches up.
	CaughtUp bool `json:"caught_up,omitempty"`
}

func hostname() string {
	name, _ := os.Hostname()
	return name
}

func ipOf(address string) net.IP {
	host, _, _ := net.SplitHostPort(address)
	return net.ParseIP(host)
}

// checkReach refuses the addresses of two nodes that plainly cannot reach each other.
func checkReach(a, b string) error {
	for _, address := range []string{a, b} {
		if ipOf(address).IsUnspecified() {
			return rpc.Errorf(rpc.Invalid, "other nodes cannot reach a node at %s: give that node --cluster-advertise", address)
		}
	}
	if x, y := ipOf(a), ipOf(b); x != nil && y != nil && x.IsLoopback() != y.IsLoopback() {
		return rpc.Errorf(rpc.Invalid, "nodes at %s and %s cannot reach each other: set --cluster-listen on both", a, b)
	}
	return nil
}

// checkOwnAddress keeps a node that was started with the wrong flags from being elected, and then
// recording an address at which the others would look for their leader in vain.
func (n *node) checkOwnAddress() error {
	for _, m := range n.raft.Members() {
		if err := checkReach(n.raft.Address(), m.Address); m.ID != n.raft.ID && err != nil {
			return err
		}
	}
	return nil
}

// keepPlace sees to it that this node is a voter at its present address, until ctx ends. It fails if
// the node has been removed, or can never be added.
func (n *node) keepPlace(ctx context.Context) error {
	var complained time.Time
	for try := 0; ; try++ {
		led, wait := n.raft.Leader(), time.Minute
		self, _ := n.raft.Member(n.raft.ID)
		if !n.raft.Alone() && (led.ID == "" || !self.Voter || self.Address != n.raft.Address()) {
			peers := slices.Clone(n.cfg.Join)
			for _, m := range n.raft.Members() {
				if m.ID != n.raft.ID {
					peers = append(peers, m.Address)
				}
			}
			if len(peers) == 0 {
				return errors.New("this node has not finished joining its cluster: give it --join")
			}
			if led.ID != "" {
				peers = []string{led.Address}
			}
			switch err := n.enlistAt(ctx, peers[try%len(peers)]); {
			case errors.Is(err, rpc.Denied), errors.Is(err, rpc.Invalid):
				return err
			case errors.Is(err, rpc.Conflict) && time.Since(complained) > time.Minute:
				complained = time.Now()
				n.cfg.Logger.Warn("cannot join the cluster yet", "error", err)
			}
			wait = joinRest / 2
		}
		select {
		case <-led.Changed:
		case <-time.After(wait):
		case <-ctx.Done():
			return nil
		}
	}
}

// enlistAt succeeds only at the leader, but any node will say that this one has been removed.
func (n *node) enlistAt(ctx context.Context, address string) error {
	ctx, cancel := context.WithTimeout(ctx, electionWait)
	defer cancel()
	peer := rpc.Client{HTTP: &http.Client{Transport: asNode{n.peers}}, Base: "https://" + address}
	req := enlistRequest{Address: n.raft.Address(), Hostname: hostname()}
	index, err := enlist.Call(ctx, peer, req)
	if err == nil {
		err = n.raft.AwaitApplied(ctx, index)
	}
	// A voter has the key, unless every node has lost it. Otherwise replacing nodes could lose it.
	if err == nil {
		if err = n.keys.fetch(ctx); errors.Is(err, errKeyLost) {
			err = nil
		}
	}
	if req.CaughtUp = true; err == nil {
		_, err = enlist.Call(ctx, peer, req)
	}
	return err
}

type asNode struct{ http.RoundTripper }

func (t asNode) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set(headerCaller, callerNode)
	return t.RoundTripper.RoundTrip(r)
}

func (n *node) enlist(ctx context.Context, req enlistRequest) (uint64, error) {
	n.membership.Lock()
	defer n.membership.Unlock()
	id := callerOf(ctx)
	if err := n.checkEnlistment(id, req.Address); err != nil {
		return 0, err
	}
	if known, ok := n.store.View().Members().Node(id); !ok || known.Hostname != req.Hostname {
		if err := n.recordNode(id, req.Hostname); err != nil {
			return 0, err
		}
	}
	was, _ := n.raft.Member(id)
	if m := (consensus.Member{ID: id, Address: req.Address, Voter: was.Voter || req.CaughtUp}); m != was {
		if err := n.raft.Add(m); err != nil {
			return 0, err
		}
		n.cfg.Logger.Info("node joined", "node", id, "address", m.Address, "voter", m.Voter)
	}
	return n.raft.Applied(), nil
}

func (n *node) recordNode(id, hostname string) error {
	return n.raft.Apply(state.PutNode{Node: state.Node{ID: id, Team: state.SystemTeam, Hostname: hostname, JoinedAt: time.Now().UTC()}})
}

func (n *node) checkEnlistment(id, address string) error {
	if n.store.View().Members().Removed(id) {
		return rpc.Errorf(rpc.Denied, "node %s was removed from the cluster", id)
	}
	if _, _, err := net.SplitHostPort(address); err != nil {
		return rpc.Errorf(rpc.Invalid, "the node's address: %v", err)
	}
	if err := checkReach(address, n.raft.Address()); err != nil {
		return err
	}
	others := slices.DeleteFunc(n.raft.Members(), func(m consensus.Member) bool { return m.ID == id })
	for _, m := range others {
		if m.Address == address {
			return rpc.Errorf(rpc.Conflict, "node %s has the address %s; if it is dead, run `warren cluster remove %[1]s`", m.ID, address)
		}
	}
	if len(others) >= maxNodes {
		return rpc.Errorf(rpc.Conflict, "the cluster has its limit of %d nodes", maxNodes)
	}
	return nil
}

// Nodes implements api.Cluster.
func (n *node) Nodes(ctx context.Context) []client.Node {
	var nodes []client.Node
	reachable, view := n.raft.Reachable(ctx), n.store.View()
	for _, m := range n.raft.Members() {
		record, _ := view.Members().Node(m.ID)
		w := client.Node{ID: m.ID, Hostname: record.Hostname, Address: m.Address, Role: client.NodeJoining, Reachable: reachable[m.ID], JoinedAt: record.JoinedAt}
		if m.ID == n.raft.ID {
			w.Role = client.NodeLeader
		} else if m.Voter {
			w.Role = client.NodeFollower
		}
		nodes = append(nodes, w)
	}
	return nodes
}

// RemoveNode implements api.Cluster. A leader that is to go hands over first, and then returns
// errNoLeader, so that the caller asks its successor.
func (n *node) RemoveNode(ctx context.Context, id string) error {
	n.membership.Lock()
	defer n.membership.Unlock()
	_, isMember := n.raft.Member(id)
	if _, recorded := n.store.View().Members().Node(id); !recorded && !isMember {
		return rpc.Errorf(rpc.NotFound, "node %.200q was not found", id)
	}
	staying, up := n.votersBesides(ctx, id)
	switch {
	case staying == 0:
		return rpc.Errorf(rpc.Conflict, "node %s is the cluster's last", id)
	case 2*len(up) <= staying:
		return rpc.Errorf(rpc.Conflict, "without node %s only %d of %d nodes would be up, which is no majority; remove the dead ones first", id, len(up), staying)
	case id == n.raft.ID:
		if err := n.raft.HandOver(up[0]); err != nil {
			n.cfg.Logger.Warn("cannot hand over the leadership", "to", up[0].ID, "error", err)
		}
		return errNoLeader
	}
	if err := n.checkRecordsCopied(ctx); err != nil {
		return err
	}
	// In this order, a failure between the two never leaves a voter that cannot speak.
	if err := n.raft.Remove(id); err != nil {
		return err
	}
	if err := n.raft.Apply(state.RemoveMember{ID: id, At: time.Now().UTC()}); err != nil {
		return fmt.Errorf("revoke the certificate of node %s: %w", id, err)
	}
	n.cfg.Logger.Info("node removed", "node", id)
	return nil
}

// votersBesides counts the voters other than one, and lists those of them that answer this leader.
func (n *node) votersBesides(ctx context.Context, id string) (count int, up []consensus.Member) {
	reachable := n.raft.Reachable(ctx)
	for _, m := range n.raft.Members() {
		if m.Voter && m.ID != id {
			if count++; reachable[m.ID] {
				up = append(up, m)
			}
		}
	}
	return count, up
}

// stepAside spares the cluster an election when its leader shuts down. The requests that other nodes
// have passed on get until drain ends to finish first.
func (n *node) stepAside(drain context.Context) {
	idle := make(chan struct{})
	go func() { // close waits for the same requests
		n.requests.Lock()
		defer n.requests.Unlock()
		close(idle)
	}()
	select {
	case <-idle:
	case <-drain.Done():
	}
	if _, up := n.votersBesides(context.WithoutCancel(drain), n.raft.ID); len(up) > 0 {
		_ = n.raft.HandOver(up[0]) // or else there is an election
	}
}

func (n *node) listNodes(context.Context, rpc.Empty) (list hostrpc.NodeList, _ error) {
	for _, m := range n.raft.Members() {
		if m.Voter && !ipOf(m.Address).IsUnspecified() {
			list.Addresses = append(list.Addresses, m.Address)
		}
	}
	view := n.store.View()
	list.Trust, list.HasSecrets = view.Secrets().Trust(), view.Secrets().Any()
	for r := range view.Members().Removals() {
		if r.Node {
			list.Removed = append(list.Removed, r.ID)
		}
	}
	return list, nil
}
