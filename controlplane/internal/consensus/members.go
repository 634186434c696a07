package consensus

import (
	"time"

	"github.com/hashicorp/raft"
)

// Member is a node in Raft's configuration.
type Member struct {
	ID string
	// Address is that of its cluster listener.
	Address string
	// Voter is false while the member catches up with the log.
	Voter bool
}

// Address returns the one at which the other members reach this node.
func (n *Node) Address() string { return string(n.transport.LocalAddr()) }

// Members returns the latest configuration that this node has, in the order of joining.
func (n *Node) Members() []Member {
	servers := n.raft.GetConfiguration().Configuration().Servers
	members := make([]Member, len(servers))
	for i, s := range servers {
		members[i] = Member{ID: string(s.ID), Address: string(s.Address), Voter: s.Suffrage == raft.Voter}
	}
	return members
}

// Member returns one of Members.
func (n *Node) Member(id string) (Member, bool) {
	for _, m := range n.Members() {
		if m.ID == id {
			return m, true
		}
	}
	return Member{}, false
}

// Alone reports whether this node is the cluster's only member.
func (n *Node) Alone() bool {
	members := n.Members()
	return len(members) == 1 && members[0].ID == n.ID
}

func (n *Node) nameAt(address string) string {
	for _, m := range n.Members() {
		if m.Address == address {
			return m.ID
		}
	}
	return ""
}

// Add adds a member, changes its address or gives it a vote. It never takes a vote away.
func (n *Node) Add(m Member) error {
	add := n.raft.AddNonvoter
	if m.Voter {
		add = n.raft.AddVoter
	}
	return outcome(add(raft.ServerID(m.ID), raft.ServerAddress(m.Address), 0, enqueueTimeout))
}

// Remove takes a member out of the configuration.
func (n *Node) Remove(id string) error {
	return outcome(n.raft.RemoveServer(raft.ServerID(id), 0, enqueueTimeout))
}

// HandOver makes another voter the leader, without the wait for an election.
func (n *Node) HandOver(to Member) error {
	return n.raft.LeadershipTransferToServer(raft.ServerID(to.ID), raft.ServerAddress(to.Address)).Error()
}

// Leadership is what a node believes about who leads.
type Leadership struct {
	// Member is zero if the node knows of no leader.
	Member
	Since time.Time
	// Changed is closed when the belief changes.
	Changed <-chan struct{}
}

// Leader returns this node's belief. Only Confirm makes it knowledge.
func (n *Node) Leader() Leadership {
	l := Leadership{Changed: n.leaderChanged.Next()}
	address, id := n.raft.LeaderWithID()
	l.ID, l.Address, l.Since = string(id), string(address), *n.changedAt.Load()
	return l
}

func (n *Node) watchLeader() {
	n.changedAt.Store(new(time.Now()))
	// Raft calls the filter itself, so no channel is needed and no change is dropped.
	n.raft.RegisterObserver(raft.NewObserver(nil, false, func(o *raft.Observation) bool {
		if _, ok := o.Data.(raft.LeaderObservation); ok {
			n.changedAt.Store(new(time.Now()))
			n.leaderChanged.Raise()
		}
		return false
	}))
}
