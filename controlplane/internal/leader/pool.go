package leader

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// refillBatch bounds the starts that one pool has in flight, which leaves slots for callers.
const refillBatch = 4

// PutPool adds a pool or, if ref is not empty, replaces that one. It fills in the background.
func (l *Leader) PutPool(ref string, p state.Pool) (state.Pool, error) {
	unlock, err := l.lock(l.ctx, "pools "+p.Team)
	if err != nil {
		return p, err
	}
	defer unlock()
	view := l.store.View()
	p.ID, p.UpdatedAt = ids.New(ids.Pool), now()
	p.CreatedAt = p.UpdatedAt
	if ref != "" {
		old, err := view.Pool(p.Team, ref)
		if err != nil {
			return p, err
		}
		p.ID, p.CreatedAt = old.ID, old.CreatedAt
	}
	// A pool reads back as it was given, so it cannot be given names, which can change.
	if t, err := view.Template(p.Team, p.TemplateID); err == nil && t.ID != p.TemplateID {
		return p, rpc.Errorf(rpc.Invalid, "template_id must be an ID: template %q has the ID %s", t.Name, t.ID)
	}
	if policy, err := view.Policy(p.Team, p.PolicyID); err == nil && policy.ID != p.PolicyID {
		return p, rpc.Errorf(rpc.Invalid, "snapshot_policy_id must be an ID: policy %q has the ID %s", policy.Name, policy.ID)
	}
	if err := l.log.Apply(state.PutPool{Pool: p, Replace: ref != "", Epoch: l.newEpoch()}); err != nil {
		return p, err
	}
	if !p.Egress.IsZero() || view.HasRules(p.Team) {
		l.spreadRules(p.Team, view)
	}
	return p, nil
}

// DeletePool deletes a pool and its warm sandboxes. Those in use live on, under its last rules.
func (l *Leader) DeletePool(team, ref string) error {
	unlock, err := l.lock(l.ctx, "pools "+team)
	if err != nil {
		return err
	}
	defer unlock()
	before := l.store.View()
	p, err := before.Pool(team, ref)
	if err != nil {
		return err
	}
	if err := l.log.Apply(state.DeletePool{Team: team, ID: p.ID, Epoch: l.newEpoch()}); err != nil {
		return err
	}
	after := l.store.View()
	l.stop(slices.DeleteFunc(slices.Collect(before.SandboxesOf(p, state.Warm)), func(sb state.Sandbox) bool {
		_, claimed := after.SandboxByID(sb.ID)
		return claimed
	})...)
	l.spreadRules(team, before)
	return nil
}

// fillPools is the duty that keeps each pool at its size. Warm sandboxes of an outdated build need
// no care here: the command that outdates them drops them.
func (l *Leader) fillPools(view state.View, _ time.Time) time.Time {
	for pool := range view.AllPools() {
		kept := 0
		for sb := range view.SandboxesOf(pool, state.Warm) {
			if kept < pool.Warm && keepsWarm(l.fleet.Status(sb.Host), pool) {
				kept++
			} else {
				l.tend("retire", sb.ID, l.retire)
			}
		}
		if t, _ := view.Template(pool.Team, pool.TemplateID); kept < pool.Warm && t.Active.ID != "" && l.fleet.Check(needAny(pool.HostSelector)) == nil {
			l.jobs.start("refill "+pool.ID, func() error { return l.refill(pool.Team, pool.ID) })
		}
	}
	return time.Time{}
}

// keepsWarm reports whether the pool's warm sandboxes are of use on the host.
func keepsWarm(h fleet.Status, pool state.Pool) bool {
	return !h.Gone() && !h.Cordoned && (h.SeenAt.IsZero() || h.Labels.Match(pool.HostSelector))
}

func (l *Leader) retire(sb state.Sandbox) error {
	if sb.Phase != state.Warm {
		return nil
	}
	return l.end(sb, state.Deleted, "")
}

func (l *Leader) refill(team, id string) error {
	view := l.store.View()
	pool, err := view.Pool(team, id)
	if err != nil {
		return err
	}
	src, err := findSource(view, team, pool.TemplateID)
	if err != nil || len(src.captures) == 0 {
		return err
	}
	src.spread = map[string]int{}
	for sb := range view.SandboxesOf(pool, state.Warm) {
		src.spread[sb.Host]++
	}
	var g errgroup.Group
	for range min(pool.Warm-view.Count(pool, state.Warm), refillBatch) {
		g.Go(func() error {
			sb := newSandbox(team, src.originAt(l.newEpoch()))
			return l.locked(sb.ID, func(state.Sandbox) error {
				if err := l.start(l.ctx, &sb, src.launch); err != nil {
					return err
				}
				sb.Phase, sb.CreatedAt = state.Warm, now()
				return l.commitStarted(state.AddSandboxes{Sandboxes: []state.Sandbox{sb}}, sb)
			})
		})
	}
	switch err := g.Wait(); {
	case errors.Is(err, errOtherClass):
		return l.awaitClassCapture(l.ctx, src.template, selectorOf(view, newSandbox(team, src.originAt(l.newEpoch()))))
	case errors.Is(err, state.ErrStale), errors.Is(err, state.ErrCaptureGone):
		return nil // the pool or its build changed meanwhile
	default:
		return err
	}
}
