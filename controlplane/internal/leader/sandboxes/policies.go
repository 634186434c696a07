package sandboxes

import (
	"errors"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// pruneBatch bounds the checkpoints that one command deletes.
const pruneBatch = 1024

// pruning names a pool's sandboxes, and the policy that they are under.
type pruning struct {
	template string
	policy   state.Policy
}

// applyPolicies is the duty that takes and prunes checkpoints. It works from stored times alone,
// so a restart changes nothing. It reads only the sandboxes that are due, except that it counts a
// pool's checkpoints when a term begins and when the policy changes.
func (o *Owner) applyPolicies(view state.View, at time.Time) (next time.Time) {
	var prune []string
	withinCount := map[pruning]bool{}
	for pool := range view.Pools().All() {
		policy := view.Pools().PolicyOf(pool.Team, pool.TemplateID)
		if policy.ID == "" {
			continue
		}
		next = term.Soonest(next, o.startCheckpoints(view, pool, policy, at))

		rule, maxAge := pruning{pool.TemplateID, policy}, policy.MaxAge.Value()
		mustCount := policy.KeepLast > 0 && !o.withinCount[rule]
		withinCount[rule] = true
		for id, oldest := range view.Pools().OldestCheckpoints(pool) {
			tooOld := maxAge > 0 && at.Sub(oldest) >= maxAge
			if maxAge > 0 && !tooOld {
				next = term.Soonest(next, oldest.Add(maxAge))
			}
			if !tooOld && !mustCount {
				break
			}
			some, tooMany := prunable(view, id, policy, at)
			if prune = append(prune, some...); tooMany && mustCount {
				withinCount[rule] = false
			}
		}
	}
	if o.withinCount = withinCount; len(prune) > 0 {
		o.term.Jobs.Start("prune checkpoints", func() error { return o.prune(prune) })
	}
	return next
}

// startCheckpoints starts those of the pool that are due, and says when the next will be.
func (o *Owner) startCheckpoints(view state.View, pool state.Pool, policy state.Policy, at time.Time) time.Time {
	for sb := range view.SandboxesOf(pool, state.Running) {
		if due := checkpointDue(sb, policy); due.IsZero() || due.After(at) {
			return due
		}
		if o.term.Fleet.Status(sb.Host).Ready() {
			o.vms.CaptureInBackground("checkpoint", sb, o.checkpoint)
		}
	}
	return time.Time{}
}

// checkpointDue is zero if no checkpoint is to be taken.
func checkpointDue(sb state.Sandbox, p state.Policy) time.Time {
	if sb.Phase != state.Running || p.Interval.Value() == 0 {
		return time.Time{}
	}
	return sb.CheckpointedAt.Add(p.Interval.Value())
}

// prunable picks the sandbox's checkpoints that are too many or too old.
func prunable(view state.View, sandboxID string, p state.Policy, at time.Time) (prune []string, tooMany bool) {
	checkpoints, maxAge := slices.Collect(view.Checkpoints(sandboxID)), p.MaxAge.Value()
	for i, s := range checkpoints {
		if surplus := p.KeepLast > 0 && len(checkpoints)-i > p.KeepLast; surplus || maxAge > 0 && at.Sub(s.CreatedAt) >= maxAge {
			prune = append(prune, s.ID)
		}
	}
	return prune, p.KeepLast > 0 && len(checkpoints) > p.KeepLast
}

func (o *Owner) prune(checkpoints []string) error {
	for batch := range slices.Chunk(checkpoints, pruneBatch) {
		if err := o.term.Log.Apply(state.DeleteSnapshots{IDs: batch}); err != nil && !errors.Is(err, rpc.NotFound) {
			return err
		}
	}
	return nil
}

func (o *Owner) checkpoint(sb state.Sandbox) error {
	policy, began := o.term.View().Pools().PolicyOf(sb.Team, sb.TemplateID), term.Now()
	if due := checkpointDue(sb, policy); due.IsZero() || due.After(began) {
		return nil
	}
	c, err := o.vms.Capture(sb, hostrpc.CaptureRequest{})
	if err != nil {
		return err
	}
	crashpoint.Reach("checkpoint-captured")
	s := state.Snapshot{ID: ids.New(ids.Snapshot), PolicyID: policy.ID, Metadata: sb.Metadata, Lineage: o.term.View().LineageOf(sb.Origin), CreatedAt: c.CreatedAt}
	if err := o.term.Log.Apply(state.RecordCapture{VM: sb.VM(), Capture: c, Snapshot: s, KeepLast: policy.KeepLast}); err != nil {
		return err
	}
	// If the policy changed during the capture, the duty may have counted without this checkpoint.
	view := o.term.View()
	if current := view.Pools().PolicyOf(sb.Team, sb.TemplateID); current.KeepLast != policy.KeepLast {
		surplus, _ := prunable(view, sb.ID, current, term.Now())
		return o.prune(surplus)
	}
	return nil
}
