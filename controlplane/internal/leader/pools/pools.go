// Package pools owns pools and snapshot policies, and keeps each pool's warm sandboxes at its size.
package pools

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// refillBatch bounds the starts that one pool has in flight, which leaves slots for callers.
const refillBatch = 4

// VMs acts on the VMs of a pool's sandboxes.
type VMs interface {
	InBackground(job, id string, f func(state.Sandbox) error)
	Retire(state.Sandbox) error
	Stop(...state.Sandbox)
	ApplyPoolRules(team string, before state.View)
}

// Sandboxes starts warm sandboxes.
type Sandboxes interface {
	StartWarm(team string, src launch.Source) error
}

// Templates captures a template for hosts that cannot restore the captures that it has.
type Templates interface {
	AwaitOtherClass(ctx context.Context, t state.Template, selector hostrpc.Labels) error
}

// Owner is safe for concurrent use.
type Owner struct {
	term      *term.Term
	vms       VMs
	sandboxes Sandboxes
	templates Templates
	// locks has one for each team, which is held until its VMs have the rules of a changed pool.
	locks *term.Locks
}

// New returns an owner that needs Bind.
func New() Owner { return Owner{locks: &term.Locks{}} }

// Bind sets the term that this copy of the owner works in, and the owners that it calls.
func (o *Owner) Bind(t *term.Term, vms VMs, sandboxes Sandboxes, templates Templates) {
	o.term, o.vms, o.sandboxes, o.templates = t, vms, sandboxes, templates
}

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() {
	return []func(){o.term.Duty(5*time.Millisecond, o.fillPools)}
}

// Put adds a pool or, if ref is not empty, replaces that one. It fills in the background.
func (o *Owner) Put(ref string, p state.Pool) (state.Pool, error) {
	unlock, err := o.locks.Lock(o.term.Ctx, o.term, p.Team)
	if err != nil {
		return p, err
	}
	defer unlock()
	view := o.term.View()
	p.ID, p.UpdatedAt = ids.New(ids.Pool), term.Now()
	p.CreatedAt = p.UpdatedAt
	var old state.Pool
	if ref != "" {
		if old, err = view.Pools().Find(p.Team, ref); err != nil {
			return p, err
		}
		p.ID, p.CreatedAt = old.ID, old.CreatedAt
	}
	// A pool reads back as it was given, so it cannot be given names, which can change.
	if t, err := view.Templates().Find(p.Team, p.TemplateID); err == nil && t.ID != p.TemplateID {
		return p, rpc.Errorf(rpc.Invalid, "template_id must be an ID: template %q has the ID %s", t.Name, t.ID)
	}
	if policy, err := view.Pools().Policy(p.Team, p.PolicyID); err == nil && policy.ID != p.PolicyID {
		return p, rpc.Errorf(rpc.Invalid, "snapshot_policy_id must be an ID: policy %q has the ID %s", policy.Name, policy.ID)
	}
	if err := o.term.Log.Apply(state.PutPool{Pool: p, Replace: ref != "", Epoch: o.term.NewEpoch()}); err != nil {
		return p, err
	}
	sameRules := old.TemplateID == p.TemplateID && reflect.DeepEqual(old.Egress, p.Egress) && old.RateLimits == p.RateLimits
	if !sameRules && (!p.Egress.IsZero() || !p.RateLimits.IsZero() || view.Pools().HasRules(p.Team)) {
		o.vms.ApplyPoolRules(p.Team, view)
	}
	return p, nil
}

// Delete deletes a pool and its warm sandboxes. Those in use live on, under its last rules.
func (o *Owner) Delete(team, ref string) error {
	unlock, err := o.locks.Lock(o.term.Ctx, o.term, team)
	if err != nil {
		return err
	}
	defer unlock()
	before := o.term.View()
	p, err := before.Pools().Find(team, ref)
	if err != nil {
		return err
	}
	if err := o.term.Log.Apply(state.DeletePool{Team: team, ID: p.ID, Epoch: o.term.NewEpoch()}); err != nil {
		return err
	}
	after := o.term.View()
	o.vms.Stop(slices.DeleteFunc(slices.Collect(before.SandboxesOf(p, state.Warm)), func(sb state.Sandbox) bool {
		_, claimed := after.SandboxByID(sb.ID)
		return claimed
	})...)
	o.vms.ApplyPoolRules(team, before)
	return nil
}

// fillPools is the duty that keeps each pool at its size. Warm sandboxes of an outdated build need
// no care here: the command that outdates them drops them.
func (o *Owner) fillPools(view state.View, _ time.Time) time.Time {
	for pool := range view.Pools().All() {
		kept := 0
		for sb := range view.SandboxesOf(pool, state.Warm) {
			if kept < pool.Warm && launch.KeepsWarm(o.term.Fleet.Status(sb.Host), pool) {
				kept++
			} else {
				o.vms.InBackground("retire", sb.ID, o.vms.Retire)
			}
		}
		if t, _ := view.Templates().Find(pool.Team, pool.TemplateID); kept < pool.Warm && t.Active.ID != "" && o.term.Fleet.Check(fleet.NeedAny(pool.HostSelector)) == nil {
			o.term.Jobs.Start("refill "+pool.ID, func() error { return o.refill(pool.Team, pool.ID) })
		}
	}
	return time.Time{}
}

func (o *Owner) refill(team, id string) error {
	view := o.term.View()
	pool, err := view.Pools().Find(team, id)
	if err != nil {
		return err
	}
	src, err := launch.FindSource(view, team, pool.TemplateID)
	if err != nil || len(src.Captures) == 0 {
		return err
	}
	src.Spread = map[string]int{}
	for sb := range view.SandboxesOf(pool, state.Warm) {
		src.Spread[sb.Host]++
	}
	var g errgroup.Group
	for range min(pool.Warm-view.Count(pool, state.Warm), refillBatch) {
		g.Go(func() error { return o.sandboxes.StartWarm(team, src) })
	}
	switch err := g.Wait(); {
	case errors.Is(err, launch.ErrOtherClass):
		return o.templates.AwaitOtherClass(o.term.Ctx, src.Template, launch.SelectorFor(view, team, view.LineageOf(src.OriginAt(o.term.NewEpoch()))))
	case errors.Is(err, state.ErrStale), errors.Is(err, state.ErrCaptureGone):
		return nil // the pool or its build changed meanwhile
	default:
		return err
	}
}

// PutPolicy adds a snapshot policy or, if ref is not empty, replaces that one.
func (o *Owner) PutPolicy(ref string, p state.Policy) (state.Policy, error) {
	p.ID, p.UpdatedAt = ids.New(ids.Policy), term.Now()
	p.CreatedAt = p.UpdatedAt
	if ref != "" {
		old, err := o.term.View().Pools().Policy(p.Team, ref)
		if err != nil {
			return p, err
		}
		p.ID, p.CreatedAt = old.ID, old.CreatedAt
	}
	return p, o.term.Log.Apply(state.PutPolicy{Policy: p, Replace: ref != ""})
}

// DeletePolicy deletes a snapshot policy that no pool uses.
func (o *Owner) DeletePolicy(team, ref string) error {
	p, err := o.term.View().Pools().Policy(team, ref)
	if err != nil {
		return err
	}
	return o.term.Log.Apply(state.DeletePolicy{Team: team, ID: p.ID})
}
