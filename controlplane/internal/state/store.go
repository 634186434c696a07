// Package state is the control plane's replicated state machine: its records, the commands that
// change them, and the stored form of both.
//
// Commands are deterministic. They read no clock, randomness or map order: the leader puts IDs and
// times in them. Each is applied in one transaction, entirely or not at all. A refusal is an
// *rpc.Error whose message is fit for the user.
package state

import (
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/internal/await"
)

// Store holds one replica of the state.
type Store struct {
	db       atomic.Pointer[txn]
	released chan struct{}
	changed  await.Signal

	// watching is held while a version is published, so that watch has exactly the changes up to db.
	watching sync.Mutex
	watch    *CaptureWatch
	// last is what the last command left for the archive.
	last Changes
}

// NewStore returns an empty store.
func NewStore() *Store {
	s := &Store{released: make(chan struct{}, 1)}
	s.db.Store(newTxn())
	return s
}

// View returns the state as it is now. Later commands do not change the view.
func (s *Store) View() View { return View{s.db.Load()} }

// CountReads calls f, and returns the number of records that were read meanwhile. With it, tests show
// that some work does not grow with the state. No command may be under way when f begins.
func (s *Store) CountReads(f func()) int {
	counting := s.db.Load().next()
	counting.reads = new(atomic.Int64)
	s.db.Store(counting)
	f()
	return int(counting.reads.Load())
}

// Changed returns a channel that the next change closes. Call it before View.
func (s *Store) Changed() <-chan struct{} { return s.changed.Next() }

// Released receives after the records of captures were removed. It is for one listener.
func (s *Store) Released() <-chan struct{} { return s.released }

// Apply runs one command. Only Raft calls it, in the order of the log.
func (s *Store) Apply(c Command) error {
	before := s.db.Load()
	tx := &tx{txn: before.next()}
	if err := c.apply(tx); err != nil {
		return err
	}
	if err := tx.settleUsage(); err != nil {
		return err
	}
	released := tx.releaseCaptures()
	s.watching.Lock()
	s.watch.note(before, tx)
	s.db.Store(tx.txn.seal())
	s.watching.Unlock()
	s.last = tx.changes
	if released {
		await.Nudge(s.released)
	}
	s.changed.Raise()
	return nil
}
