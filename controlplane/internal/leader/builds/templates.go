package builds

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/google/uuid"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/images"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// maxQueuedBuilds bounds one team's builds, running ones included. docs/using/api.md lists it.
const maxQueuedBuilds = 256

// maxReplaced bounds the earlier builds that one build answers for.
const maxReplaced = 1000

// NewBase returns the record of the built-in template, whose build waits for a host.
func NewBase() state.Template {
	at := term.Now()
	return state.Template{ID: ids.New(ids.Template), Team: state.SystemTeam, Name: state.BaseTemplate, Attempt: NewBaseBuild(), CreatedAt: at, UpdatedAt: at}
}

// NewBaseBuild returns a build of the built-in template.
func NewBaseBuild() state.Build {
	machine := hostrpc.Machine{CPUs: 2, MemoryMiB: 512, DiskMiB: hostrpc.BaseDiskMiB}
	return state.Build{ID: uuid.NewString(), Recipe: state.Recipe{Machine: machine}, Traits: state.Traits{Machine: machine}, StartedAt: term.Now()}
}

// traitsOf returns what the source passes on to a template that is built from it.
func traitsOf(src launch.Source) state.Traits {
	if src.Template.ID != "" {
		return src.Template.InForce().Traits
	}
	return state.Traits{Machine: src.Captures[0].Machine}
}

func inherit(parent state.Traits, r state.Recipe) (state.Traits, error) {
	t := state.Traits{
		Machine: hostrpc.Machine{
			CPUs:      cmp.Or(r.Machine.CPUs, parent.Machine.CPUs),
			MemoryMiB: cmp.Or(r.Machine.MemoryMiB, parent.Machine.MemoryMiB),
			DiskMiB:   cmp.Or(r.Machine.DiskMiB, parent.Machine.DiskMiB),
		},
		Env:          launch.MergeEnv(parent.Env, r.Env),
		StartCommand: cmp.Or(r.StartCommand, parent.StartCommand),
		ReadyCommand: cmp.Or(r.ReadyCommand, parent.ReadyCommand),
		Entrypoint:   r.Entrypoint || parent.Entrypoint,
		Init:         cmp.Or(r.Init, parent.Init),
		RateLimits:   r.RateLimits.Or(parent.RateLimits),
	}
	if r.Builder { // E2B's own templates run systemd
		t.Init = cmp.Or(t.Init, hostrpc.InitAuto)
	}
	if t.Machine.DiskMiB < parent.Machine.DiskMiB {
		return t, rpc.Errorf(rpc.Invalid, "disk_mb is %d, and cannot be less than the parent's %d", t.Machine.DiskMiB, parent.Machine.DiskMiB)
	}
	var err error
	t.Drives, err = inheritDrives(parent.Drives, r.Drives)
	return t, err
}

func checkBuildQueue(view state.View, team string) error {
	queued := 0
	for t := range view.Templates().Building() {
		if t.Team == team {
			queued++
		}
	}
	if queued >= maxQueuedBuilds {
		return rpc.Errorf(rpc.Busy, "%d of the team's builds are waiting or running", queued)
	}
	return nil
}

func newBuild(view state.View, team string, r state.Recipe) (state.Build, error) {
	if err := checkBuildQueue(view, team); err != nil {
		return state.Build{}, err
	}
	if r.Image != "" || r.Dockerfile != "" {
		traits, err := inherit(images.Traits(hostrpc.BaseDiskMiB), r)
		return state.Build{ID: uuid.NewString(), Recipe: r, Traits: traits, StartedAt: term.Now()}, err
	}
	parent, err := launch.FindSource(view, team, cmp.Or(r.From, state.BaseTemplate))
	if err != nil {
		return state.Build{}, err
	}
	traits, err := inherit(traitsOf(parent), r)
	return state.Build{ID: uuid.NewString(), Recipe: r, Traits: traits, Parent: parent.TemplateID, StartedAt: term.Now()}, err
}

// CreateTemplate records a template, whose build then runs in the background.
func (o *Owner) CreateTemplate(team, name string, r state.Recipe) (state.Template, error) {
	build, err := newBuild(o.term.View(), team, r)
	if err != nil {
		return state.Template{}, err
	}
	o.logins.add(build)
	t := state.Template{ID: ids.New(ids.Template), Team: team, Name: name, Attempt: build, CreatedAt: build.StartedAt, UpdatedAt: build.StartedAt}
	return t, o.term.Log.Apply(state.AddTemplate{Template: t})
}

// UpdateTemplate renames a template. It also builds it anew, unless the recipe is that of the
// latest build and that has not failed. The active build serves until the new one is ready.
func (o *Owner) UpdateTemplate(team, ref, name string, r state.Recipe) (state.Template, error) {
	view := o.term.View()
	t, err := view.Templates().Find(team, ref)
	if err != nil {
		return t, err
	}
	update := state.UpdateTemplate{Team: team, ID: t.ID, Name: name, At: term.Now(), RememberName: true}
	if last := t.Latest(); t.Team == team && (last.ID == "" || last.Failure != "" || r.Pull.Again || !sameRecipe(last.Recipe, r)) {
		if update.Build, err = newBuild(view, team, r); err != nil {
			return t, err
		}
	}
	o.logins.add(update.Build)
	if err := o.term.Log.Apply(update); err != nil {
		return t, err
	}
	return o.term.View().Templates().Find(team, t.ID)
}

func sameRecipe(a, b state.Recipe) bool {
	return a.From == b.From && a.Image == b.Image && a.Machine == b.Machine && maps.Equal(a.Env, b.Env) && slices.Equal(a.Run, b.Run) &&
		a.StartCommand == b.StartCommand && a.ReadyCommand == b.ReadyCommand && a.Builder == b.Builder && slices.Equal(a.Drives, b.Drives) &&
		a.Dockerfile == b.Dockerfile && a.Context == b.Context && a.Target == b.Target && maps.Equal(a.BuildArgs, b.BuildArgs) &&
		a.Entrypoint == b.Entrypoint && a.Init == b.Init && a.RateLimits == b.RateLimits && a.FreeDiskMiB == b.FreeDiskMiB && a.MaxSize == b.MaxSize && slices.EqualFunc(a.Steps, b.Steps, sameStep)
}

func sameStep(a, b state.Step) bool {
	return a.Type == b.Type && slices.Equal(a.Args, b.Args) && a.Force == b.Force && a.Files == b.Files
}

// Rebuild builds the team's template of that name even if its recipe is unchanged, and creates it if
// there is none.
func (o *Owner) Rebuild(team, name string, r state.Recipe, noCache bool) (state.Template, error) {
	view := o.term.View()
	build, err := newBuild(view, team, r)
	if err != nil {
		return state.Template{}, err
	}
	build.NoCache = noCache
	o.logins.add(build)
	t, err := view.Templates().Find(team, name)
	if err != nil || t.Name != name {
		t = state.Template{ID: ids.New(ids.Template), Team: team, Name: name, Attempt: build, CreatedAt: build.StartedAt, UpdatedAt: build.StartedAt}
		return t, o.term.Log.Apply(state.AddTemplate{Template: t})
	}
	t.Attempt, t.UpdatedAt = build, build.StartedAt
	return t, o.term.Log.Apply(state.UpdateTemplate{Team: team, ID: t.ID, Name: name, Build: build, At: build.StartedAt})
}

// ReserveBuild gives the template of that name, which it creates if need be, a build that waits for
// StartBuild. It returns the build's ID.
func (o *Owner) ReserveBuild(team, name string, r state.Reservation) (state.Template, string, error) {
	r.BuildID, r.At = uuid.NewString(), term.Now()
	if err := o.term.Log.Apply(state.ReserveBuild{Team: team, Name: name, NewID: ids.New(ids.Template), Reservation: r, At: r.At}); err != nil {
		return state.Template{}, "", err
	}
	for t := range o.term.View().Templates().OfTeam(team) {
		if t.Name == name {
			return t, r.BuildID, nil
		}
	}
	return state.Template{}, "", state.ErrBuildGone
}

// StartBuild gives a reserved build its recipe.
func (o *Owner) StartBuild(team, ref, buildID string, r state.Recipe, noCache bool) error {
	o.starting.Lock()
	defer o.starting.Unlock()
	view := o.term.View()
	t, err := view.Templates().Find(team, ref)
	if err != nil {
		return err
	}
	if _, _, started := view.Templates().Build(t, buildID); started {
		return rpc.Errorf(rpc.Conflict, "the build has already started")
	}
	i := slices.IndexFunc(t.Reservations, func(r state.Reservation) bool { return r.BuildID == buildID })
	if i < 0 {
		return state.ErrNotReserved
	}
	reserved := t.Reservations[i]
	r.Machine, r.FreeDiskMiB, r.MaxSize = reserved.Machine, reserved.FreeDiskMiB, reserved.MaxSize
	build, err := newBuild(view, team, r)
	if err != nil {
		return err
	}
	build.ID, build.NoCache = buildID, noCache
	// Several clients may ask for the same build at once. The last one's replaces the others, and answers to their IDs.
	tagged, _ := view.Templates().Find(team, t.ID+":"+reserved.Tags[0])
	if old := tagged.Attempt; tagged.Building() && sameRecipe(old.Recipe, r) && slices.Equal(old.OtherTags, reserved.Tags[1:]) {
		build.Replaces = slices.Concat(old.Replaces[max(0, len(old.Replaces)+1-maxReplaced):], []string{old.ID})
		build.NoCache = noCache || old.NoCache
	}
	o.logins.add(build)
	return o.term.Log.Apply(state.StartReserved{Team: team, TemplateID: t.ID, Build: build})
}

// AssignTags points tags at the build that ref starts, and returns that build's ID.
func (o *Owner) AssignTags(team, ref string, tags []string) (string, error) {
	t, err := o.term.View().Templates().Resolve(team, ref)
	if err != nil {
		return "", err
	}
	if t.Active.ID == "" {
		return "", rpc.Errorf(rpc.NotFound, "template %q has no finished build to tag", t.Name)
	}
	return t.Active.ID, o.term.Log.Apply(state.AssignTags{Team: team, Source: t.ID, BuildID: t.Active.ID, Tags: tags, At: term.Now()})
}

// RemoveTags deletes a template's tags. Their sandboxes live on.
func (o *Owner) RemoveTags(team, ref string, tags []string) error {
	t, err := o.term.View().Templates().Find(team, ref)
	if err != nil {
		return err
	}
	return o.term.Log.Apply(state.RemoveTags{Team: team, TemplateID: t.ID, Tags: tags, At: term.Now()})
}

// DeleteTemplate deletes a template that no pool uses, and abandons its build. Its sandboxes live on.
func (o *Owner) DeleteTemplate(team, ref string) error {
	t, err := o.term.View().Templates().Find(team, ref)
	if err != nil {
		return err
	}
	return o.term.Log.Apply(state.DeleteTemplate{Team: team, ID: t.ID, At: term.Now()})
}

// AwaitBuild returns when the build is no longer running, or when ctx or the term ends.
func (o *Owner) AwaitBuild(ctx context.Context, team, templateID, buildID string) {
	_ = o.term.Await(ctx, func(view state.View) bool { return !isBuilding(view, team, templateID, buildID) })
}

func isBuilding(view state.View, team, templateID, buildID string) bool {
	t, _ := view.Templates().Find(team, templateID)
	return t.Building() && t.Attempt.ID == buildID
}
