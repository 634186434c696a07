package builds

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/images"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/plan"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// buildRun is one try of a build. It implements plan.Sources.
type buildRun struct {
	*Owner
	try      context.Context
	template state.Template
	lines    *buildLog
	// disks holds the result of each stage that has run.
	disks  map[*plan.Stage]string
	drives newDrives
	// lineage is that of all the snapshots and templates that the plan reads.
	lineage state.Lineage
}

// run builds the template, and calls record with the result while the host still holds it.
func (r *buildRun) run(record func(state.Capture, state.Traits) error) error {
	b := r.template.Attempt
	if err := r.term.Log.Apply(state.TryBuild{TemplateID: r.template.ID, BuildID: b.ID, Traits: b.Traits}); err != nil {
		return hostwork.Transient{Err: err}
	}
	last, err := plan.Make(b.Recipe, b.Parent, r)
	if err != nil {
		return err
	}
	traits, err := inherit(last.Base.Traits, b.Recipe)
	if err != nil {
		return err
	}
	if traits.Entrypoint && len(last.Defaults.Command.Argv()) == 0 {
		return errors.New("entrypoint is set, but the template has no ENTRYPOINT and no CMD; if an earlier release built its parent, build that again")
	}
	traits.BuildEnv, traits.Lineage = last.BuildEnv, r.lineage
	traits.Shell, traits.OnBuild = last.Shell, last.OnBuild
	if err := r.pullDrives(last); err != nil {
		return err
	}
	var req hostrpc.BuildRequest
	var steps []layer
	if b.Recipe.FreeDiskMiB > 0 {
		// The disk grows once the steps are done, by enough to pay for the file system's own tables.
		req.From, err = r.disk(last)
		traits.Machine.DiskMiB += b.Recipe.FreeDiskMiB + b.Recipe.FreeDiskMiB/8
	} else {
		req.From, steps, err = r.uncached(last, traits.Machine)
	}
	if err != nil {
		return err
	}
	req.Defaults = &last.Defaults
	return r.execute(last, hostwork.ForTemplate(req, traits), steps, func(c state.Capture) error { return record(c, traits) })
}

// Arch implements plan.Sources.
func (r *buildRun) Arch() (string, error) {
	host, err := r.host("")
	return host.Class.Arch, err
}

// suits says which hosts may work for the build. An empty arch accepts any.
func (r *buildRun) suits(arch string) func(fleet.Status) bool {
	selector := launch.SelectorFor(r.term.View(), r.template.Team, r.lineage)
	return func(h fleet.Status) bool { return (arch == "" || h.Class.Arch == arch) && h.Suits(selector) }
}

// runOnHost waits for a host that can run the stage's guests, and then for its turn on any such host.
func (r *buildRun) runOnHost(s *plan.Stage, req hostrpc.BuildRequest, onOutput func(hostrpc.BuildOutput),
	record func(fleet.Status, state.Capture, hostrpc.BuildResult) error,
) error {
	arch := s.Base.Capture.Class.Arch
	if _, err := r.host(arch); err != nil {
		return err
	}
	req.Egress = launch.NarrowEgress(r.term.View(), r.template.Team, r.lineage, hostrpc.Egress{})
	return r.work.Build(r.try, r.suits(arch), term.Party{Team: r.template.Team}, req, onOutput, record)
}

func (r *buildRun) host(arch string) (fleet.Status, error) {
	ctx, cancel := context.WithTimeout(r.try, hostwork.HostTimeout)
	defer cancel()
	selector := launch.SelectorFor(r.term.View(), r.template.Team, r.lineage)
	host, err := r.term.AwaitHost(ctx, r.suits(arch))
	if err != nil && len(selector) > 0 {
		return host, fmt.Errorf("no host with %s could run the build within %v", selector.Wish(), hostwork.HostTimeout)
	} else if err != nil {
		return host, fmt.Errorf("no host could run the build within %v", hostwork.HostTimeout)
	}
	return host, nil
}

// Template implements plan.Sources.
func (r *buildRun) Template(ref string) (plan.Base, error) {
	// Only the recipe's own parent is known not to be waiting for this build in turn.
	parent, err := r.awaitParent(r.try, r.template, ref, ref == r.template.Attempt.Parent)
	if err != nil {
		return plan.Base{}, err
	}
	if r.lineage, err = r.lineage.With(parent.Lineage); err != nil {
		return plan.Base{}, err
	}
	traits := state.Traits{Machine: parent.Captures[0].Machine}
	if parent.Template.ID != "" {
		traits = parent.Template.Active.Traits
	}
	return r.base(plan.Base{Capture: parent.Captures[0], Traits: traits})
}

// Image implements plan.Sources.
func (r *buildRun) Image(ref string) (plan.Base, error) {
	if err := r.term.View().Templates().CheckBuildImage(r.template, ref); err != nil {
		return plan.Base{}, err
	}
	if _, err := r.host(""); err != nil {
		return plan.Base{}, err
	}
	r.lines.add(plan.BaseStep, true, fmt.Sprintf("pulling %.300s", ref))
	login := r.logins.find(r.template.Attempt.ID)
	image, release, err := r.images.Pull(r.try, r.template.Team, ref, login, func(line string) { r.lines.add(plan.BaseStep, false, line) })
	if err != nil {
		return plan.Base{}, err
	}
	defer release()
	return r.base(plan.Base{Capture: image.Capture, Traits: images.Traits(image.Capture.Machine.DiskMiB), Config: image.Config})
}

// base holds the base's capture, and reads its defaults.
func (r *buildRun) base(base plan.Base) (plan.Base, error) {
	if err := r.hold(state.HoldForBuild{Hold: []string{base.Capture.ID}}); err != nil {
		return base, err
	}
	host, err := r.host(base.Capture.Class.Arch)
	if err != nil {
		return base, err
	}
	if base.Defaults, err = fleet.Call(r.try, r.term.Fleet, host.ID, hostrpc.ReadDefaults, hostrpc.CaptureRef{Capture: base.Capture.ID}); err != nil {
		return base, hostwork.BuildError(host.ID, err)
	}
	return base, nil
}

func (r *buildRun) hold(c state.HoldForBuild) error {
	c.TemplateID, c.BuildID = r.template.ID, r.template.Attempt.ID
	if err := r.term.Log.Apply(c); err != nil {
		return hostwork.Transient{Err: err}
	}
	return nil
}

// disk returns the capture of the disk that a stage leaves, and runs what the cache lacks of it.
func (r *buildRun) disk(s *plan.Stage) (string, error) {
	if id, ok := r.disks[s]; ok {
		return id, nil
	}
	given, inherited := r.template.Attempt.Recipe.Machine, s.Base.Traits.Machine
	machine := hostrpc.Machine{
		CPUs: cmp.Or(given.CPUs, inherited.CPUs), MemoryMiB: cmp.Or(given.MemoryMiB, inherited.MemoryMiB), DiskMiB: max(given.DiskMiB, inherited.DiskMiB),
	}
	id, steps, err := r.uncached(s, machine)
	if err == nil && len(steps) > 0 {
		err = r.execute(s, hostrpc.BuildRequest{From: id, Machine: machine}, steps, nil)
	}
	for _, step := range steps {
		id = cmp.Or(step.Capture, id)
	}
	r.disks[s] = id
	return id, err
}

// layer is a step that has to run, with the key under which its capture is then cached.
type layer struct {
	hostrpc.Step
	id, key string
}

// uncached returns a stage's steps from the first that the cache lacks, and the capture before them.
// A key holds the ID of the capture before its step, so a step that runs again makes all later ones run.
func (r *buildRun) uncached(s *plan.Stage, machine hostrpc.Machine) (from string, rest []layer, err error) {
	if from = s.Base.Capture.ID; s.Parent != nil {
		if from, err = r.disk(s.Parent); err != nil {
			return "", nil, err
		}
	}
	actions, contents, err := r.resolve(s)
	if err != nil {
		return "", nil, err
	}
	var used []state.Cached
	view, before, force := r.term.View(), from, r.template.Attempt.NoCache
	for i, step := range s.Steps {
		next := layer{Step: hostrpc.Step{Title: step.Title, Action: actions[i]}, id: step.ID}
		if force = force || step.Force; step.Empty() {
			if len(rest) == 0 {
				r.lines.add(step.ID, true, step.Title)
			} else {
				rest = append(rest, next)
			}
			continue
		}
		// The plan's action names no upload, so the same files count as the same in any of them.
		meaning, err := json.Marshal([]any{hostrpc.StepVersion, before, machine.DiskMiB, step.Action, contents[i], r.drivesFor(s, before)})
		if err != nil {
			return "", nil, err
		}
		next.key = ids.Hash(string(meaning))
		if entry, ok := view.Templates().Cached(r.template.Team, next.key); ok && !force {
			r.lines.add(step.ID, true, step.Title+" is cached")
			from, before, used = entry.Capture, entry.Capture, append(used, r.layerEntry(next.key, entry.Capture))
			continue
		}
		next.Capture = ids.New(ids.Built)
		before, rest = next.Capture, append(rest, next)
	}
	if len(used) > 0 {
		err = r.hold(state.HoldForBuild{Cached: used})
	}
	if err == nil {
		err = r.prepare(s, from, rest)
	}
	return from, rest, err
}

func (r *buildRun) layerEntry(key, capture string) state.Cached {
	return state.Cached{Team: r.template.Team, Key: key, Capture: capture, Templates: []string{r.template.ID}, ExpiresAt: term.Now().Add(state.LayerKeptFor)}
}

// execute runs the steps on a host, and caches those that succeed even if a later one fails. If the
// request makes a template's capture, that goes to record.
func (r *buildRun) execute(s *plan.Stage, req hostrpc.BuildRequest, steps []layer, record func(state.Capture) error) error {
	req.Drives = r.drivesFor(s, req.From)
	for _, step := range steps {
		req.Steps = append(req.Steps, step.Step)
	}
	stepID := func(i int) string {
		if i < 0 || i >= len(steps) {
			return plan.FinalizeStep
		}
		return steps[i].id
	}
	onOutput := func(o hostrpc.BuildOutput) { r.lines.add(stepID(o.Step), o.Title, o.Lines...) }
	return r.runOnHost(s, req, onOutput, func(host fleet.Status, c state.Capture, result hostrpc.BuildResult) error {
		if err := r.checkStepVersion(host.ID, result); err != nil && len(steps) > 0 {
			return err
		}
		var made state.HoldForBuild
		for i, step := range steps[:min(result.Done, len(steps))] {
			if step.Capture != "" {
				disk := c
				disk.ID, disk.DiskOnly, c.Parent = step.Capture, true, step.Capture
				made.New, made.Hold = append(made.New, disk), append(made.Hold, step.Capture)
				// The next build tries a failed optional step again, and so runs the later ones too.
				if len(result.Incomplete) == 0 || i < result.Incomplete[0] {
					made.Cached = append(made.Cached, r.layerEntry(step.key, step.Capture))
					made.Cached = append(made.Cached, r.cacheMountEntries(s, step.Step)...)
				}
			}
		}
		if len(made.New) > 0 {
			if err := r.hold(made); err != nil {
				return err
			}
		}
		if result.Failure != "" {
			return &plan.Error{Step: stepID(result.Done), Err: errors.New(result.Failure)}
		}
		if record == nil {
			return nil
		}
		return record(c)
	})
}
