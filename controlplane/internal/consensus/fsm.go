package consensus

import (
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

// fsm adapts the store to Raft. After something that it cannot read, it applies nothing more.
type fsm struct {
	store *state.Store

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
	return f.store.Apply(c)
}

func (f *fsm) Snapshot() (raft.FSMSnapshot, error) {
	return snapshot{f.store.View()}, f.failure()
}

func (f *fsm) Restore(r io.ReadCloser) error {
	defer r.Close()
	if err := f.store.Restore(r); err != nil {
		return f.fail(err)
	}
	return nil
}

type snapshot struct {
	view state.View
}

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if err := s.view.Save(sink); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (snapshot) Release() {}
