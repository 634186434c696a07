package leader

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

const (
	// parallelMoves bounds the moves off one host, which share its link to the store.
	parallelMoves = 4
	// moveGrace is how long a move waits for a sandbox's open requests before it cuts them.
	moveGrace = 10 * time.Second
)

// drain is what a term knows of one host's drain. The next term needs none of it.
type drain struct {
	slots chan struct{}
	// failures holds the error of each sandbox's last move.
	failures sync.Map
}

func (l *Leader) drainOf(host string) *drain {
	stored, _ := l.drains.LoadOrStore(host, &drain{slots: make(chan struct{}, parallelMoves)})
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
func (l *Leader) drainHosts(view state.View, _ time.Time) time.Time {
	for h := range view.HostsIn(state.Draining) {
		if s := l.fleet.Status(h.ID); !s.Ready() || !s.Cordoned {
			continue
		}
		d := l.drainOf(h.ID)
		for sb := range view.SandboxesOn(h.ID) {
			if sb.Phase != state.Running {
				continue
			}
			l.jobs.start("move "+sb.ID+" off "+h.ID, func() error {
				release, err := l.acquire(l.ctx, d.slots)
				if err != nil {
					return err
				}
				defer release()
				err = l.move(sb.ID, h.ID)
				d.failures.Store(sb.ID, err)
				return err
			})
		}
	}
	return time.Time{}
}

func isDraining(view state.View, host string) bool {
	h, _ := view.Host(host)
	return h.Standing == state.Draining
}

// move takes a sandbox to another host. It is first captured while it runs on, so that it has to
// stand still only for the upload of what changes meanwhile, and not at all if the store is down.
func (l *Leader) move(id, from string) error {
	step := func(f func(state.Sandbox) error) error {
		return l.locked(id, func(sb state.Sandbox) error {
			if sb.Phase != state.Running || sb.Host != from || !isDraining(l.store.View(), from) {
				return nil
			}
			if err := l.checkDestination(sb); err != nil {
				return err
			}
			return f(sb)
		})
	}
	var ahead state.Capture
	if err := step(func(sb state.Sandbox) (err error) {
		if ahead, err = l.capture(sb, hostrpc.CaptureRequest{}); err != nil {
			return err
		}
		return l.log.Apply(state.RecordCapture{VM: sb.VM(), Capture: ahead})
	}); err != nil || ahead.ID == "" {
		return err
	}
	if err := l.waitDurable(l.ctx, ahead.ID); err != nil {
		return err
	}
	return step(l.switchHosts)
}

func (l *Leader) checkDestination(sb state.Sandbox) error {
	need := l.need(launch{captures: []state.Capture{{ID: ids.NewCapture(sb.ID), Class: sb.Class, Machine: sb.Machine}}}, false)
	need.Selector = selectorOf(l.store.View(), sb)
	switch room, err := l.fleet.Room(need); {
	case errors.Is(err, fleet.ErrNoMatch):
		return rpc.Errorf(rpc.Busy, "no other host is of its class, %s", sb.Class)
	case err != nil:
		return rpc.Errorf(rpc.Busy, "%v", err)
	case !room:
		return rpc.Errorf(rpc.Busy, "no other host has room for it")
	}
	return nil
}

// switchHosts ends a locked sandbox's VM in a capture, and starts the next from that. Raft has the
// sandbox as running throughout, so it keeps its room in its pool. If the term ends in between, the
// next leader finds a paused VM, and wakes the sandbox.
func (l *Leader) switchHosts(sb state.Sandbox) error {
	release, _ := l.traffic.hold(sb.ID)
	defer release()
	c, err := l.capture(sb, hostrpc.CaptureRequest{Pause: true, Grace: moveGrace})
	if err != nil {
		return err
	}
	crashpoint.Reach("move-captured")
	if err := l.log.Apply(state.RecordCapture{VM: sb.VM(), Capture: c}); err != nil {
		return err
	}
	failure := l.rerun(l.ctx, sb, launch{captures: []state.Capture{c}}, state.Snapshot{}, 0)
	if failure == nil {
		return nil
	}
	// It is better off where it was than nowhere. If this fails too, reconciliation takes over.
	if current, _ := l.store.View().SandboxByID(sb.ID); wants(current, sb.Host, sb.VM()) && l.ctx.Err() == nil {
		if err := l.rerun(l.ctx, sb, launch{captures: []state.Capture{c}, only: sb.Host, orCordoned: true}, state.Snapshot{}, 0); err != nil {
			return errors.Join(failure, err)
		}
	}
	return failure
}
