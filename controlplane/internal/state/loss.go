package state

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Keep says what is kept of a sandbox that the platform has failed. The zero value keeps nothing.
type Keep struct {
	// Until is when the snapshot of its last durable capture expires.
	Until time.Time `json:"until"`
	// HostMayReturn also records, for as long, what only its host has.
	HostMayReturn bool `json:"host_may_return,omitempty"`
	// Metadata gives the snapshots the sandbox's metadata. Commands of version 1 lack it.
	Metadata bool `json:"metadata,omitempty"`
}

// Stranded is a state of a sandbox that only a lost host has. If the host returns, it hands that in.
type Stranded struct {
	Host string `json:"host"`
	// Run is the sandbox's last. Running says that its VM had not been paused.
	Run     Run  `json:"run"`
	Running bool `json:"running,omitempty"`
	// Capture is the sandbox's last, if that had not reached the store.
	Capture Capture `json:"capture,omitzero"`
	// Base is the last durable capture. It is held, because the later state shares its layers.
	Base string `json:"base,omitempty"`
	// Snapshot is the one to be made, but for its ID, its capture and its times.
	Snapshot Snapshot  `json:"snapshot"`
	LostAt   time.Time `json:"lost_at"`
	Until    time.Time `json:"until"`
}

// VM names the sandbox's last run.
func (s Stranded) VM() hostrpc.VM {
	return hostrpc.VM{Sandbox: s.Snapshot.SandboxID, Epoch: s.Run.Epoch}
}

var stranded = table[Stranded]{name: "stranded", id: func(s *Stranded) string { return key(s.Host, s.Snapshot.SandboxID) }, indexes: map[string]func(*Stranded) []string{
	byCapture:  func(s *Stranded) []string { return []string{s.Base} },
	byDeadline: func(s *Stranded) []string { return []string{timeKey(s.Until)} },
}}

// Stranded returns what the host has yet to hand in of the sandbox.
func (v HostView) Stranded(host, sandboxID string) (Stranded, bool) {
	return stranded.first(v.txn, byID, key(host, sandboxID))
}

// StrandedOn yields all that the host has yet to hand in.
func (v HostView) StrandedOn(host string) iter.Seq[Stranded] {
	return stranded.under(v.txn, byID, host+"/")
}

// AllStranded yields all that lost hosts have yet to hand in, the first to expire first.
func (v HostView) AllStranded() iter.Seq[Stranded] { return stranded.under(v.txn, byDeadline, "") }

// ExpiringSnapshots yields the snapshots that have an expiry, soonest first.
func (v View) ExpiringSnapshots() iter.Seq[Snapshot] { return snapshots.under(v.txn, byDeadline, "") }

// snapshotOf returns a snapshot with the fields that come from the sandbox.
func (v View) snapshotOf(sb Sandbox, k Keep) Snapshot {
	if !k.Metadata {
		sb.Metadata = nil
	}
	return Snapshot{Team: sb.Team, SandboxID: sb.ID, RootTemplateID: sb.RootTemplateID, BuildID: sb.BuildID, Env: sb.Env, Metadata: sb.Metadata, Lineage: v.LineageOf(sb.Origin)}
}

// endKeeping is endSandbox, and adds to the reason what was kept.
func (tx *tx) endKeeping(sb Sandbox, end End, k Keep) {
	if !k.Until.IsZero() && sb.Phase != Warm {
		tx.strand(sb, k, end.At)
		if id := tx.keepLastDurable(sb, k); id != "" {
			end.Reason += "; its last durable state is in snapshot " + id
		}
	}
	tx.endSandbox(sb, end)
}

// keepLastDurable returns the ID of a snapshot with the sandbox's last durable capture, or "" if
// that is only its template's or image's.
func (tx *tx) keepLastDurable(sb Sandbox, k Keep) string {
	c, _ := tx.view().LastDurable(sb)
	if _, ok := ids.CapturedSandbox(c.ID); !ok {
		return ""
	}
	if s, err := tx.view().Snapshot(sb.Team, sb.Snapshot); err == nil && s.Capture == c.ID && s.PolicyID == "" && s.ExpiresAt.IsZero() {
		return s.ID
	}
	s := tx.view().snapshotOf(sb, k)
	s.ID, s.Capture, s.Parent, s.CreatedAt, s.ExpiresAt = ids.KeptSnapshot(sb.ID), c.ID, sb.Snapshot, c.CreatedAt, k.Until
	snapshots.put(tx.txn, s)
	return s.ID
}

// strand records what only the sandbox's host has.
func (tx *tx) strand(sb Sandbox, k Keep, at time.Time) {
	if !k.HostMayReturn {
		return
	}
	base, _ := tx.view().LastDurable(sb)
	s := Stranded{Host: sb.Host, Run: sb.Run, Running: sb.HasVM(), Base: base.ID, Snapshot: tx.view().snapshotOf(sb, k), LostAt: at, Until: k.Until}
	if c, _ := tx.view().Capture(sb.Capture); !c.Durable() {
		s.Capture = c
	}
	tx.dropStranded(sb.Host, sb.ID)
	stranded.put(tx.txn, s)
}

func (tx *tx) dropStranded(host, sandboxID string) {
	if s, ok := tx.view().Hosts().Stranded(host, sandboxID); ok {
		tx.dropped = append(tx.dropped, s.Base)
		stranded.delete(tx.txn, s)
	}
}

// HandIn ends the wait for a stranded state. If the host has put it in the store, it becomes a snapshot.
type HandIn struct {
	Host    string `json:"host"`
	Sandbox string `json:"sandbox"`
	// Capture has no ID if nothing could be saved.
	Capture   Capture   `json:"capture,omitzero"`
	Snapshot  string    `json:"snapshot,omitempty"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

func (c HandIn) apply(tx *tx) error {
	was, ok := tx.view().Hosts().Stranded(c.Host, c.Sandbox)
	if tx.dropStranded(c.Host, c.Sandbox); !ok || c.Capture.ID == "" {
		return nil
	}
	tx.addCapture(c.Capture)
	s := was.Snapshot
	s.ID, s.Capture, s.CreatedAt, s.ExpiresAt = c.Snapshot, c.Capture.ID, c.Capture.CreatedAt, c.ExpiresAt
	snapshots.put(tx.txn, s)
	note := fmt.Sprintf("; the host has since returned, and the state that only it had is in snapshot %s", s.ID)
	if sb, ok := tx.view().SandboxByID(c.Sandbox); ok {
		if sb.Phase == Ended {
			sb.End.Reason += note
		} else {
			sb.Restored.Reason += note
		}
		tx.putSandbox(sb)
	}
	return nil
}

// purgeKept deletes what Warren keeps for a team that is being deleted.
func (tx *tx) purgeKept(team string) {
	for _, s := range slices.Collect(tx.view().Hosts().AllStranded()) {
		if s.Snapshot.Team == team {
			tx.dropStranded(s.Host, s.Snapshot.SandboxID)
		}
	}
	for _, s := range slices.Collect(tx.view().ExpiringSnapshots()) {
		if s.Team == team {
			tx.deleteSnapshot(s.ID)
		}
	}
	for _, p := range slices.Collect(formerPools.under(tx.txn, byID, team+"/")) {
		formerPools.delete(tx.txn, p)
	}
}
