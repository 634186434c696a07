package hosts

import (
	"fmt"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

// parallelMoves bounds the moves off one host, which share its link to the store.
const parallelMoves = 4

// drain is what a term knows of one host's drain. The next term needs none of it.
type drain struct {
	slots chan struct{}
	// failures holds the error of each sandbox's last move.
	failures sync.Map
}

func (o *Owner) drainOf(host string) *drain {
	stored, _ := o.drains.LoadOrStore(host, &drain{slots: make(chan struct{}, parallelMoves)})
	d, _ := stored.(*drain)
	return d
}

func (d *drain) blocked(sandbox string) error {
	stored, _ := d.failures.Load(sandbox)
	if err, ok := stored.(error); ok {
		return fmt.Errorf("sandbox %s: %w", sandbox, err)
	}
	return nil
}

// drainHosts is the duty that moves running sandboxes off draining hosts. Warm ones are retired by
// their pools, and captures upload by themselves.
func (o *Owner) drainHosts(view state.View, _ time.Time) time.Time {
	for h := range view.Hosts().In(state.Draining) {
		if s := o.term.Fleet.Status(h.ID); !s.Ready() || !s.Cordoned {
			continue
		}
		d := o.drainOf(h.ID)
		for sb := range view.SandboxesOn(h.ID) {
			if sb.Phase != state.Running {
				continue
			}
			o.term.Jobs.Start("move "+sb.ID+" off "+h.ID, func() error {
				release, err := o.term.Acquire(o.term.Ctx, d.slots)
				if err != nil {
					return err
				}
				defer release()
				err = o.sandboxes.Move(sb.ID, h.ID)
				d.failures.Store(sb.ID, err)
				return err
			})
		}
	}
	return time.Time{}
}
