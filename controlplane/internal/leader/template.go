package leader

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/google/uuid"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// NewBase returns the record of the built-in template, whose build waits for a host.
func NewBase() state.Template {
	at := now()
	return state.Template{ID: ids.New(ids.Template), Team: state.SystemTeam, Name: state.BaseTemplate, Attempt: newBaseBuild(), CreatedAt: at, UpdatedAt: at}
}

func newBaseBuild() state.Build {
	machine := hostrpc.Machine{CPUs: 2, MemoryMiB: 512, DiskMiB: hostrpc.BaseDiskMiB}
	return state.Build{ID: uuid.NewString(), Recipe: state.Recipe{Machine: machine}, Traits: state.Traits{Machine: machine}, StartedAt: now()}
}

// traits returns what the source passes on to a template that is built from it.
func (src source) traits() state.Traits {
	if src.template.ID != "" {
		return src.template.InForce().Traits
	}
	return state.Traits{Machine: src.captures[0].Machine}
}

func inherit(parent state.Traits, r state.Recipe) (state.Traits, error) {
	t := state.Traits{
		Machine: hostrpc.Machine{
			CPUs:      cmp.Or(r.Machine.CPUs, parent.Machine.CPUs),
			MemoryMiB: cmp.Or(r.Machine.MemoryMiB, parent.Machine.MemoryMiB),
			DiskMiB:   cmp.Or(r.Machine.DiskMiB, parent.Machine.DiskMiB),
		},
		Env:          mergeEnv(parent.Env, r.Env),
		StartCommand: cmp.Or(r.StartCommand, parent.StartCommand),
		ReadyCommand: cmp.Or(r.ReadyCommand, parent.ReadyCommand),
	}
	if t.Machine.DiskMiB < parent.Machine.DiskMiB {
		return t, rpc.Errorf(rpc.Invalid, "disk_mb is %d, and cannot be less than the parent's %d", t.Machine.DiskMiB, parent.Machine.DiskMiB)
	}
	var err error
	t.Drives, err = inheritDrives(parent.Drives, r.Drives)
	return t, err
}

func newBuild(view state.View, team string, r state.Recipe) (state.Build, error) {
	if err := checkBuildQueue(view, team); err != nil {
		return state.Build{}, err
	}
	if r.Image != "" || r.Dockerfile != "" {
		traits, err := inherit(imageTraits(hostrpc.BaseDiskMiB), r)
		return state.Build{ID: uuid.NewString(), Recipe: r, Traits: traits, StartedAt: now()}, err
	}
	parent, err := findSource(view, team, cmp.Or(r.From, state.BaseTemplate))
	if err != nil {
		return state.Build{}, err
	}
	traits, err := inherit(parent.traits(), r)
	return state.Build{ID: uuid.NewString(), Recipe: r, Traits: traits, Parent: parent.TemplateID, StartedAt: now()}, err
}

// CreateTemplate records a template, whose build then runs in the background.
func (l *Leader) CreateTemplate(team, name string, r state.Recipe) (state.Template, error) {
	build, err := newBuild(l.store.View(), team, r)
	if err != nil {
		return state.Template{}, err
	}
	l.images.lend(build)
	t := state.Template{ID: ids.New(ids.Template), Team: team, Name: name, Attempt: build, CreatedAt: build.StartedAt, UpdatedAt: build.StartedAt}
	return t, l.log.Apply(state.AddTemplate{Template: t})
}

// UpdateTemplate renames a template. It also builds it anew, unless the recipe is that of the
// latest build and that has not failed. The active build serves until the new one is ready.
func (l *Leader) UpdateTemplate(team, ref, name string, r state.Recipe) (state.Template, error) {
	view := l.store.View()
	t, err := view.Template(team, ref)
	if err != nil {
		return t, err
	}
	update := state.UpdateTemplate{Team: team, ID: t.ID, Name: name, At: now(), RememberName: true}
	if last := t.Latest(); t.Team == team && (last.ID == "" || last.Failure != "" || r.Pull.Again || !sameRecipe(last.Recipe, r)) {
		if update.Build, err = newBuild(view, team, r); err != nil {
			return t, err
		}
	}
	l.images.lend(update.Build)
	if err := l.log.Apply(update); err != nil {
		return t, err
	}
	return l.store.View().Template(team, t.ID)
}

func sameRecipe(a, b state.Recipe) bool {
	return a.From == b.From && a.Image == b.Image && a.Machine == b.Machine && maps.Equal(a.Env, b.Env) && slices.Equal(a.Run, b.Run) &&
		a.StartCommand == b.StartCommand && a.ReadyCommand == b.ReadyCommand && a.Builder == b.Builder && slices.Equal(a.Drives, b.Drives) &&
		a.Dockerfile == b.Dockerfile && a.Context == b.Context && a.Target == b.Target && maps.Equal(a.BuildArgs, b.BuildArgs)
}

// DeleteTemplate deletes a template that no pool uses, and abandons its build. Its sandboxes live on.
func (l *Leader) DeleteTemplate(team, ref string) error {
	t, err := l.store.View().Template(team, ref)
	if err != nil {
		return err
	}
	return l.log.Apply(state.DeleteTemplate{Team: team, ID: t.ID, At: now()})
}

// AwaitBuild returns when the build is no longer running, or when ctx or the term ends.
func (l *Leader) AwaitBuild(ctx context.Context, team, templateID, buildID string) {
	_ = l.await(ctx, func(view state.View) bool { return !isBuilding(view, team, templateID, buildID) })
}

func isBuilding(view state.View, team, templateID, buildID string) bool {
	t, _ := view.Template(team, templateID)
	return t.Building() && t.Attempt.ID == buildID
}
