package consensus

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
)

// fsm adapts the store to Raft. After something that it cannot read, it applies nothing more.
type fsm struct {
	store     *state.Store
	archive   Archive
	snapshots raft.SnapshotStore
	// applied is the index of the last command or snapshot in the store.
	applied  atomic.Uint64
	advanced await.Signal
	// saved receives when there is a new snapshot.
	saved chan struct{}
	large largeEntries

	once   sync.Once
	broken chan struct{}
	err    error
}

func (f *fsm) fail(err error) error {
	f.once.Do(func() {
		f.err = err
		close(f.broken)
	})
	return f.err
}

func (f *fsm) failure() error {
	select {
	case <-f.broken:
		return f.err
	default:
		return nil
	}
}

func (f *fsm) Apply(entry *raft.Log) any {
	if err := f.failure(); err != nil {
		return err
	}
	c, err := state.Decode(entry.Data)
	if err != nil {
		return f.fail(fmt.Errorf("apply entry %d of the Raft log: %w", entry.Index, err))
	}
	defer f.large.note(len(entry.Data))
	defer f.advance(entry.Index)
	err = f.store.Apply(c)
	if f.archive.Append(entry.Index, entry.AppendedAt, f.store.View(), f.store.TakeChanges()); err != nil {
		return err
	}
	if _, ok := c.(state.AddBackup); ok {
		return Backup{View: f.store.View(), Term: entry.Term}
	}
	return nil
}

func (f *fsm) advance(index uint64) {
	f.applied.Store(index)
	f.advanced.Raise()
}

func (f *fsm) Snapshot() (raft.FSMSnapshot, error) {
	return archivedSnapshot{snapshot{view: f.store.View(), saved: f.saved}, f.archive}, f.failure()
}

func (f *fsm) Restore(r io.ReadCloser) error {
	defer r.Close()
	if err := f.store.Restore(r); err != nil {
		return f.fail(err)
	}
	// Raft restores only its newest snapshot.
	if saved, err := f.snapshots.List(); err == nil && len(saved) > 0 {
		f.archive.Skip(saved[0].Index, f.store.View())
		f.advance(saved[0].Index)
	}
	await.Nudge(f.saved)
	return nil
}

type snapshot struct {
	view  state.View
	saved chan<- struct{}
}

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if err := s.view.Save(sink); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (s snapshot) Release() { await.Nudge(s.saved) }
