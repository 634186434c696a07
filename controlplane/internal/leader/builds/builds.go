// Package builds owns templates: their records, tags and uploads, and the builds that make them.
// Builds take no locks, since at most one job runs for each.
package builds

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/images"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/plan"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Images pulls the images that recipes name.
type Images interface {
	Pull(ctx context.Context, team, ref string, login *hostrpc.RegistryLogin, progress func(line string)) (_ images.Pulled, release func(), _ error)
}

// Owner is safe for concurrent use.
type Owner struct {
	term   *term.Term
	loads  *launch.LoadFailures
	work   *hostwork.Owner
	images Images

	buildLogs *buildLogs
	logins    *buildLogins
	// starting is held while a reserved build starts, so that it sees the build that it replaces.
	starting *sync.Mutex
}

// New returns an owner that needs Bind.
func New() Owner {
	return Owner{buildLogs: &buildLogs{}, logins: &buildLogins{byBuild: map[string]buildLogin{}}, starting: &sync.Mutex{}}
}

// Bind sets the term that this copy of the owner works in, and the owners that it calls.
func (o *Owner) Bind(t *term.Term, loads *launch.LoadFailures, work *hostwork.Owner, images Images) {
	o.term, o.loads, o.work, o.images = t, loads, work, images
}

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() {
	return []func(){o.term.Duty(20*time.Millisecond, o.runBuilds), o.term.Duty(time.Second, o.expireCached), o.term.Duty(time.Minute, o.logins.dropEnded)}
}

const (
	// maxBuildTries bounds how often restarts and outages make a build start over.
	maxBuildTries  = 5
	baseRetryDelay = 10 * time.Second
)

// runBuilds is the duty that starts builds, and tries the base template's again if it failed.
func (o *Owner) runBuilds(view state.View, at time.Time) time.Time {
	for t := range view.Templates().Building() {
		o.term.Jobs.Start("build "+t.Attempt.ID, func() error { return o.build(t.Team, t.ID, t.Attempt.ID) })
	}
	base, _ := view.Templates().Find(state.SystemTeam, state.BaseTemplate)
	if base.Attempt.Failure == "" {
		return time.Time{}
	}
	if retry := base.Attempt.FinishedAt.Add(baseRetryDelay); retry.After(at) {
		return retry
	}
	o.term.Jobs.Start("retry "+base.Attempt.ID, func() error {
		if again, _ := o.term.View().Templates().Find(base.Team, base.ID); again.Attempt.ID != base.Attempt.ID {
			return nil
		}
		return o.term.Log.Apply(state.UpdateTemplate{Team: base.Team, ID: base.ID, Name: base.Name, Build: NewBaseBuild(), At: term.Now()})
	})
	return time.Time{}
}

// build makes one try. If it returns an error, the duty starts another.
func (o *Owner) build(team, templateID, buildID string) error {
	return o.term.While(func(view state.View) bool { return isBuilding(view, team, templateID, buildID) }, func(ctx context.Context) error {
		t, _ := o.term.View().Templates().Find(team, templateID)
		if t.Attempt.ID != buildID {
			return nil
		}
		log := o.buildLogs.open(o.term.View(), buildID)
		finish := func(c state.FinishBuild) error {
			c.TemplateID, c.BuildID, c.Log, c.At = t.ID, buildID, log.tail(), term.Now()
			if err := o.term.Log.Apply(c); err != nil {
				return hostwork.Transient{Err: err}
			}
			return nil
		}
		err := o.tryBuild(ctx, t, log, func(c state.Capture, traits state.Traits) error {
			return finish(state.FinishBuild{Capture: c, Traits: &traits})
		})
		switch {
		case err == nil || ctx.Err() != nil:
			return err
		case errors.As(err, new(hostwork.Transient)) && !errors.As(err, new(state.QuotaError)) && t.Attempt.Tries+1 < maxBuildTries:
			log.add(plan.BaseStep, true, "starting over: "+err.Error())
			return err
		}
		o.term.Logger.Warn("template build failed", "template", t.Name, "failure", err)
		failure := state.FinishBuild{Failure: tail(err.Error())}
		if step, ok := errors.AsType[*plan.Error](err); ok {
			failure.FailedStep = step.Step
		}
		return finish(failure)
	})
}

func (o *Owner) tryBuild(ctx context.Context, t state.Template, log *buildLog, record func(state.Capture, state.Traits) error) error {
	b := t.Attempt
	if b.Tries >= maxBuildTries {
		return fmt.Errorf("the build was interrupted %d times", b.Tries)
	}
	if t.Team == state.SystemTeam && t.Name == state.BaseTemplate {
		return o.buildBase(ctx, t, record)
	}
	ctx, cancel := context.WithTimeout(ctx, hostwork.BuildTimeout)
	defer cancel()
	err := (&buildRun{Owner: o, try: ctx, template: t, lines: log, disks: map[*plan.Stage]string{}}).run(record)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("the build did not finish within %v", hostwork.BuildTimeout)
	}
	return err
}

// buildBase makes the built-in template from a host's base image.
func (o *Owner) buildBase(ctx context.Context, t state.Template, record func(state.Capture, state.Traits) error) error {
	anyHost := func(fleet.Status) bool { return true }
	if _, err := o.term.AwaitHost(ctx, anyHost); err != nil {
		return err
	}
	traits := t.Attempt.Traits
	if err := o.term.Log.Apply(state.TryBuild{TemplateID: t.ID, BuildID: t.Attempt.ID, Traits: traits}); err != nil {
		return hostwork.Transient{Err: err}
	}
	return o.work.Build(ctx, anyHost, term.Party{Team: t.Team}, hostwork.ForTemplate(hostrpc.BuildRequest{}, traits), nil, func(_ fleet.Status, c state.Capture, result hostrpc.BuildResult) error {
		if result.Failure != "" {
			return errors.New(result.Failure)
		}
		return record(c, traits)
	})
}

// awaitParent waits until the parent has a capture in the store. If latest is set, or the parent has
// no capture yet, it first waits for the end of the parent's own build.
func (o *Owner) awaitParent(ctx context.Context, child state.Template, ref string, latest bool) (parent launch.Source, err error) {
	var missing error
	if err := o.term.Await(ctx, func(view state.View) bool {
		if parent, missing = launch.FindSource(view, child.Team, ref); missing != nil || parent.Template.ID == child.ID {
			return true
		}
		if len(parent.Captures) == 0 {
			return !parent.Template.Building()
		}
		return parent.Captures[0].Durable() && (!latest || !parent.Template.Building())
	}); err != nil {
		return parent, err
	}
	switch {
	case missing != nil && latest:
		return parent, errors.New("the parent was deleted before the build began")
	case missing != nil:
		return parent, missing
	case parent.Template.ID == child.ID:
		return parent, errors.New("a template cannot be built from itself")
	case len(parent.Captures) == 0:
		return parent, launch.Unbuilt(o.term.Fleet, parent.Template)
	}
	return parent, nil
}

// CaptureForOtherClass starts a job that captures the template's active build anew, on a host with the
// labels that cannot restore it. The job does nothing if a host that can restore it has room.
// It boots the disk that the build made and runs the start command, so no step runs twice.
func (o *Owner) CaptureForOtherClass(t state.Template, selector hostrpc.Labels) *term.Job {
	active := func(view state.View) bool {
		current, _ := view.Templates().Find(t.Team, t.ID)
		return current.Active.ID == t.Active.ID
	}
	return o.term.Jobs.Start("capture another class of "+t.ID+" "+t.Active.ID+" "+selector.String(), func() error {
		return o.term.While(active, func(ctx context.Context) error {
			src, err := launch.FindSource(o.term.View(), t.Team, t.ID)
			if err != nil || len(src.Captures) == 0 {
				return err
			}
			need := src.Need(o.loads, false)
			need.Selector = selector
			room, noHost := o.term.Fleet.Room(need)
			if room {
				return nil
			}
			from := src.Captures[0]
			suits := func(h fleet.Status) bool {
				_, has := need.CaptureFor(h)
				return !has && h.Class.Arch == from.Class.Arch && h.Suits(selector) && o.loads.MayCapture(src.Captures, h)
			}
			if found := slices.ContainsFunc(o.term.Fleet.Ready(), suits); !found && noHost == nil {
				return nil
			} else if !found {
				return cmp.Or(o.loads.GiveUp(src.Captures),
					rpc.Errorf(rpc.Unavailable, "template %q was built for %s, and no such host is ready", t.Name, from.Class.Arch))
			}
			req := hostwork.ForTemplate(hostrpc.BuildRequest{From: from.ID, Egress: launch.NarrowEgress(o.term.View(), t.Team, src.Lineage, hostrpc.Egress{})}, t.Active.Traits)
			return o.work.Build(ctx, suits, term.Party{Team: t.Team}, req, nil, func(host fleet.Status, c state.Capture, result hostrpc.BuildResult) error {
				if result.Failure != "" {
					return rpc.Errorf(rpc.Internal, "template %q does not start on %s: %s", t.Name, host.Class, result.Failure)
				}
				o.loads.NoteCapture(src.Captures, c, host.ID)
				return o.term.Log.Apply(state.AddClassCapture{TemplateID: t.ID, BuildID: t.Active.ID, Capture: c})
			})
		})
	})
}

// AwaitOtherClass waits for CaptureForOtherClass. It is rpc.Busy if ctx ends first.
func (o *Owner) AwaitOtherClass(ctx context.Context, t state.Template, selector hostrpc.Labels) error {
	j := o.CaptureForOtherClass(t, selector)
	select {
	case <-j.Done:
		return j.Err
	case <-ctx.Done():
		return rpc.Errorf(rpc.Busy, "template %q is being prepared for a new class of host", t.Name)
	}
}

// Health returns nil if the base template can start now, and otherwise says why not.
func (o *Owner) Health() error {
	src, err := launch.FindSource(o.term.View(), state.SystemTeam, state.BaseTemplate)
	if err != nil {
		return err
	}
	if len(src.Captures) > 0 {
		if err = o.term.Fleet.Check(src.Need(o.loads, false)); errors.Is(err, fleet.ErrNoMatch) {
			o.CaptureForOtherClass(src.Template, nil)
			return errors.New(`template "base" is being prepared for a new class of host`)
		}
		return err
	}
	if err := o.term.Fleet.Check(fleet.NeedAny(nil)); err != nil {
		return err
	}
	return launch.Unbuilt(o.term.Fleet, src.Template)
}
