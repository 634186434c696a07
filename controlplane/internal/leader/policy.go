package leader

import (
	"errors"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// PutPolicy adds a snapshot policy or, if ref is not empty, replaces that one.
func (l *Leader) PutPolicy(ref string, p state.Policy) (state.Policy, error) {
	p.ID, p.UpdatedAt = ids.New(ids.Policy), now()
	p.CreatedAt = p.UpdatedAt
	if ref != "" {
		old, err := l.store.View().Policy(p.Team, ref)
		if err != nil {
			return p, err
		}
		p.ID, p.CreatedAt = old.ID, old.CreatedAt
	}
	return p, l.log.Apply(state.PutPolicy{Policy: p, Replace: ref != ""})
}

// DeletePolicy deletes a snapshot policy that no pool uses.
func (l *Leader) DeletePolicy(team, ref string) error {
	p, err := l.store.View().Policy(team, ref)
	if err != nil {
		return err
	}
	return l.log.Apply(state.DeletePolicy{Team: team, ID: p.ID})
}

// applyPolicies is the duty that takes and prunes checkpoints. It works from stored times alone,
// so a restart changes nothing.
func (l *Leader) applyPolicies(view state.View, at time.Time) (next time.Time) {
	var prune []string
	for pool := range view.AllPools() {
		policy := view.PolicyOf(pool.Team, pool.TemplateID)
		if policy.ID == "" {
			continue
		}
		for _, phase := range []state.Phase{state.Running, state.Paused} {
			for sb := range view.SandboxesOf(pool, phase) {
				if due := checkpointDue(sb, policy); due.After(at) {
					next = soonest(next, due)
				} else if !due.IsZero() && l.fleet.Status(sb.Host).Ready() {
					l.tendCapture("checkpoint", sb.ID, l.checkpoint)
				}
				old, expiry := prunable(slices.Collect(view.Checkpoints(sb.ID)), policy, at)
				prune, next = append(prune, old...), soonest(next, expiry)
			}
		}
	}
	if len(prune) > 0 {
		l.jobs.start("prune checkpoints", func() error {
			if err := l.log.Apply(state.DeleteSnapshots{IDs: prune}); !errors.Is(err, rpc.NotFound) {
				return err
			}
			return nil
		})
	}
	return next
}

// checkpointDue is zero if no checkpoint is to be taken.
func checkpointDue(sb state.Sandbox, p state.Policy) time.Time {
	if sb.Phase != state.Running || p.Interval.Value() == 0 {
		return time.Time{}
	}
	return sb.CheckpointedAt.Add(p.Interval.Value())
}

// prunable picks from checkpoints, which are oldest first, and says when the next will be too old.
func prunable(checkpoints []state.Snapshot, p state.Policy, at time.Time) (prune []string, next time.Time) {
	maxAge := p.MaxAge.Value()
	for i, s := range checkpoints {
		if surplus := p.KeepLast > 0 && len(checkpoints)-i > p.KeepLast; surplus || maxAge > 0 && at.Sub(s.CreatedAt) >= maxAge {
			prune = append(prune, s.ID)
		} else if maxAge > 0 {
			return prune, s.CreatedAt.Add(maxAge)
		}
	}
	return prune, time.Time{}
}

func (l *Leader) checkpoint(sb state.Sandbox) error {
	policy, began := l.store.View().PolicyOf(sb.Team, sb.TemplateID), now()
	if due := checkpointDue(sb, policy); due.IsZero() || due.After(began) {
		return nil
	}
	c, err := l.capture(sb, hostrpc.CaptureRequest{})
	if err != nil {
		return err
	}
	crashpoint.Reach("checkpoint-captured")
	s := state.Snapshot{ID: ids.New(ids.Snapshot), PolicyID: policy.ID, Lineage: l.store.View().LineageOf(sb.Origin), CreatedAt: c.CreatedAt}
	return l.log.Apply(state.RecordCapture{VM: sb.VM(), Capture: c, Snapshot: s, KeepLast: policy.KeepLast})
}

// isIdle reports whether the policy wants the sandbox paused. Time in a pool does not count.
func isIdle(view state.View, sb state.Sandbox, vm hostrpc.VMStatus) bool {
	if sb.Phase != state.Running || vm.End != nil {
		return false
	}
	limit := view.PolicyOf(sb.Team, sb.TemplateID).PauseAfterIdle.Value()
	return limit > 0 && min(vm.IdleFor, time.Since(sb.RunningSince)) >= limit
}

func (l *Leader) pauseIfIdle(sb state.Sandbox) error {
	if sb.Phase != state.Running {
		return nil
	}
	release, busy := l.traffic.hold(sb.ID)
	defer release()
	if busy {
		return nil
	}
	status, err := l.inspect(sb)
	if err != nil || !isIdle(l.store.View(), sb, status) {
		return err
	}
	return l.pause(sb, hostrpc.CaptureRequest{}, true)
}
