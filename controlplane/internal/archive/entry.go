package archive

import (
	"cmp"
	"strings"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// The JSON of an entry, and the keys that it is indexed by, are a stored format. Fields are only added.

// entry is one thing that a Raft command has left. Exactly one of its pointers is set.
type entry struct {
	// Index and At, in milliseconds since 1970, are those of the command in Raft's log.
	Index    uint64          `json:"index"`
	At       int64           `json:"at"`
	Gone     *Subject        `json:"gone,omitempty"`
	Step     *Step           `json:"step,omitempty"`
	Activity *state.Activity `json:"activity,omitempty"`
}

// Subject is a sandbox or a snapshot. It holds no token and no variable.
type Subject struct {
	ID    string      `json:"id"`
	Phase state.Phase `json:"phase,omitempty"` // empty for a snapshot
	Labels
	// Name is a snapshot's.
	Name string `json:"name,omitempty"`
	// Parent is its parent in the tree of forks.
	Parent    string          `json:"parent,omitempty"`
	Host      string          `json:"host,omitempty"`
	Epoch     uint64          `json:"epoch,omitempty"`
	Machine   hostrpc.Machine `json:"machine,omitzero"`
	CreatedAt time.Time       `json:"created_at"`
	// RunningSince is zero unless the sandbox runs, or ran until it ended.
	RunningSince time.Time `json:"running_since,omitzero"`
	End          state.End `json:"end,omitzero"`
}

// Labels are what usage is grouped by.
type Labels struct {
	Team         string            `json:"team"`
	TemplateID   string            `json:"template_id,omitempty"`
	TemplateName string            `json:"template_name,omitempty"`
	Metadata     map[string]string `json:"metadata,omitempty"`
}

// IsSnapshot tells a snapshot from a sandbox.
func (s Subject) IsSnapshot() bool { return ids.Snapshot.Names(s.ID) }

// VM names a sandbox's present or last run.
func (s Subject) VM() hostrpc.VM { return hostrpc.VM{Sandbox: s.ID, Epoch: s.Epoch} }

// Position returns its place in a listing.
func (s Subject) Position() state.Position { return state.Position{CreatedAt: s.CreatedAt, ID: s.ID} }

// newestFirst is the order of listings.
func newestFirst(a, b state.Position) int {
	return cmp.Or(b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(b.ID, a.ID))
}

func ofSandbox(sb state.Sandbox) Subject {
	s := Subject{
		ID: sb.ID, Phase: sb.Phase, Labels: Labels{sb.Team, sb.TemplateID, sb.TemplateName, sb.Metadata}, Parent: sb.ParentID(),
		Host: sb.Host, Epoch: sb.Epoch, Machine: sb.Machine, CreatedAt: sb.CreatedAt, End: sb.End,
	}
	if sb.Phase == state.Running {
		s.RunningSince = sb.RunningSince
	}
	return s
}

func ofSnapshot(s state.Snapshot) Subject {
	return Subject{ID: s.ID, Labels: Labels{Team: s.Team, TemplateID: s.RootTemplateID, Metadata: s.Metadata}, Name: s.Name, Parent: s.SandboxID, CreatedAt: s.CreatedAt}
}

// StepKind says what happened to a sandbox in a Step.
type StepKind string

// The kinds.
const (
	Paused     StepKind = "paused"
	Resumed    StepKind = "resumed"
	RolledBack StepKind = "rolled_back"
	Restored   StepKind = "restored"
)

// Step is a change in a sandbox's life, between its creation and its end.
type Step struct {
	Sandbox string    `json:"sandbox"`
	Kind    StepKind  `json:"kind"`
	At      time.Time `json:"at"`
	// Epoch and RunningSince are those of the run that the step ended, if it ended one.
	Epoch        uint64    `json:"epoch,omitempty"`
	RunningSince time.Time `json:"running_since,omitzero"`
	// Snapshot is that of a rollback, and Restored tells of a restore.
	Snapshot string         `json:"snapshot,omitempty"`
	Restored state.Restored `json:"restored,omitzero"`
}

// entriesOf returns what is kept of a command that was logged at that time.
func entriesOf(c state.Changes, at time.Time) (entries []entry) {
	for _, t := range c.Transitions {
		entries = append(entries, entryOf(t.Before, t.After))
	}
	for _, snapshot := range c.Deleted {
		s := ofSnapshot(snapshot)
		s.End = state.End{Cause: state.Deleted, At: at.UTC()}
		entries = append(entries, entry{Gone: &s})
	}
	for i := range c.Activity {
		entries = append(entries, entry{Activity: &c.Activity[i]})
	}
	return entries
}

func entryOf(before, after state.Sandbox) entry {
	if after.Phase == state.Ended {
		s := ofSandbox(before)
		s.Phase, s.End = state.Ended, after.End
		return entry{Gone: &s}
	}
	s := Step{Sandbox: after.ID, Kind: Resumed, At: after.RunningSince}
	switch {
	case after.Restored.Count != before.Restored.Count:
		s.Kind, s.At, s.Restored = Restored, after.Restored.At, after.Restored
	case after.Phase == state.Paused:
		s.Kind, s.At = Paused, after.PausedAt
	case before.Phase == state.Running || after.Capture != before.Capture:
		s.Kind, s.Snapshot = RolledBack, after.Snapshot
	}
	if before.Phase == state.Running {
		s.Epoch, s.RunningSince = before.Epoch, before.RunningSince
	}
	return entry{Step: &s}
}

// key is the hash of what an entry is looked up by. Two can collide, so readers check what they find.
type key uint64

func keyOf(parts ...string) key { return key(xxh3.HashString(strings.Join(parts, "\x00"))) }

// The rows of these keys are in the order of their subjects' creation.
func idKey(id string) key                     { return keyOf("id", id) }
func parentKey(id string) key                 { return keyOf("parent", id) }
func teamKey(team string) key                 { return keyOf("team", team) }
func causeKey(team string, c state.Cause) key { return keyOf("cause", team, string(c)) }
func metadataKey(team, name, value string) key {
	return keyOf("metadata", team, name, value)
}

// The rows of these are in the order of the runs' epochs, and within one in the order of the log.
func stepKey(id string) key     { return keyOf("step", id) }
func activityKey(id string) key { return keyOf("activity", id) }

// OutOfMemory is a cause that only searches know. It selects the sandboxes that have had a kill for lack of memory.
const OutOfMemory state.Cause = "oom"

// index calls add with each of the entry's keys. It returns the time of creation that any are ordered by, or 0.
func (e entry) index(add func(k key, order int64)) (created int64) {
	switch {
	case e.Step != nil:
		add(stepKey(e.Step.Sandbox), int64(e.Step.Epoch))
	case e.Activity != nil:
		if add(activityKey(e.Activity.Sandbox), int64(e.Activity.Epoch)); e.Activity.Team != "" {
			created = e.Activity.CreatedAt.UnixNano()
			add(causeKey(e.Activity.Team, OutOfMemory), created)
		}
	case e.Gone != nil:
		s := e.Gone
		created = s.CreatedAt.UnixNano()
		if add(idKey(s.ID), created); s.Parent != "" {
			add(parentKey(s.Parent), created)
		}
		if s.IsSnapshot() {
			break
		}
		add(teamKey(s.Team), created)
		add(causeKey(s.Team, s.End.Cause), created)
		for name, value := range s.Metadata {
			add(metadataKey(s.Team, name, value), created)
		}
	}
	return created
}
