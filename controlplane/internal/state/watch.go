package state

import (
	"maps"
	"slices"
)

// maxWatched bounds the changes that a CaptureWatch holds, for when nobody takes them.
const maxWatched = 1 << 20

// CaptureWatch gathers the captures that have become durable, and the durable ones whose records have been removed. It
// is this replica's own, and no part of the state. Its fields are guarded by Store.watching.
type CaptureWatch struct {
	// upTo is the version whose changes are the last in changed. It is nil once a change has been missed.
	upTo    *txn
	changed map[string]bool
}

// BeginWatch returns the present state, and gathers the changes to it in w from now on. It ends any other watch.
func (s *Store) BeginWatch(w *CaptureWatch) View {
	s.watching.Lock()
	defer s.watching.Unlock()
	s.watch, *w = w, CaptureWatch{upTo: s.db.Load(), changed: map[string]bool{}}
	return View{w.upTo}
}

// EndWatch frees what w has gathered.
func (s *Store) EndWatch(w *CaptureWatch) {
	s.watching.Lock()
	defer s.watching.Unlock()
	*w = CaptureWatch{}
}

// TakeWatched returns the present state, and the captures that have changed since the last call or BeginWatch. It reports
// false if w has missed a change: it has ended, it was full, or a snapshot has replaced the state.
func (s *Store) TakeWatched(w *CaptureWatch) (_ View, changed []string, complete bool) {
	s.watching.Lock()
	view, taken := s.View(), w.changed
	if complete = s.watch == w && w.upTo == view.txn; complete {
		w.changed = map[string]bool{}
	}
	s.watching.Unlock()
	if !complete {
		return view, nil, false
	}
	return view, slices.Collect(maps.Keys(taken)), true
}

// note gathers what a command has changed. It relies on every command listing in dropped or stored each capture that it
// adds, removes or makes durable.
func (w *CaptureWatch) note(before *txn, tx *tx) {
	if w == nil {
		return
	}
	if w.upTo != before || len(w.changed) > maxWatched {
		*w = CaptureWatch{}
		return
	}
	w.upTo = tx.txn
	for _, ids := range [...][]string{tx.dropped, tx.stored} {
		for _, id := range ids {
			if id != "" && (View{before}).HasDurable(id) != tx.view().HasDurable(id) {
				w.changed[id] = true
			}
		}
	}
}

// HasDurable reports whether the capture is recorded, and in the store.
func (v View) HasDurable(id string) bool {
	c, ok := v.Capture(id)
	return ok && c.Durable()
}
