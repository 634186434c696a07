package state

import (
	"iter"
	"time"
)

// oldestCheckpoint says when the oldest of one sandbox's checkpoints was taken. A snapshot's record
// does not name its sandbox's pool, so no index of snapshots could give this.
type oldestCheckpoint struct {
	// key sorts by pool and then by time.
	key, sandbox string
	at           time.Time
}

// oldestCheckpoints follow from the other tables, and are not stored.
var oldestCheckpoints = table[oldestCheckpoint]{name: "oldest_checkpoint", codec: oldestCheckpointCodec{}, id: func(c *oldestCheckpoint) string { return c.key }}

// OldestCheckpoints yields the ID of each of the pool's sandboxes that has checkpoints, with the time
// of its oldest. The earliest time comes first.
func (v PoolView) OldestCheckpoints(p Pool) iter.Seq2[string, time.Time] {
	return func(yield func(string, time.Time) bool) {
		for c := range oldestCheckpoints.under(v.txn, byID, key(p.Team, p.TemplateID, "")) {
			if !yield(c.sandbox, c.at) {
				return
			}
		}
	}
}

func (v View) oldestCheckpointOf(sandboxID string) (_ oldestCheckpoint, ok bool) {
	s, ok := snapshots.first(v.txn, byCheckpoint+asPrefix, sandboxID+"/")
	if !ok {
		return oldestCheckpoint{}, false
	}
	sb, ok := v.SandboxByID(sandboxID)
	return oldestCheckpoint{key(sb.Team, sb.TemplateID, timeKey(s.CreatedAt), sb.ID), sb.ID, s.CreatedAt}, ok
}

// changeSnapshot adds or deletes a snapshot that may be a checkpoint, and keeps oldestCheckpoints up to date.
func (tx *tx) changeSnapshot(s Snapshot, change func(*txn, Snapshot)) {
	if s.PolicyID == "" {
		change(tx.txn, s)
		return
	}
	tx.forgetOldestCheckpoint(s.SandboxID)
	change(tx.txn, s)
	tx.noteOldestCheckpoint(s.SandboxID)
}

func (tx *tx) noteOldestCheckpoint(sandboxID string) {
	if c, ok := tx.view().oldestCheckpointOf(sandboxID); ok {
		oldestCheckpoints.put(tx.txn, c)
	}
}

func (tx *tx) forgetOldestCheckpoint(sandboxID string) {
	if c, ok := tx.view().oldestCheckpointOf(sandboxID); ok {
		oldestCheckpoints.delete(tx.txn, c)
	}
}
