package state

import (
	"slices"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Usage counts what a team has. As a quota, a zero field sets no limit.
type Usage struct {
	// Sandboxes, CPUs and MemoryMiB are those of the running sandboxes.
	Sandboxes int `json:"sandboxes,omitempty"`
	CPUs      int `json:"cpus,omitempty"`
	MemoryMiB int `json:"memory_mib,omitempty"`
	Paused    int `json:"paused,omitempty"`
	// Snapshots leaves out policies' checkpoints, and Templates leaves out tags.
	Snapshots int `json:"snapshots,omitempty"`
	Templates int `json:"templates,omitempty"`
	// DiskMiB adds up configured sizes: of the root disks of running and paused sandboxes, of Snapshots, of each tag's
	// build and of builds in progress, and of volumes.
	DiskMiB int `json:"disk_mib,omitempty"`
}

// Plus returns the sum of u and n times other.
func (u Usage) Plus(n int, other Usage) Usage {
	return Usage{
		u.Sandboxes + n*other.Sandboxes, u.CPUs + n*other.CPUs, u.MemoryMiB + n*other.MemoryMiB,
		u.Paused + n*other.Paused, u.Snapshots + n*other.Snapshots, u.Templates + n*other.Templates, u.DiskMiB + n*other.DiskMiB,
	}
}

// Usage returns what the sandbox counts for in its phase.
func (s Sandbox) Usage() Usage {
	switch s.Phase {
	case Running:
		return Usage{Sandboxes: 1, CPUs: s.Machine.CPUs, MemoryMiB: s.Machine.MemoryMiB, DiskMiB: s.Machine.DiskMiB}
	case Paused:
		return Usage{Paused: 1, DiskMiB: s.Machine.DiskMiB}
	default:
		return Usage{}
	}
}

// snapshotUsage needs the record of the snapshot's capture, which lasts at least as long as the snapshot.
func (v View) snapshotUsage(s Snapshot) Usage {
	if s.PolicyID != "" || !s.ExpiresAt.IsZero() {
		return Usage{}
	}
	c, _ := v.Capture(s.Capture)
	return Usage{Snapshots: 1, DiskMiB: c.Machine.DiskMiB}
}

func (t Template) usage() Usage {
	u := Usage{DiskMiB: t.Active.Traits.Machine.DiskMiB}
	if b := t.Attempt; t.Building() {
		// Its size may not be known yet, and no disk is smaller than the base image's.
		u.DiskMiB += max(b.Traits.Machine.DiskMiB, b.Recipe.Machine.DiskMiB, hostrpc.BaseDiskMiB) * (1 + len(b.OtherTags))
	}
	if t.Of == "" {
		u.Templates = 1
	}
	return u
}

func (v Volume) usage() Usage {
	if v.Phase == VolumeDeleted {
		return Usage{}
	}
	return Usage{DiskMiB: v.SizeMiB}
}

type teamUsage struct {
	team string
	Usage
}

// usages follow from the other tables, and are not stored.
var usages = table[teamUsage]{name: "usage", id: func(u *teamUsage) string { return u.team }}

// Usage returns what the team has.
func (v TeamView) Usage(team string) Usage {
	u, _ := usages.first(v.txn, byID, team)
	return u.Usage
}

// QuotaError refuses what would take a team past its quota. It is rpc.Busy if the end of a running
// sandbox can make room, and otherwise rpc.Denied.
type QuotaError struct{ error }

// Unwrap returns the *rpc.Error.
func (e QuotaError) Unwrap() error { return e.error }

// CheckQuota says whether the team may grow by more, if it also has what is reserved for others.
func (v TeamView) CheckQuota(team string, reserved, more Usage) error {
	t, _ := teams.first(v.txn, byID, team)
	if t.Quota == (Usage{}) {
		return nil
	}
	has := v.Usage(team).Plus(1, reserved)
	for _, d := range []struct {
		what             string
		code             rpc.Code
		has, more, quota int
	}{
		{"running sandboxes", rpc.Busy, has.Sandboxes, more.Sandboxes, t.Quota.Sandboxes},
		{"CPUs", rpc.Busy, has.CPUs, more.CPUs, t.Quota.CPUs},
		{"MiB of memory", rpc.Busy, has.MemoryMiB, more.MemoryMiB, t.Quota.MemoryMiB},
		{"paused sandboxes", rpc.Denied, has.Paused, more.Paused, t.Quota.Paused},
		{"snapshots", rpc.Denied, has.Snapshots, more.Snapshots, t.Quota.Snapshots},
		{"templates", rpc.Denied, has.Templates, more.Templates, t.Quota.Templates},
		{quotaOfDisk, rpc.Denied, has.DiskMiB, more.DiskMiB, t.Quota.DiskMiB},
	} {
		if d.quota > 0 && d.more > 0 && d.has+d.more > d.quota {
			if d.more > d.quota {
				d.code = rpc.Denied
			} else if d.what == quotaOfDisk && d.has+d.more-View(v).counted(runningDiskCounter(team))-reserved.DiskMiB <= d.quota {
				d.code = rpc.Busy
			}
			return QuotaError{rpc.Errorf(d.code, "team %q has a quota of %d %s: it has %d, and this needs %d more", team, d.quota, d.what, d.has, d.more)}
		}
	}
	// Pauses that nobody asked for are never refused. This keeps them from adding up without end.
	if paused := v.Usage(team).Paused; t.Quota.Paused > 0 && paused > t.Quota.Paused && more.Sandboxes > 0 && more.Paused == 0 {
		return QuotaError{rpc.Errorf(rpc.Denied, "team %q has a quota of %d paused sandboxes, and has %d: delete some first", team, t.Quota.Paused, paused)}
	}
	return nil
}

const quotaOfDisk = "MiB of disk"

// runningDiskCounter counts the MiB of a team's disk that come free as its running sandboxes end.
func runningDiskCounter(team string) string { return key("running disk", team) }

// checkWarm keeps a team from holding more warm sandboxes than it may run.
func (v TeamView) checkWarm(team string) error {
	var warm Usage
	for p := range View(v).Pools().OfTeam(team) {
		t, _ := View(v).Templates().Find(team, p.TemplateID)
		warm = warm.Plus(p.Warm, Sandbox{Phase: Running, Run: Run{Machine: t.InForce().Traits.Machine}}.Usage())
	}
	t, _ := teams.first(v.txn, byID, team)
	if t.Deleted {
		return notFound("team", team)
	}
	over := func(n, quota int) bool { return quota > 0 && n > quota }
	if over(warm.Sandboxes, t.Quota.Sandboxes) || over(warm.CPUs, t.Quota.CPUs) || over(warm.MemoryMiB, t.Quota.MemoryMiB) {
		return QuotaError{rpc.Errorf(rpc.Denied, "the pools of team %q would keep %d sandboxes warm, with %d CPUs and %d MiB, which is more than its quota lets it run",
			team, warm.Sandboxes, warm.CPUs, warm.MemoryMiB)}
	}
	return nil
}

// use notes that the command adds n times u to what the team has.
func (tx *tx) use(team string, n int, u Usage) {
	i := slices.IndexFunc(tx.growth, func(g teamUsage) bool { return g.team == team })
	if i < 0 {
		i, tx.growth = len(tx.growth), append(tx.growth, teamUsage{team: team})
	}
	tx.growth[i].Usage = tx.growth[i].Plus(n, u)
}

// settleUsage ends every command, so that none can take a team past its quota. The exception is a
// pause, since its VM has already ended; the leader holds room for those that users ask for.
func (tx *tx) settleUsage() error {
	for _, g := range tx.growth {
		if g.Usage == (Usage{}) {
			continue
		}
		// Logs from before disk was counted have commands that changed only that for a deleted team, and succeeded.
		if t, _ := teams.first(tx.txn, byID, g.team); t.Deleted && g.Usage != (Usage{DiskMiB: g.DiskMiB}) {
			return notFound("team", g.team)
		}
		more := g.Usage
		more.Paused = min(more.Paused, 0)
		if err := tx.view().Teams().CheckQuota(g.team, Usage{}, more); err != nil {
			return err
		}
		usages.put(tx.txn, teamUsage{g.team, tx.view().Teams().Usage(g.team).Plus(1, g.Usage)})
	}
	return nil
}

// countUsage adds up what each team has.
func (v TeamView) countUsage() map[string]Usage {
	all := map[string]Usage{}
	for sb := range sandboxes.under(v.txn, byID, "") {
		all[sb.Team] = all[sb.Team].Plus(1, sb.Usage())
	}
	for s := range snapshots.under(v.txn, byID, "") {
		all[s.Team] = all[s.Team].Plus(1, View(v).snapshotUsage(s))
	}
	for t := range templates.under(v.txn, byID, "") {
		all[t.Team] = all[t.Team].Plus(1, t.usage())
	}
	for vol := range volumes.under(v.txn, byID, "") {
		all[vol.Team] = all[vol.Team].Plus(1, vol.usage())
	}
	return all
}
