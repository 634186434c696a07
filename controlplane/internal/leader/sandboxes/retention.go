package sandboxes

import (
	"context"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// SetPausedRetention says how long a sandbox may stay paused before it ends, where 0 is for ever. For
// a sandbox that is paused already, the time counts from now.
func (o *Owner) SetPausedRetention(ctx context.Context, team, id string, retention time.Duration) (state.Sandbox, error) {
	return o.operate(ctx, team, id, func(sb state.Sandbox) error {
		return o.term.Log.Apply(state.SetPausedRetention{VM: sb.VM(), Retention: retention, At: term.Now()})
	})
}

// expirePaused is the duty that ends the sandboxes that have been paused for their retention.
func (o *Owner) expirePaused(view state.View, at time.Time) time.Time {
	for sb := range view.SandboxesByRetention() {
		if until := sb.RetainedUntil(); until.After(at) {
			return until
		}
		if !term.OfFormerCluster(view, sb.Epoch) {
			o.vms.InBackground("expire paused", sb.ID, o.endIfRetentionIsOver)
		}
	}
	return time.Time{}
}

func (o *Owner) endIfRetentionIsOver(sb state.Sandbox) error {
	if until := sb.RetainedUntil(); until.IsZero() || until.After(term.Now()) {
		return nil
	}
	return o.vms.End(sb, state.TimedOut, fmt.Sprintf("it stayed paused for its retention of %v", sb.PausedRetention))
}
