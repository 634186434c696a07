package consensus

import (
	"context"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/internal/await"
)

// probeRetryDelay spaces the heartbeats that one call sends to a member that keeps failing them.
const probeRetryDelay = 50 * time.Millisecond

// roundInterval spaces the heartbeats that unhurried callers ask for.
const roundInterval = 20 * time.Millisecond

type unhurriedKey struct{}

// Unhurried lets Confirm wait a moment for others that can share its heartbeats. It is for hosts'
// reports, which in a large fleet would otherwise keep the nodes busy with heartbeats.
func Unhurried(ctx context.Context) context.Context {
	return context.WithValue(ctx, unhurriedKey{}, true)
}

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
	return t.confirm(ctx)
}

func (t *term) confirm(ctx context.Context) error {
	ticket := t.newTicket()
	if ctx.Value(unhurriedKey{}) != nil && len(t.members()) > 1 && !await.Sleep(ctx, t.untilNextRound()) {
		return ctx.Err()
	}
	for {
		answered := t.answered.Next()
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
		answered, members, reachable := t.answered.Next(), n.Members(), map[string]bool{}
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
	ctx     context.Context
	self    string
	members func() []Member
	// current reports whether the term goes on, and heartbeat whether a member accepts it.
	current   func() bool
	heartbeat func(Member) bool
	answered  await.Signal

	mu      sync.Mutex
	tickets uint64
	probes  map[string]*probe
	// round is when unhurried callers last asked for heartbeats, or next will.
	round time.Time
}

type probe struct {
	busy bool
	// covered is the last ticket that was given out before a heartbeat that the member accepted.
	covered uint64
	// failures counts the heartbeats that have failed in a row.
	failures int
	// Tickets up to resting have had their try, and rest before the next.
	resting uint64
}

func newTerm(ctx context.Context, n *Node, number uint64) *term {
	current := func() bool { return n.raft.State() == raft.Leader && n.raft.CurrentTerm() == number }
	return &term{
		ctx: ctx, self: n.ID, members: n.Members, current: current, probes: map[string]*probe{},
		heartbeat: func(m Member) bool { return current() && n.heartbeat(m, number) },
	}
}

func (n *Node) heartbeat(to Member, term uint64) (accepted bool) {
	self := n.transport.EncodePeer(raft.ServerID(n.ID), n.transport.LocalAddr())
	request := raft.AppendEntriesRequest{
		RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte(n.ID), Addr: self},
		Term:      term,
	}
	var reply raft.AppendEntriesResponse
	return n.transport.AppendEntries(raft.ServerID(to.ID), raft.ServerAddress(to.Address), &request, &reply) == nil && reply.Success
}

func (t *term) newTicket() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.tickets++
	return t.tickets
}

func (t *term) untilNextRound() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	if since := time.Since(t.round); since > 0 {
		t.round = time.Now().Add(max(0, roundInterval-since))
	}
	return time.Until(t.round)
}

func (t *term) hasMajority(ticket uint64) bool {
	var voters, votes int
	for _, m := range t.members() {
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
	if m.ID == t.self {
		return true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.probes[m.ID]
	if p == nil {
		p = &probe{}
		t.probes[m.ID] = p
	}
	if max(p.covered, p.resting) < ticket && !p.busy {
		p.busy = true
		go t.ask(m, p, t.tickets) // ends with the transport's timeout at the latest
	}
	return p.covered >= ticket
}

// ask sends one heartbeat. A failure never delays a call that came after it was sent, which may need
// this very member. Nor do the first few in a row: each pooled connection to a member that has
// restarted fails once.
func (t *term) ask(m Member, p *probe, ticket uint64) {
	accepted := t.heartbeat(m)
	defer t.answered.Raise()
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.busy = false; accepted {
		p.covered, p.failures = ticket, 0
	} else if p.failures++; p.failures > pooledConnections {
		if p.resting == 0 {
			time.AfterFunc(probeRetryDelay, func() { t.endRest(p) })
		}
		p.resting = ticket
	}
}

func (t *term) endRest(p *probe) {
	t.mu.Lock()
	p.resting = 0
	t.mu.Unlock()
	t.answered.Raise()
}

// Applied returns the index of the last command in this node's replica.
func (n *Node) Applied() uint64 { return n.fsm.applied.Load() }

// AwaitApplied returns once the replica holds the command at an index that Applied gave on the leader.
func (n *Node) AwaitApplied(ctx context.Context, index uint64) error {
	for {
		advanced := n.fsm.advanced.Next()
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
