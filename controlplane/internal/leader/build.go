package leader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/plan"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

const (
	// maxBuildTries bounds how often restarts and outages make a build start over.
	maxBuildTries = 5
	// buildHostTimeout is how long a build waits for a host. The base template's waits for ever.
	buildHostTimeout = 10 * time.Minute
	buildTimeout     = 2 * time.Hour
	baseRetryDelay   = 10 * time.Second
)

// runBuilds is the duty that starts builds, and tries the base template's again if it failed.
func (l *Leader) runBuilds(view state.View, at time.Time) time.Time {
	for t := range view.TemplatesBuilding() {
		l.jobs.start("build "+t.Attempt.ID, func() error { return l.build(t.Team, t.ID, t.Attempt.ID) })
	}
	base, _ := view.Template(state.SystemTeam, state.BaseTemplate)
	if base.Attempt.Failure == "" {
		return time.Time{}
	}
	if retry := base.Attempt.FinishedAt.Add(baseRetryDelay); retry.After(at) {
		return retry
	}
	l.jobs.start("retry "+base.Attempt.ID, func() error {
		if again, _ := l.store.View().Template(base.Team, base.ID); again.Attempt.ID != base.Attempt.ID {
			return nil
		}
		return l.log.Apply(state.UpdateTemplate{Team: base.Team, ID: base.ID, Name: base.Name, Build: newBaseBuild(), At: now()})
	})
	return time.Time{}
}

// while runs f with a context that ends once wanted no longer holds, and then reports no error.
func (l *Leader) while(wanted func(state.View) bool, f func(context.Context) error) error {
	ctx, cancel := context.WithCancel(l.ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		_ = l.await(ctx, func(view state.View) bool { return !wanted(view) })
		cancel()
	})
	err := f(ctx)
	cancel()
	wg.Wait()
	if !wanted(l.store.View()) {
		return nil
	}
	return err
}

// build makes one try. If it returns an error, the duty starts another.
func (l *Leader) build(team, templateID, buildID string) error {
	return l.while(func(view state.View) bool { return isBuilding(view, team, templateID, buildID) }, func(ctx context.Context) error {
		t, _ := l.store.View().Template(team, templateID)
		if t.Attempt.ID != buildID {
			return nil
		}
		log := l.buildLogs.open(l.store.View(), buildID)
		finish := func(c state.FinishBuild) error {
			c.TemplateID, c.BuildID, c.Log, c.At = t.ID, buildID, log.tail(), now()
			if err := l.log.Apply(c); err != nil {
				return passing{err}
			}
			return nil
		}
		err := l.tryBuild(ctx, t, log, func(c state.Capture, traits state.Traits) error {
			return finish(state.FinishBuild{Capture: c, Traits: &traits})
		})
		switch {
		case err == nil || ctx.Err() != nil:
			return err
		case errors.As(err, new(passing)) && !errors.As(err, new(state.QuotaError)) && t.Attempt.Tries+1 < maxBuildTries:
			log.add(plan.BaseStep, true, "starting over: "+err.Error())
			return err
		}
		l.logger.Warn("template build failed", "template", t.Name, "failure", err)
		failure := state.FinishBuild{Failure: tail(err.Error())}
		if step, ok := errors.AsType[*plan.Error](err); ok {
			failure.FailedStep = step.Step
		}
		return finish(failure)
	})
}

// passing is an error of a build that another try may not meet. All others are final.
type passing struct{ error }

func (p passing) Unwrap() error { return p.error }

func buildHostError(host string, err error) error {
	if fleet.Broken(err) || errors.Is(err, rpc.Busy) || errors.Is(err, rpc.Unavailable) {
		return passing{hostError("build", host, err)}
	}
	return hostError("build", host, err)
}

func (l *Leader) tryBuild(ctx context.Context, t state.Template, log *buildLog, record func(state.Capture, state.Traits) error) error {
	b := t.Attempt
	if b.Tries >= maxBuildTries {
		return fmt.Errorf("the build was interrupted %d times", b.Tries)
	}
	if t.Team == state.SystemTeam && t.Name == state.BaseTemplate {
		return l.buildBase(ctx, t, record)
	}
	ctx, cancel := context.WithTimeout(ctx, buildTimeout)
	defer cancel()
	err := (&buildRun{Leader: l, try: ctx, template: t, lines: log, disks: map[*plan.Stage]string{}}).run(record)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("the build did not finish within %v", buildTimeout)
	}
	return err
}

// buildBase makes the built-in template from a host's base image.
func (l *Leader) buildBase(ctx context.Context, t state.Template, record func(state.Capture, state.Traits) error) error {
	host, err := l.awaitHost(ctx, func(fleet.Status) bool { return true })
	if err != nil {
		return err
	}
	traits := t.Attempt.Traits
	if err := l.log.Apply(state.TryBuild{TemplateID: t.ID, BuildID: t.Attempt.ID, Traits: traits}); err != nil {
		return passing{err}
	}
	return l.buildOn(ctx, host, t.Team, forTemplate(hostrpc.BuildRequest{}, traits), nil, func(c state.Capture, result hostrpc.BuildResult) error {
		if result.Failure != "" {
			return errors.New(result.Failure)
		}
		return record(c, traits)
	})
}

// awaitParent waits until the parent has a capture in the store. If latest is set, or the parent has
// no capture yet, it first waits for the end of the parent's own build.
func (l *Leader) awaitParent(ctx context.Context, child state.Template, ref string, latest bool) (parent source, err error) {
	var missing error
	if err := l.await(ctx, func(view state.View) bool {
		if parent, missing = findSource(view, child.Team, ref); missing != nil || parent.template.ID == child.ID {
			return true
		}
		if len(parent.captures) == 0 {
			return !parent.template.Building()
		}
		return parent.captures[0].Durable() && (!latest || !parent.template.Building())
	}); err != nil {
		return parent, err
	}
	switch {
	case missing != nil && latest:
		return parent, errors.New("the parent was deleted before the build began")
	case missing != nil:
		return parent, missing
	case parent.template.ID == child.ID:
		return parent, errors.New("a template cannot be built from itself")
	case len(parent.captures) == 0:
		return parent, l.unbuilt(parent.template)
	}
	return parent, nil
}

func (l *Leader) awaitHost(ctx context.Context, suitable func(fleet.Status) bool) (fleet.Status, error) {
	need := fleet.Need{CaptureFor: func(h fleet.Status) (string, bool) { return "", suitable(h) }}
	for {
		changed := l.fleet.Changed()
		if hosts, err := l.fleet.Candidates(ctx, need); err == nil {
			return hosts[0], nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fleet.Status{}, ctx.Err()
		}
	}
}

// forTemplate makes the request one for a template's capture.
func forTemplate(req hostrpc.BuildRequest, traits state.Traits) hostrpc.BuildRequest {
	req.Capture, req.Machine = ids.New(ids.Built), traits.Machine
	req.StartCommand, req.ReadyCommand, req.StartEnv = traits.StartCommand, traits.ReadyCommand, traits.BuildEnv
	return req
}

// expect keeps the host from being told to forget captures that it is about to make, until release.
func (l *Leader) expect(host string, captures ...string) (release func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, id := range captures {
		l.building[id] = host
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		for _, id := range captures {
			delete(l.building, id)
		}
	}
}

// buildOn runs a build. The host is not told to forget its captures until record has returned.
func (l *Leader) buildOn(ctx context.Context, host fleet.Status, team string, req hostrpc.BuildRequest, onOutput func(hostrpc.BuildOutput),
	record func(state.Capture, hostrpc.BuildResult) error,
) error {
	release, err := l.acquire(ctx, l.buildSlots)
	if err != nil {
		return err
	}
	defer release()
	captures := []string{req.Capture}
	for _, step := range req.Steps {
		captures = append(captures, step.Capture)
	}
	defer l.expect(host.ID, slices.DeleteFunc(captures, func(id string) bool { return id == "" })...)()
	links, reads := linksOfBuild(l.store.View(), req)
	defer l.logins.give(host.ID, team, reads)()

	if onOutput == nil {
		onOutput = func(hostrpc.BuildOutput) {}
	}
	limited, cancel := context.WithTimeout(ctx, buildTimeout)
	defer cancel()
	result, err := hostrpc.Build.Call(limited, l.hostClient(host.ID), req, onOutput)
	if err != nil {
		return buildHostError(host.ID, err)
	}
	if result.Failure == "" && req.Capture != "" {
		crashpoint.Reach("build-captured")
		l.fleet.Remember(host.ID, req.Capture)
	}
	return record(state.Capture{ID: req.Capture, Team: team, Class: host.Class, Machine: req.Machine, Parent: req.From, Links: links, CreatedAt: now()}, result)
}

// classCapture starts to give the template's active build a capture for a ready host with the labels
// that is of another class or failed to load it, unless a host that can restore it has room.
// It boots the disk that the build made and runs the start command, so no step runs twice.
func (l *Leader) classCapture(t state.Template, selector hostrpc.Labels) *job {
	active := func(view state.View) bool {
		current, _ := view.Template(t.Team, t.ID)
		return current.Active.ID == t.Active.ID
	}
	return l.jobs.start("capture another class of "+t.ID+" "+t.Active.ID+" "+selector.String(), func() error {
		return l.while(active, func(ctx context.Context) error {
			src, err := findSource(l.store.View(), t.Team, t.ID)
			if err != nil || len(src.captures) == 0 {
				return err
			}
			need := l.need(src.launch, false)
			need.Selector = selector
			room, noHost := l.fleet.Room(need)
			if room {
				return nil
			}
			from, hosts := src.captures[0], l.fleet.Ready()
			i := slices.IndexFunc(hosts, func(h fleet.Status) bool {
				_, has := need.CaptureFor(h)
				return !has && h.Class.Arch == from.Class.Arch && h.Labels.Match(selector) && l.loads.mayCapture(src.captures, h)
			})
			if i < 0 && noHost == nil {
				return nil
			} else if i < 0 {
				return cmp.Or(l.loads.giveUp(src.captures),
					rpc.Errorf(rpc.Unavailable, "template %q was built for %s, and no such host is ready", t.Name, from.Class.Arch))
			}
			req := forTemplate(hostrpc.BuildRequest{From: from.ID, Egress: within(l.store.View(), t.Team, src.Lineage, hostrpc.Egress{})}, t.Active.Traits)
			return l.buildOn(ctx, hosts[i], t.Team, req, nil, func(c state.Capture, result hostrpc.BuildResult) error {
				if result.Failure != "" {
					return rpc.Errorf(rpc.Internal, "template %q does not start on %s: %s", t.Name, hosts[i].Class, result.Failure)
				}
				l.loads.noteCapture(src.captures, c, hosts[i].ID)
				return l.log.Apply(state.AddClassCapture{TemplateID: t.ID, BuildID: t.Active.ID, Capture: c})
			})
		})
	})
}

func (l *Leader) awaitClassCapture(ctx context.Context, t state.Template, selector hostrpc.Labels) error {
	j := l.classCapture(t, selector)
	select {
	case <-j.done:
		return j.err
	case <-ctx.Done():
		return rpc.Errorf(rpc.Busy, "template %q is being prepared for a new class of host", t.Name)
	}
}

// Health returns nil if the base template can start now, and otherwise says why not.
func (l *Leader) Health() error {
	src, err := findSource(l.store.View(), state.SystemTeam, state.BaseTemplate)
	if err != nil {
		return err
	}
	if len(src.captures) > 0 {
		if err = l.fleet.Check(l.need(src.launch, false)); errors.Is(err, fleet.ErrNoMatch) {
			l.classCapture(src.template, nil)
			return errors.New(`template "base" is being prepared for a new class of host`)
		}
		return err
	}
	if err := l.fleet.Check(needAny(nil)); err != nil {
		return err
	}
	return l.unbuilt(src.template)
}
