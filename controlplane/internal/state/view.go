package state

import (
	"iter"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// View is the state at one instant. Methods that take a team are for users' requests: they see only
// that team's records, and their error is rpc.NotFound. A ref is an ID or a name.
type View struct {
	txn *txn
}

// ImageView is the part of a View about images, their layers, and registry logins.
type ImageView View

// Images returns that part of the view.
func (v View) Images() ImageView { return ImageView(v) }

// VolumeView is the part of a View about persistent volumes.
type VolumeView View

// Volumes returns that part of the view.
func (v View) Volumes() VolumeView { return VolumeView(v) }

// TeamView is the part of a View about teams, and their keys, usage and audit logs.
type TeamView View

// Teams returns that part of the view.
func (v View) Teams() TeamView { return TeamView(v) }

// HostView is the part of a View about hosts, and what is stranded on lost ones.
type HostView View

// Hosts returns that part of the view.
func (v View) Hosts() HostView { return HostView(v) }

// MemberView is the part of a View about nodes, join tokens, and the nodes and hosts that were removed.
type MemberView View

// Members returns that part of the view.
func (v View) Members() MemberView { return MemberView(v) }

// TemplateView is the part of a View about templates, their builds, and the build cache.
type TemplateView View

// Templates returns that part of the view.
func (v View) Templates() TemplateView { return TemplateView(v) }

// PoolView is the part of a View about pools, their rules, and snapshot policies.
type PoolView View

// Pools returns that part of the view.
func (v View) Pools() PoolView { return PoolView(v) }

func notFound(kind, ref string) error {
	return rpc.Errorf(rpc.NotFound, "%s %.200q was not found", kind, ref)
}

// byRef returns the record whose ID is ref if the team may see it, or else the team's whose name is ref.
func (t table[T]) byRef(txn *txn, noun, team, ref string, visible func(T) bool) (none T, _ error) {
	if record, ok := t.first(txn, byID, ref); ok && visible(record) {
		return record, nil
	}
	if record, ok := t.first(txn, byName, key(team, ref)); ok {
		return record, nil
	}
	return none, notFound(noun, ref)
}

// Cluster returns the cluster's record, once there is one.
func (v View) Cluster() (Cluster, bool) { return clusters.first(v.txn, byID+"_prefix", "") }

// Get returns one host.
func (v HostView) Get(id string) (Host, bool) { return hosts.first(v.txn, byID, id) }

// Draining reports whether the host is being drained.
func (v HostView) Draining(id string) bool {
	h, _ := v.Get(id)
	return h.Standing == Draining
}

// InUse reports whether the host should have a VM, or the only copy of a capture.
func (v HostView) InUse(id string) bool {
	return sandboxes.has(v.txn, byHost, id) || captures.has(v.txn, byHost, id)
}

// Capture returns one capture.
func (v View) Capture(id string) (Capture, bool) { return captures.first(v.txn, byID, id) }

// Captures yields all captures.
func (v View) Captures() iter.Seq[Capture] { return captures.under(v.txn, byID, "") }

// CapturesHeldBy yields the captures whose only copy is on the host.
func (v View) CapturesHeldBy(host string) iter.Seq[Capture] {
	return captures.where(v.txn, byHost, host)
}

// CaptureUsers names, for people, the records that refer to the capture.
func (v View) CaptureUsers(id string) []string {
	var users []string
	c, _ := v.Capture(id)
	if source, _ := v.Capture(c.SizeOf); v.Images().holds(c) || v.Images().holds(source) {
		users = append(users, "a converted image")
	}
	for t := range templates.where(v.txn, byCapture, id) {
		users = append(users, "template "+t.Name)
	}
	for t := range templates.where(v.txn, byCapture, c.SizeOf) {
		users = append(users, "another size of template "+t.Name)
	}
	if cached.has(v.txn, byCapture, id) {
		users = append(users, "the build cache")
	}
	for s := range stranded.where(v.txn, byCapture, id) {
		users = append(users, "the state of sandbox "+s.Snapshot.SandboxID+" on lost host "+s.Host)
	}
	for s := range snapshots.where(v.txn, byCapture, id) {
		users = append(users, "snapshot "+s.ID)
	}
	for s := range sandboxes.where(v.txn, byCapture, id) {
		users = append(users, "sandbox "+s.ID)
	}
	return users
}

// Find returns one of the team's templates, or a built-in one.
func (v TemplateView) Find(team, ref string) (Template, error) {
	if t, ok := templates.first(v.txn, byID, ref); ok && (t.Team == team || t.Team == SystemTeam) {
		return t, nil
	}
	for _, owner := range []string{team, SystemTeam} {
		if t, ok := templates.first(v.txn, byName, key(owner, ref)); ok {
			return t, nil
		}
	}
	if name, ok := strings.CutSuffix(ref, ":"+DefaultTag); ok && !strings.Contains(name, ":") {
		return v.Find(team, name)
	}
	return Template{}, notFound("template", ref)
}

// OfTeam yields the templates that the team owns, by name, without the records of their tags.
func (v TemplateView) OfTeam(team string) iter.Seq[Template] {
	return func(yield func(Template) bool) {
		for t := range templates.under(v.txn, byName, team+"/") {
			if t.Of == "" && !yield(t) {
				return
			}
		}
	}
}

// Building yields the templates that have a build to run.
func (v TemplateView) Building() iter.Seq[Template] { return templates.under(v.txn, byBuilding, "") }

// Find returns one pool.
func (v PoolView) Find(team, ref string) (Pool, error) {
	return pools.byRef(v.txn, "pool", team, ref, func(p Pool) bool { return p.Team == team })
}

// OfTeam yields the team's pools, by name.
func (v PoolView) OfTeam(team string) iter.Seq[Pool] { return pools.under(v.txn, byName, team+"/") }

// All yields every team's pools.
func (v PoolView) All() iter.Seq[Pool] { return pools.under(v.txn, byID, "") }

// OfTemplate returns the pool that the team's sandboxes of the template belong to.
func (v PoolView) OfTemplate(team, templateID string) (Pool, bool) {
	return pools.first(v.txn, byTemplate, key(templateID, team))
}

// Policy returns one snapshot policy.
func (v PoolView) Policy(team, ref string) (Policy, error) {
	return policies.byRef(v.txn, "snapshot policy", team, ref, func(p Policy) bool { return p.Team == team })
}

// Policies yields the team's snapshot policies, by name.
func (v PoolView) Policies(team string) iter.Seq[Policy] {
	return policies.under(v.txn, byName, team+"/")
}

// PolicyOf returns the policy that rules the team's sandboxes of the template. If there is none,
// the result is the zero policy, whose rules are all off.
func (v PoolView) PolicyOf(team, templateID string) Policy {
	pool, _ := v.OfTemplate(team, templateID)
	policy, _ := policies.first(v.txn, byID, pool.PolicyID)
	return policy
}

// SandboxByID returns a sandbox of any team, in any phase.
func (v View) SandboxByID(id string) (Sandbox, bool) { return sandboxes.first(v.txn, byID, id) }

// Sandbox returns a running or paused sandbox. If it has ended, the error says why.
func (v View) Sandbox(team, id string) (Sandbox, error) {
	sb, ok := v.SandboxByID(id)
	switch {
	case !ok || sb.Team != team || sb.Phase == Warm:
		return Sandbox{}, notFound("sandbox", id)
	case sb.Phase == Ended:
		return Sandbox{}, endedError(sb)
	}
	return sb, nil
}

func endedError(sb Sandbox) error {
	return rpc.Errorf(rpc.NotFound, "sandbox %q was not found: it has ended (%s): %s", sb.ID, sb.End.Cause, sb.End.Reason)
}

// SandboxByIdempotencyKey returns the sandbox that a create with the key made. It may have ended.
func (v View) SandboxByIdempotencyKey(team, idempotencyKey string) (Sandbox, bool) {
	return sandboxes.first(v.txn, byIdempotency, key(team, idempotencyKey))
}

// SandboxesOn yields the sandboxes that the host should be running, warm ones included.
func (v View) SandboxesOn(host string) iter.Seq[Sandbox] { return sandboxes.where(v.txn, byHost, host) }

// SandboxesIn yields every team's sandboxes in a phase other than Ended.
func (v View) SandboxesIn(phase Phase) iter.Seq[Sandbox] {
	return sandboxes.under(v.txn, byPhase, string(phase)+"/")
}

// TeamSandboxesIn is SandboxesIn for one team.
func (v View) TeamSandboxesIn(team string, phase Phase) iter.Seq[Sandbox] {
	return sandboxes.under(v.txn, byPhase, key(string(phase), team)+"/")
}

// SandboxesOf yields the pool's sandboxes in a phase other than Ended. Running ones come in the order
// of their CheckpointedAt.
func (v View) SandboxesOf(p Pool, phase Phase) iter.Seq[Sandbox] {
	return sandboxes.under(v.txn, byPhase, key(string(phase), p.Team, p.TemplateID, ""))
}

// Count says how many sandboxes SandboxesOf would yield.
func (v View) Count(p Pool, phase Phase) int {
	return v.counted(key(string(phase), p.Team, p.TemplateID))
}

func (v View) counted(key string) int {
	c, _ := counters.first(v.txn, byID, key)
	return c.n
}

// SandboxesByDeadline yields the sandboxes whose deadline applies, soonest first.
func (v View) SandboxesByDeadline() iter.Seq[Sandbox] { return sandboxes.under(v.txn, byDeadline, "") }

// Position is a place in a listing. It stays valid when the record there is deleted.
type Position struct {
	CreatedAt time.Time
	ID        string
}

// Sandboxes yields the team's sandboxes by creation time, ended ones included. It starts after
// the position, unless that is zero.
func (v View) Sandboxes(team string, after Position, ascending bool) iter.Seq[Sandbox] {
	return listing(v, sandboxes, team, after, ascending, func(s Sandbox) (string, string) { return s.Team, s.ID })
}

// Snapshots yields the team's snapshots, newest first, as Sandboxes does.
func (v View) Snapshots(team string, after Position) iter.Seq[Snapshot] {
	return listing(v, snapshots, team, after, false, func(s Snapshot) (string, string) { return s.Team, s.ID })
}

func listing[T any](v View, t table[T], team string, after Position, ascending bool, owner func(T) (team, id string)) iter.Seq[T] {
	start := key(team, timeKey(after.CreatedAt), after.ID)
	if after.ID == "" && !ascending {
		start = key(team, "~")
	}
	return func(yield func(T) bool) {
		for record := range t.from(v.txn, byCreation, start, ascending) {
			if recordTeam, id := owner(record); recordTeam != team || id != after.ID && !yield(record) {
				return
			}
		}
	}
}

// Snapshot returns one snapshot.
func (v View) Snapshot(team, ref string) (Snapshot, error) {
	return snapshots.byRef(v.txn, "snapshot", team, ref, func(s Snapshot) bool { return s.Team == team && !s.Pending })
}

// Ancestors yields the snapshots that s descends from, nearest first.
func (v View) Ancestors(s Snapshot) iter.Seq[Snapshot] {
	return func(yield func(Snapshot) bool) {
		for a, ok := snapshots.first(v.txn, byID, s.Parent); ok; a, ok = snapshots.first(v.txn, byID, a.Parent) {
			if !a.Pending && !yield(a) {
				return
			}
		}
	}
}

// Checkpoints yields the snapshots that policies took of the sandbox, oldest first.
func (v View) Checkpoints(sandboxID string) iter.Seq[Snapshot] {
	return snapshots.under(v.txn, byCheckpoint, sandboxID+"/")
}

// PendingSnapshots yields the snapshots that wait to be durable.
func (v View) PendingSnapshots() iter.Seq[Snapshot] { return snapshots.under(v.txn, byPending, "") }
