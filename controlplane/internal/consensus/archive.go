package consensus

import (
	"fmt"
	"time"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

// Archive keeps on disk what commands leave beside the state. archive.Archive describes the methods.
type Archive interface {
	// Open is called once the node's directory is locked, and before the rest.
	Open() error
	Append(index uint64, at time.Time, view state.View, changes state.Changes)
	Skip(index uint64, view state.View)
	Sync(index uint64)
	LogBytes() int64
}

// archivedSnapshot syncs the archive first, since the snapshot lets Raft drop the commands that it was made from.
type archivedSnapshot struct {
	raft.FSMSnapshot
	archive Archive
}

func (s archivedSnapshot) Persist(sink raft.SnapshotSink) error {
	// The index can be that of an entry that is no command, and only the sink's name tells it.
	var term, index uint64
	if _, err := fmt.Sscanf(sink.ID(), "%d-%d-", &term, &index); err != nil {
		return fmt.Errorf("read the index of snapshot %s: %w", sink.ID(), err)
	}
	s.archive.Sync(index)
	return s.FSMSnapshot.Persist(sink)
}
