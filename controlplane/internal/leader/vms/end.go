package vms

import (
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

const (
	// KeptFor is how long a snapshot of a sandbox that the platform has failed lasts, and how long a
	// lost host can still hand in what only it has.
	KeptFor = 7 * 24 * time.Hour
	// minRestoreInterval keeps a sandbox whose VM fails again and again from being restored for ever.
	minRestoreInterval = time.Minute
)

// Keep asks a command that ends a sandbox to keep its last state for KeptFor.
func Keep(hostMayReturn bool) state.Keep {
	return state.Keep{Until: term.Now().Add(KeptFor), HostMayReturn: hostMayReturn, Metadata: true}
}

// Stop ends VMs that Raft no longer wants. It cannot fail: reconciliation finishes the job.
func (o *Owner) Stop(sandboxes ...state.Sandbox) {
	timeout := time.After(term.StopTimeout)
	var stopping []*term.Job
	for _, sb := range sandboxes {
		if o.term.Fleet.Status(sb.Host).Expected() {
			stopping = append(stopping, o.stopLater(sb.Host, sb.VM()))
		}
	}
	for _, j := range stopping {
		select {
		case <-j.Done:
		case <-timeout:
			return
		}
	}
}

func (o *Owner) stopLater(host string, vm hostrpc.VM) *term.Job {
	return o.term.Jobs.Start(fmt.Sprintf("stop %s epoch %d", vm.Sandbox, vm.Epoch), func() error {
		_, err := term.Call(o.term, host, hostrpc.Stop, vm)
		return err
	})
}

// Inspect returns the status of the sandbox's VM. One that its host does not know has ended.
func (o *Owner) Inspect(sb state.Sandbox) (hostrpc.VMStatus, error) {
	status, err := term.Call(o.term, sb.Host, hostrpc.Inspect, sb.VM())
	if errors.Is(err, rpc.NotFound) {
		return hostrpc.VMStatus{End: &hostrpc.End{Cause: hostrpc.PlatformFault, Reason: "its VM is gone from host " + sb.Host}}, nil
	} else if err != nil {
		return status, term.HostError("inspect the sandbox", sb.Host, err)
	}
	return status, nil
}

// Settle brings the record of a locked sandbox in line with its VM, and returns it.
func (o *Owner) Settle(sb state.Sandbox) (state.Sandbox, error) {
	if !sb.HasVM() {
		return sb, nil
	}
	status, err := o.Inspect(sb)
	trace.Mark(o.term.Ctx, "host_call")
	if err == nil && status.End == nil && status.Closed {
		o.ReopenIfCurrent(sb)
	}
	if err != nil || status.End == nil {
		return sb, err
	}
	err = o.recordEnd(sb, *status.End)
	sb, _ = o.term.View().SandboxByID(sb.ID)
	return sb, err
}

func (o *Owner) recordEnd(sb state.Sandbox, end hostrpc.End) error {
	view := o.term.View()
	if end.Cause == hostrpc.Paused && sb.Phase == state.Running {
		// Whoever asked for this pause was never told that it worked. A move may have recorded its capture.
		c, recorded := view.Capture(end.Capture)
		if !recorded {
			c = NewCapture(sb, end.Capture, end.DiskOnly, end.Size)
		}
		return o.recordPause(sb, state.PauseSandbox{Capture: c, Dozing: true, Displaced: end.Resume || view.Hosts().Draining(sb.Host)})
	}
	if end.Cause == hostrpc.PlatformFault && view.Restorable(sb) && time.Since(sb.Restored.At) > minRestoreInterval {
		return o.restore(sb, end.Reason)
	}
	cause := state.PlatformFault
	if end.Cause == hostrpc.WorkloadFault {
		cause = state.WorkloadFault
	}
	return o.End(sb, cause, end.Reason)
}

// End ends the sandbox's present run, and the sandbox with it. Losing a race with a delete is fine.
func (o *Owner) End(sb state.Sandbox, cause state.Cause, reason string) error {
	c := state.EndSandbox{VM: sb.VM(), End: state.End{Cause: cause, Reason: reason, At: term.Now()}}
	if cause == state.PlatformFault {
		c.Keep = Keep(false)
	}
	return o.CommitEnd(sb, c)
}

// CommitEnd records the end of a sandbox, and then stops its VM in the background.
func (o *Owner) CommitEnd(sb state.Sandbox, c state.EndSandbox) error {
	err := o.term.Log.Apply(c)
	if errors.Is(err, rpc.NotFound) {
		return nil
	} else if err != nil {
		return err
	}
	o.SetUnsynced(sb.ID, false)
	if c.End.Cause != state.TimedOut && sb.Phase != state.Warm {
		o.term.Activity.Failed(sb.Team, string(c.End.Cause))
		o.term.Logger.Warn("sandbox ended", "sandbox", sb.ID, "cause", c.End.Cause, "reason", c.End.Reason)
	}
	if sb.HasVM() && !c.Keep.HostMayReturn && o.term.Fleet.Status(sb.Host).Expected() {
		o.stopLater(sb.Host, sb.VM())
	}
	return nil
}

// Retire ends a locked sandbox if it is still warm.
func (o *Owner) Retire(sb state.Sandbox) error {
	if sb.Phase != state.Warm {
		return nil
	}
	return o.End(sb, state.Deleted, "")
}

// restore sets a sandbox whose VM cannot run any more back to its last durable capture. It is then
// displaced, and so is resumed as soon as a host has room.
func (o *Owner) restore(sb state.Sandbox, reason string) error {
	err := o.term.Log.Apply(state.RestoreSandbox{VM: sb.VM(), Epoch: o.term.NewEpoch(), Reason: reason, At: term.Now()})
	if errors.Is(err, rpc.NotFound) || errors.Is(err, state.ErrStale) {
		return nil
	} else if err == nil {
		o.term.Logger.Warn("sandbox is being restored from its last durable capture", "sandbox", sb.ID, "reason", reason)
	}
	return err
}
