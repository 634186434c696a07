package state

import (
	"iter"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/pki"
)

// Node is a node of the control plane. Its address and its vote are in Raft's own configuration.
type Node struct {
	ID       string    `json:"id"`
	Team     string    `json:"team"`
	Hostname string    `json:"hostname"`
	JoinedAt time.Time `json:"joined_at"`
}

// Removal says that the certificate of a node or a host no longer counts.
type Removal struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	// Node says that hosts must be told.
	Node bool      `json:"node,omitempty"`
	At   time.Time `json:"at"`
}

// JoinToken admits nodes or hosts for a while. It is known only by its hash.
type JoinToken struct {
	Hash      string    `json:"hash"`
	Team      string    `json:"team"`
	Role      string    `json:"role"`
	CreatedAt time.Time `json:"created_at,omitzero"`
	// ExpiresAt is zero if the token was revoked.
	ExpiresAt time.Time `json:"expires_at"`
}

// ID is what pki.TokenID gives for the token.
func (t JoinToken) ID() string { return t.Hash[:min(len(t.Hash), pki.TokenIDLength)] }

// TokensLimited is an entry of Cluster.JoinTokenHashes that is no hash. It says that the tokens before
// it have been recorded as JoinTokens, which is what makes a token valid.
const TokensLimited = "limited"

var (
	nodes      = table[Node]{name: "node", id: func(n *Node) string { return n.ID }}
	removals   = table[Removal]{name: "removal", id: func(r *Removal) string { return r.ID }}
	joinTokens = table[JoinToken]{name: "join_token", id: func(t *JoinToken) string { return t.Hash }}
)

// Node returns one node.
func (v MemberView) Node(id string) (Node, bool) { return nodes.first(v.txn, byID, id) }

// Nodes yields all nodes.
func (v MemberView) Nodes() iter.Seq[Node] { return nodes.under(v.txn, byID, "") }

// Removed reports whether the node or host was removed.
func (v MemberView) Removed(id string) bool { return removals.has(v.txn, byID, id) }

// Removals yields the removals of nodes and hosts.
func (v MemberView) Removals() iter.Seq[Removal] { return removals.under(v.txn, byID, "") }

// JoinToken returns the token with that hash. It may have expired.
func (v MemberView) JoinToken(hash string) (JoinToken, bool) {
	return joinTokens.first(v.txn, byID, hash)
}

// JoinTokens yields the tokens that are valid at the given time.
func (v MemberView) JoinTokens(at time.Time) iter.Seq[JoinToken] {
	return func(yield func(JoinToken) bool) {
		for t := range joinTokens.under(v.txn, byID, "") {
			if t.ExpiresAt.After(at) && !yield(t) {
				return
			}
		}
	}
}

// EndlessJoinTokens returns the hashes of the tokens that an earlier release made without an expiry,
// and that have not been given one.
func (v MemberView) EndlessJoinTokens() []string {
	cluster, _ := View(v).Cluster()
	for i, hash := range slices.Backward(cluster.JoinTokenHashes) {
		if hash == TokensLimited {
			return cluster.JoinTokenHashes[i+1:]
		}
	}
	return cluster.JoinTokenHashes
}

// PutNode records a node. One that is known keeps its time of joining.
type PutNode struct {
	Node Node `json:"node"`
}

func (c PutNode) apply(tx *tx) error {
	if old, ok := tx.view().Members().Node(c.Node.ID); ok {
		c.Node.JoinedAt = old.JoinedAt
	}
	nodes.put(tx.txn, c.Node)
	return nil
}

// RemoveMember ends the validity of a node's or a host's certificate for good, and forgets a node.
type RemoveMember struct {
	ID string    `json:"id"`
	At time.Time `json:"at"`
}

func (c RemoveMember) apply(tx *tx) error {
	n, isNode := tx.view().Members().Node(c.ID)
	if isNode {
		nodes.delete(tx.txn, n)
	}
	if !tx.view().Members().Removed(c.ID) {
		removals.put(tx.txn, Removal{ID: c.ID, Team: SystemTeam, Node: isNode, At: c.At})
	}
	return nil
}

// PutJoinToken records a token, and forgets those that have expired.
type PutJoinToken struct {
	Token JoinToken `json:"token"`
	At    time.Time `json:"at"`
}

func (c PutJoinToken) apply(tx *tx) error {
	for _, t := range slices.Collect(joinTokens.under(tx.txn, byID, "")) {
		if t.ExpiresAt.Before(c.At) {
			joinTokens.delete(tx.txn, t)
		}
	}
	joinTokens.put(tx.txn, c.Token)
	return nil
}

// SetHostAddress records where a host serves, so that every node's gateway can reach it.
type SetHostAddress struct {
	ID      string `json:"id"`
	Address string `json:"address"`
}

func (c SetHostAddress) apply(tx *tx) error {
	h, ok := tx.view().Hosts().Get(c.ID)
	if !ok {
		return notFound("host", c.ID)
	}
	h.Address = c.Address
	hosts.put(tx.txn, h)
	return nil
}
