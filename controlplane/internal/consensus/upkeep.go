package consensus

import (
	"errors"

	"github.com/hashicorp/raft"
)

// Term returns the latest term that this node has seen.
func (n *Node) Term() uint64 { return n.raft.CurrentTerm() }

// Compact writes a snapshot of this node's replica and trims its log, as Raft does every few minutes.
func (n *Node) Compact() error {
	if err := n.raft.Snapshot().Error(); !errors.Is(err, raft.ErrNothingNewToSnapshot) {
		return err
	}
	return nil
}
