package state

import (
	"iter"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file holds what commands pass on to the archive, which keeps it on disk. The state keeps none of it.

// Changes is what one command has left for the archive.
type Changes struct {
	Transitions []Transition
	Deleted     []Snapshot
	Activity    []Activity
}

// Transition is a pause, a resume, a rollback, a restore or the end of a sandbox.
type Transition struct{ Before, After Sandbox }

// TakeChanges returns what the last command has left, once. Only the caller of Apply may call it.
func (s *Store) TakeChanges() (c Changes) {
	c, s.last = s.last, Changes{}
	return c
}

func (tx *tx) noteTransition(before, after Sandbox) {
	if before.Phase != Warm && (before.Phase != after.Phase || before.Epoch != after.Epoch || before.Restored.Count != after.Restored.Count) {
		tx.changes.Transitions = append(tx.changes.Transitions, Transition{before, after})
	}
}

func (tx *tx) noteDeleted(s Snapshot) {
	if !s.Pending {
		tx.changes.Deleted = append(tx.changes.Deleted, s)
	}
}

// Activity is an item of a host's.
type Activity struct {
	hostrpc.Activity
	// Team and CreatedAt are the sandbox's. They are set after a kill for lack of memory, for the search by that cause.
	Team      string    `json:"team,omitempty"`
	CreatedAt time.Time `json:"created_at,omitzero"`
}

// RecordActivity passes a host's items on, but for those that an earlier command has.
type RecordActivity struct {
	Host  string     `json:"host"`
	Items []Activity `json:"items"`
	// ToldUntil, unless it is zero, is the Host's from now on. Idle is as in the host's reply.
	ToldUntil time.Time `json:"told_until,omitzero"`
	Idle      bool      `json:"idle,omitempty"`
	// Untold is set for a host that is being removed, and cannot be asked for its last items.
	Untold hostrpc.Period `json:"untold,omitzero"`
}

func (c RecordActivity) apply(tx *tx) error {
	h, ok := tx.view().Hosts().Get(c.Host)
	if !ok {
		return notFound("host", c.Host)
	}
	for _, item := range c.Items {
		if item.Seq > h.ActivitySeq {
			h.ActivitySeq, item.Seq = item.Seq, 0
			tx.changes.Activity = append(tx.changes.Activity, item)
		}
	}
	if c.Untold != (hostrpc.Period{}) {
		tx.changes.Activity = append(tx.changes.Activity, Activity{Activity: hostrpc.Activity{Untold: c.Untold}})
	}
	if h.ToldAll = c.Idle && h.Standing != InService; c.ToldUntil.After(h.ToldUntil) {
		h.ToldUntil = c.ToldUntil
	}
	hosts.put(tx.txn, h)
	return nil
}

// byOrigin sorts sandboxes and snapshots by their parent in the tree of forks, and then by their creation.
const byOrigin = "origin"

// ParentID returns the sandbox that this one is a fork of, or the snapshot that it was created from, if any.
func (s Sandbox) ParentID() string {
	if s.ForkOf == "" && ids.Snapshot.Names(s.TemplateID) {
		return s.TemplateID
	}
	return s.ForkOf
}

func (s *Sandbox) originKeys() []string {
	if parent := s.ParentID(); parent != "" && (s.Phase == Running || s.Phase == Paused) {
		return []string{key(parent, timeKey(s.CreatedAt), s.ID)}
	}
	return nil
}

func (s *Snapshot) originKeys() []string {
	return keyIf(!s.Pending, s.SandboxID, timeKey(s.CreatedAt), s.ID)
}

// SandboxesFrom yields the running and paused sandboxes with that ParentID, newest first, after the position.
func (v View) SandboxesFrom(parent string, after Position) iter.Seq[Sandbox] {
	return children(v, sandboxes, parent, after, func(s Sandbox) (string, string) { return s.ParentID(), s.ID })
}

// SnapshotsOf is SandboxesFrom for the snapshots of a sandbox.
func (v View) SnapshotsOf(sandboxID string, after Position) iter.Seq[Snapshot] {
	return children(v, snapshots, sandboxID, after, func(s Snapshot) (string, string) { return s.SandboxID, s.ID })
}

func children[T any](v View, t table[T], parent string, after Position, describe func(T) (parent, id string)) iter.Seq[T] {
	start := key(parent, "~")
	if after.ID != "" {
		start = key(parent, timeKey(after.CreatedAt), after.ID)
	}
	return func(yield func(T) bool) {
		for record := range t.from(v.txn, byOrigin, start, false) {
			if of, id := describe(record); of != parent || id != after.ID && !yield(record) {
				return
			}
		}
	}
}
