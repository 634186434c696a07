package sandboxes

import (
	"errors"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// moveGrace is how long a move waits for a sandbox's open requests before it cuts them.
const moveGrace = 10 * time.Second

// Move takes a sandbox to another host. It is first captured while it runs on, so that it has to
// stand still only for the upload of what changes meanwhile, and not at all if the store is down.
func (o *Owner) Move(id, from string) error {
	step := func(f func(state.Sandbox) error) error {
		return o.vms.Locked(id, func(sb state.Sandbox) error {
			if sb.Phase != state.Running || sb.Host != from || !o.term.View().Hosts().Draining(from) {
				return nil
			}
			if err := o.checkDestination(sb); err != nil {
				return err
			}
			return f(sb)
		})
	}
	var ahead state.Capture
	if err := step(func(sb state.Sandbox) (err error) {
		if ahead, err = o.vms.Capture(sb, hostrpc.CaptureRequest{}); err != nil {
			return err
		}
		return o.term.Log.Apply(state.RecordCapture{VM: sb.VM(), Capture: ahead})
	}); err != nil || ahead.ID == "" {
		return err
	}
	if err := o.vms.WaitDurable(o.term.Ctx, ahead.ID); err != nil {
		return err
	}
	return step(o.switchHosts)
}

func (o *Owner) checkDestination(sb state.Sandbox) error {
	need := launch.Spec{Captures: []state.Capture{{ID: ids.NewCapture(sb.ID), Class: sb.Class, Machine: sb.Machine}}}.Need(o.loads, false)
	need.Selector = launch.SelectorOf(o.term.View(), sb)
	switch room, err := o.term.Fleet.Room(need); {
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
func (o *Owner) switchHosts(sb state.Sandbox) error {
	release, _ := o.vms.HoldTraffic(sb.ID)
	defer release()
	c, err := o.vms.Capture(sb, hostrpc.CaptureRequest{Pause: true, Grace: moveGrace})
	if err != nil {
		return err
	}
	crashpoint.Reach("move-captured")
	if err := o.term.Log.Apply(state.RecordCapture{VM: sb.VM(), Capture: c}); err != nil {
		return err
	}
	failure := o.rerun(o.term.Ctx, sb, launch.Spec{Captures: []state.Capture{c}}, state.Snapshot{}, 0)
	if failure == nil {
		return nil
	}
	// Start it again where it was. If this fails too, reconciliation takes over.
	if current, _ := o.term.View().SandboxByID(sb.ID); vms.Wants(current, sb.Host, sb.VM()) && o.term.Ctx.Err() == nil {
		if err := o.rerun(o.term.Ctx, sb, launch.Spec{Captures: []state.Capture{c}, Only: sb.Host, OrCordoned: true}, state.Snapshot{}, 0); err != nil {
			return errors.Join(failure, err)
		}
	}
	return failure
}
