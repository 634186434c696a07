package consensus

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// probeRest spaces the heartbeats to a member that fails them.
const probeRest = 50 * time.Millisecond

// Confirm returns nil if this node was the leader at some instant during the call. A leader's
// replica holds every command that any leader has acknowledged, so a read that follows is
// linearizable. Unlike Barrier it writes nothing, and concurrent callers share their heartbeats.
//
// Raft's VerifyLeader does not serve: it counts members that have no vote, and replies to heartbeats
// that were sent before the call.
func (n *Node) Confirm(ctx context.Context) error {
	t := n.term.Load()
	if t == nil {
		return ErrNotLeader
	}
	ticket := t.newTicket()
	for {
		answered := t.answered.next()
		if !t.current() {
			return ErrNotLeader
		}
		if t.hasMajority(ticket) {
			return nil
		}
		select {
		case <-answered:
		case <-t.ctx.Done():
			return ErrNotLeader
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Reachable returns the members that answer this leader within a heartbeat's timeout, itself included.
func (n *Node) Reachable(ctx context.Context) map[string]bool {
	t := n.term.Load()
	if t == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*heartbeatTimeout)
	defer cancel()
	for ticket := t.newTicket(); ; {
		answered, members, reachable := t.answered.next(), n.Members(), map[string]bool{}
		for _, m := range members {
			if t.hasAnswered(m, ticket) {
				reachable[m.ID] = true
			}
		}
		if len(reachable) == len(members) || ctx.Err() != nil {
			return reachable
		}
		select {
		case <-answered:
		case <-ctx.Done():
		}
	}
}

// term holds what the other members have said in one term of this node's leadership.
type term struct {
	ctx      context.Context
	node     *Node
	number   uint64
	answered signal

	mu      sync.Mutex
	tickets uint64
	probes  map[string]*probe
}

type probe struct {
	busy bool
	// covered is the last ticket that was given out before a heartbeat that the member accepted.
	covered uint64
}

func newTerm(ctx context.Context, n *Node, number uint64) *term {
	return &term{ctx: ctx, node: n, number: number, probes: map[string]*probe{}}
}

func (t *term) current() bool {
	return t.node.raft.State() == raft.Leader && t.node.raft.CurrentTerm() == t.number
}

func (t *term) newTicket() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.tickets++
	return t.tickets
}

func (t *term) hasMajority(ticket uint64) bool {
	var voters, votes int
	for _, m := range t.node.Members() {
		if m.Voter {
			if voters++; t.hasAnswered(m, ticket) {
				votes++
			}
		}
	}
	return 2*votes > voters
}

// hasAnswered reports whether the member has accepted this leader since the ticket was given out.
// If not, it sees to it that the member is being asked.
func (t *term) hasAnswered(m Member, ticket uint64) bool {
	if m.ID == t.node.ID {
		return true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.probes[m.ID]
	if p == nil {
		p = &probe{}
		t.probes[m.ID] = p
	}
	if p.covered < ticket && !p.busy {
		p.busy = true
		go t.ask(m, p, t.tickets) // ends with the transport's timeout at the latest
	}
	return p.covered >= ticket
}

func (t *term) ask(m Member, p *probe, ticket uint64) {
	n := t.node
	self := n.transport.EncodePeer(raft.ServerID(n.ID), n.transport.LocalAddr())
	heartbeat := raft.AppendEntriesRequest{
		RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(n.ID), Addr: self},
		Term:      t.number,
	}
	var reply raft.AppendEntriesResponse
	accepted := t.current() && n.transport.AppendEntries(raft.ServerID(m.ID), raft.ServerAddress(m.Address), &heartbeat, &reply) == nil && reply.Success
	if !accepted {
		time.Sleep(probeRest)
	}
	t.mu.Lock()
	if p.busy = false; accepted {
		p.covered = ticket
	}
	t.mu.Unlock()
	t.answered.raise()
}

// Applied returns the index of the last command in this node's replica.
func (n *Node) Applied() uint64 { return n.fsm.applied.Load() }

// AwaitApplied returns once the replica holds the command at an index that Applied gave on the leader.
func (n *Node) AwaitApplied(ctx context.Context, index uint64) error {
	for {
		advanced := n.fsm.advanced.next()
		if n.Applied() >= index {
			return nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
