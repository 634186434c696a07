package consensus

import (
	"fmt"

	"github.com/hashicorp/raft"
)

const (
	// snapshotBytesPerEntry spaces the snapshots of a large state, each of which takes seconds of CPU and
	// gigabytes of writes. Replaying one entry takes about as long as loading that much of a snapshot.
	snapshotBytesPerEntry = 4096
	// trimBatch bounds the entries that one transaction trims from the log, since no commit can go on meanwhile.
	trimBatch = 4096
)

// paceSnapshots makes the number of entries between snapshots follow the size of the last one. The log
// keeps as many behind a snapshot, so that a follower that was busy loading one does not need the next.
func (n *Node) paceSnapshots() error {
	saved, err := n.fsm.snapshots.List()
	if err != nil || len(saved) == 0 {
		return nil // the pace stays as it is, and Raft has logged any error
	}
	entries, least, config := uint64(saved[0].Size/snapshotBytesPerEntry), raft.DefaultConfig(), n.raft.ReloadableConfig()
	config.SnapshotThreshold, config.TrailingLogs = max(least.SnapshotThreshold, entries), max(least.TrailingLogs, entries)
	if err := n.raft.ReloadConfig(config); err != nil {
		return fmt.Errorf("space Raft's snapshots: %w", err)
	}
	return nil
}

// trimmedInBatches is a log whose beginning is trimmed in several transactions.
type trimmedInBatches struct{ raft.LogStore }

// DeleteRange removes the end of the log in one transaction, because a crash between two would leave a gap.
func (log trimmedInBatches) DeleteRange(first, last uint64) error {
	oldest, err := log.FirstIndex()
	if err != nil {
		return err
	}
	newest, err := log.LastIndex()
	if err != nil {
		return err
	}
	for trims := first == oldest && last < newest; trims && first+trimBatch <= last; first += trimBatch {
		if err := log.LogStore.DeleteRange(first, first+trimBatch-1); err != nil {
			return err
		}
	}
	return log.LogStore.DeleteRange(first, last)
}
