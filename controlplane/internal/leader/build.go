package leader

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

const (
	// maxBuildTries bounds how often restarts and outages make a build start over.
	maxBuildTries = 5
	// buildHostTimeout is how long a build waits for a host. The base template's waits for ever.
	buildHostTimeout = 10 * time.Minute
	buildTimeout     = 2 * time.Hour
	baseRetryDelay   = 10 * time.Second
	maxBuildText     = 64 << 10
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
		finish := func(c state.Capture, result hostrpc.BuildResult) error {
			if result.Failure != "" {
				l.logger.Warn("template build failed", "template", t.Name, "failure", result.Failure)
			}
			return l.log.Apply(state.FinishBuild{
				TemplateID: t.ID, BuildID: buildID, Capture: c, Failure: tail(result.Failure), Log: tail(result.Log), At: now(),
			})
		}
		err := l.tryBuild(ctx, t, finish)
		var final buildFailure
		switch {
		case err == nil || ctx.Err() != nil:
			return err
		case !errors.As(err, &final) && t.Attempt.Tries+1 < maxBuildTries:
			return err
		}
		return finish(state.Capture{}, hostrpc.BuildResult{Failure: err.Error()})
	})
}

// buildFailure is an error that another try would meet again.
type buildFailure struct{ error }

func tail(s string) string { return strings.ToValidUTF8(s[max(0, len(s)-maxBuildText):], "\uFFFD") }

func (l *Leader) tryBuild(ctx context.Context, t state.Template, finish func(state.Capture, hostrpc.BuildResult) error) error {
	b := t.Attempt
	if b.Tries >= maxBuildTries {
		return buildFailure{fmt.Errorf("the build was interrupted %d times", b.Tries)}
	}
	req, suitable := hostrpc.BuildRequest{Run: b.Recipe.Run}, func(h fleet.Status) bool { return h.HasBaseImage }
	hostCtx := ctx
	if b.Recipe.Image != "" {
		img, release, err := l.pullImage(ctx, t.Team, b.Recipe.Image, l.images.lent(b.ID), nil)
		if err != nil {
			return buildFailure{err}
		}
		defer release()
		if b.Traits, err = inherit(imageTraits(img.Capture.Machine.DiskMiB), b.Recipe); err != nil {
			return buildFailure{err}
		}
		req.From, req.Env, suitable = img.Capture.ID, b.Recipe.Env, func(h fleet.Status) bool { return h.Class.Arch == img.Capture.Class.Arch }
	}
	if b.Parent != "" {
		parent, err := l.awaitParent(ctx, t.Team, b.Parent)
		if err != nil {
			return err
		}
		if b.Traits, err = inherit(parent.traits(), b.Recipe); err != nil {
			return buildFailure{err}
		}
		from := parent.captures[0]
		req.From, req.Env, suitable = from.ID, b.Recipe.Env, func(h fleet.Status) bool { return h.Class.Arch == from.Class.Arch }
		var cancel context.CancelFunc
		hostCtx, cancel = context.WithTimeout(ctx, buildHostTimeout)
		defer cancel()
	}
	host, err := l.awaitHost(hostCtx, suitable)
	if err != nil {
		return buildFailure{fmt.Errorf("no host could run the build within %v", buildHostTimeout)}
	}
	if err := l.log.Apply(state.TryBuild{TemplateID: t.ID, BuildID: b.ID, From: req.From, Traits: b.Traits}); err != nil {
		return err
	}
	return l.buildOn(ctx, host, t.Team, req, b.Traits, finish)
}

// awaitParent waits until the parent's own build has ended, and its capture is in the store.
func (l *Leader) awaitParent(ctx context.Context, team, id string) (parent source, err error) {
	var missing error
	if err := l.await(ctx, func(view state.View) bool {
		if parent, missing = findSource(view, team, id); missing != nil {
			return true
		}
		return !parent.template.Building() && (len(parent.captures) == 0 || parent.captures[0].Durable())
	}); err != nil {
		return parent, err
	}
	if missing != nil {
		return parent, buildFailure{errors.New("the parent was deleted before the build began")}
	}
	if len(parent.captures) == 0 {
		return parent, buildFailure{unbuilt(parent.template)}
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

// buildOn runs a build. The host is not told to forget the capture until record has returned.
func (l *Leader) buildOn(ctx context.Context, host fleet.Status, team string, req hostrpc.BuildRequest, traits state.Traits,
	record func(state.Capture, hostrpc.BuildResult) error,
) error {
	release, err := l.acquire(ctx, l.buildSlots)
	if err != nil {
		return err
	}
	defer release()
	req.Capture, req.Machine = ids.New(ids.Built), traits.Machine
	req.StartCommand, req.ReadyCommand = traits.StartCommand, traits.ReadyCommand
	l.mu.Lock()
	l.building[req.Capture] = host.ID
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.building, req.Capture)
	}()

	limited, cancel := context.WithTimeout(ctx, buildTimeout)
	defer cancel()
	result, err := fleet.Call(limited, l.fleet, host.ID, hostrpc.Build, req)
	switch {
	case err == nil:
	case errors.Is(limited.Err(), context.DeadlineExceeded):
		return buildFailure{fmt.Errorf("the build did not finish within %v", buildTimeout)}
	case fleet.Broken(err), errors.Is(err, rpc.Busy), errors.Is(err, rpc.Unavailable):
		return hostError("build", host.ID, err)
	default:
		return buildFailure{hostError("build", host.ID, err)}
	}
	if result.Failure != "" {
		return record(state.Capture{}, result)
	}
	crashpoint.Reach("build-captured")
	l.fleet.Remember(host.ID, req.Capture)
	return record(state.Capture{ID: req.Capture, Team: team, Class: host.Class, Machine: req.Machine, Parent: req.From, CreatedAt: now()}, result)
}

// classCapture starts to give the template's active build a capture for the class of a ready host.
// It boots the disk that the build made and runs the start command, so no step runs twice.
func (l *Leader) classCapture(t state.Template) *job {
	active := func(view state.View) bool {
		current, _ := view.Template(t.Team, t.ID)
		return current.Active.ID == t.Active.ID
	}
	return l.jobs.start("capture another class of "+t.Active.ID, func() error {
		return l.while(active, func(ctx context.Context) error {
			src, err := findSource(l.store.View(), t.Team, t.ID)
			if err != nil || l.fleet.Check(src.need()) == nil {
				return err
			}
			from, hosts := src.captures[0], l.fleet.Ready()
			i := slices.IndexFunc(hosts, func(h fleet.Status) bool { return h.Class.Arch == from.Class.Arch })
			if i < 0 {
				return rpc.Errorf(rpc.Unavailable, "template %q was built for %s, and no such host is ready", t.Name, from.Class.Arch)
			}
			return l.buildOn(ctx, hosts[i], t.Team, hostrpc.BuildRequest{From: from.ID}, t.Active.Traits, func(c state.Capture, result hostrpc.BuildResult) error {
				if result.Failure != "" {
					return rpc.Errorf(rpc.Internal, "template %q does not start on %s: %s", t.Name, hosts[i].Class, result.Failure)
				}
				return l.log.Apply(state.AddClassCapture{TemplateID: t.ID, BuildID: t.Active.ID, Capture: c})
			})
		})
	})
}

func (l *Leader) awaitClassCapture(ctx context.Context, t state.Template) error {
	j := l.classCapture(t)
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
		if err = l.fleet.Check(src.need()); errors.Is(err, fleet.ErrNoMatch) {
			l.classCapture(src.template)
			return errors.New(`template "base" is being prepared for a new class of host`)
		}
		return err
	}
	err = l.fleet.Check(fleet.Need{CaptureFor: func(h fleet.Status) (string, bool) { return "", h.HasBaseImage || h.Fault != "" }})
	switch {
	case errors.Is(err, fleet.ErrNoMatch):
		return errors.New("no host has the base image: run `warren setup` on one")
	case err != nil:
		return err
	}
	return unbuilt(src.template)
}
