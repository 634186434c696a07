package state

import (
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// RecordCapture records a capture of a sandbox that keeps running, a snapshot of it, or both.
type RecordCapture struct {
	VM hostrpc.VM `json:"vm"`
	// Capture has no ID if the sandbox is paused, and the snapshot is of the capture that it has.
	Capture Capture `json:"capture,omitzero"`
	// Snapshot, if it has an ID, gets its other fields from the sandbox, but for its lineage.
	Snapshot Snapshot `json:"snapshot,omitzero"`
	// KeepLast, unless it is 0, prunes the sandbox's checkpoints to that many in the same step.
	KeepLast int `json:"keep_last,omitempty"`
}

func (c RecordCapture) apply(tx *tx) error {
	sb, err := tx.current(c.VM)
	if err != nil {
		return err
	}
	if c.Capture.ID != "" {
		tx.addCapture(c.Capture)
		sb.Capture = c.Capture.ID
	}
	if s := c.Snapshot; s.ID != "" {
		s.Team, s.SandboxID, s.Capture, s.Parent = sb.Team, sb.ID, sb.Capture, sb.Snapshot
		s.RootTemplateID, s.BuildID, s.Env = sb.RootTemplateID, sb.BuildID, sb.Env
		tx.use(s.Team, 1, tx.view().snapshotUsage(s))
		tx.changeSnapshot(s, snapshots.put)
		if sb.Snapshot = s.ID; s.PolicyID != "" {
			sb.CheckpointedAt = s.CreatedAt
		}
	}
	tx.putSandbox(sb)
	if all := slices.Collect(tx.view().Checkpoints(sb.ID)); c.KeepLast > 0 && len(all) > c.KeepLast {
		for _, s := range all[:len(all)-c.KeepLast] {
			tx.deleteSnapshot(s.ID)
		}
	}
	return nil
}

// MarkDurable records that captures are in the store. Unknown ones are ignored.
type MarkDurable struct {
	Captures []string `json:"captures"`
}

func (c MarkDurable) apply(tx *tx) error {
	for _, id := range c.Captures {
		if capture, ok := tx.view().Capture(id); ok && !capture.Lost {
			capture.Holder = ""
			captures.put(tx.txn, capture)
			tx.stored = append(tx.stored, id)
			tx.advanceFallbacks(capture)
		}
	}
	return nil
}

// LoseCapture records that the only copy of a capture that was not durable is gone. Paused
// sandboxes in it are set back if they are restorable and else end, and snapshots of it are deleted.
type LoseCapture struct {
	Capture string    `json:"capture"`
	Reason  string    `json:"reason"`
	At      time.Time `json:"at"`
	Keep    Keep      `json:"keep,omitzero"`
}

func (c LoseCapture) apply(tx *tx) error {
	capture, ok := tx.view().Capture(c.Capture)
	if !ok || capture.Durable() {
		return nil
	}
	capture.Lost = true
	captures.put(tx.txn, capture)
	for _, s := range slices.Collect(snapshots.where(tx.txn, byCapture, c.Capture)) {
		tx.deleteSnapshot(s.ID)
	}
	for _, sb := range slices.Collect(sandboxes.where(tx.txn, byCapture, c.Capture)) {
		if sb.Phase == Paused && tx.view().Restorable(sb) {
			tx.strand(sb, c.Keep, c.At)
			tx.setBack(sb, c.Reason, c.At)
		} else if sb.Phase == Paused {
			tx.endKeeping(sb, End{Cause: PlatformFault, Reason: c.Reason, At: c.At}, c.Keep)
		}
	}
	return nil
}

// CheckSnapshotName says whether the team may give the name to a new snapshot.
func (v View) CheckSnapshotName(team, name string) error {
	if _, err := v.Templates().Find(team, name); err == nil {
		return rpc.Errorf(rpc.Conflict, "the name %q is taken by a template", name)
	}
	return nil
}

// PublishSnapshot shows a pending snapshot whose capture is durable. It takes its name from any
// earlier snapshot, which stays under its ID.
type PublishSnapshot struct {
	ID string `json:"id"`
}

func (c PublishSnapshot) apply(tx *tx) error {
	s, ok := snapshots.first(tx.txn, byID, c.ID)
	if !ok {
		return rpc.Errorf(rpc.Internal, "the snapshot's capture was lost before it reached the store")
	}
	if s.Name != "" {
		if err := tx.view().CheckSnapshotName(s.Team, s.Name); err != nil {
			return err
		}
		if earlier, ok := snapshots.first(tx.txn, byName, key(s.Team, s.Name)); ok {
			earlier.Name = ""
			snapshots.put(tx.txn, earlier)
		}
	}
	s.Pending = false
	snapshots.put(tx.txn, s)
	return MarkDurable{[]string{s.Capture}}.apply(tx)
}

// DeleteSnapshots deletes snapshots. It fails only if none of them exists.
type DeleteSnapshots struct {
	IDs []string `json:"ids"`
}

func (c DeleteSnapshots) apply(tx *tx) error {
	if !slices.ContainsFunc(c.IDs, func(id string) bool { return snapshots.has(tx.txn, byID, id) }) {
		return rpc.Errorf(rpc.NotFound, "the snapshot was not found")
	}
	for _, id := range c.IDs {
		tx.deleteSnapshot(id)
	}
	return nil
}
