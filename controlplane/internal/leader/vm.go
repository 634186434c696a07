package leader

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// stopTimeout is how long a caller waits for a VM that Raft has already let go of.
const stopTimeout = 3 * time.Second

// hostError keeps a host's code only if it means the same to a user. A host's NotFound, for one,
// does not say that the user's sandbox is missing.
func hostError(action, host string, err error) error {
	code := rpc.Internal
	for _, kept := range []rpc.Code{rpc.Busy, rpc.Unavailable, rpc.Damaged} {
		if errors.Is(err, kept) {
			code = kept
		}
	}
	return rpc.Errorf(code, "%s on host %s: %v", action, host, err)
}

func (l *Leader) settingsOf(sb state.Sandbox) hostrpc.Settings {
	return hostrpc.Settings{TemplateID: sb.TemplateID, Env: sb.Env, Egress: egressOf(l.store.View(), sb), Mounts: mountsOf(sb), Lease: sb.Lease}
}

// commit applies a command on the path of a traced operation.
func (l *Leader) commit(c state.Command) error {
	defer trace.Mark(l.ctx, "commit")
	return l.log.Apply(c)
}

// commitStarted records VMs that have just started, and stops them if Raft refuses.
func (l *Leader) commitStarted(c state.Command, started ...state.Sandbox) error {
	err := l.commit(c)
	if err == nil {
		l.catchUpRules(started)
	} else if !fleet.Broken(err) {
		l.stop(started...)
	}
	return err
}

// stop ends VMs that Raft no longer wants. It cannot fail: reconciliation finishes the job.
func (l *Leader) stop(sandboxes ...state.Sandbox) {
	timeout := time.After(stopTimeout)
	var stopping []*job
	for _, sb := range sandboxes {
		if l.fleet.Status(sb.Host).Expected() {
			stopping = append(stopping, l.stopLater(sb.Host, sb.VM()))
		}
	}
	for _, j := range stopping {
		select {
		case <-j.done:
		case <-timeout:
			return
		}
	}
}

func (l *Leader) stopLater(host string, vm hostrpc.VM) *job {
	return l.jobs.start(fmt.Sprintf("stop %s epoch %d", vm.Sandbox, vm.Epoch), func() error {
		_, err := call(l, host, hostrpc.Stop, vm)
		return err
	})
}

// closeVM shuts traffic out of a VM that is about to be replaced. Stopping it afterwards would not
// do: the call can be lost, and a gateway that is cut off from the leader goes on naming its epoch.
func (l *Leader) closeVM(sb state.Sandbox) error {
	_, err := call(l, sb.Host, hostrpc.Update, hostrpc.UpdateRequest{VM: sb.VM(), Settings: l.settingsOf(sb), Closed: true})
	if err != nil && !errors.Is(err, rpc.NotFound) {
		return hostError("close the sandbox's present VM", sb.Host, err)
	}
	return nil
}

// reopenIfCurrent undoes closeVM if the VM is sure not to have been replaced. If it cannot, the
// host's next report has it done.
func (l *Leader) reopenIfCurrent(sb state.Sandbox) {
	current := func() bool {
		recorded, _ := l.store.View().SandboxByID(sb.ID)
		return wants(recorded, sb.Host, sb.VM())
	}
	if current() && l.log.Barrier() == nil && current() {
		_ = l.resync(sb)
	}
}

// inspect returns the status of the sandbox's VM. One that its host does not know has ended.
func (l *Leader) inspect(sb state.Sandbox) (hostrpc.VMStatus, error) {
	status, err := call(l, sb.Host, hostrpc.Inspect, sb.VM())
	if errors.Is(err, rpc.NotFound) {
		return hostrpc.VMStatus{End: &hostrpc.End{Cause: hostrpc.PlatformFault, Reason: "its VM is gone from host " + sb.Host}}, nil
	} else if err != nil {
		return status, hostError("inspect the sandbox", sb.Host, err)
	}
	return status, nil
}

// settle brings the record of a locked sandbox in line with its VM, and returns it.
func (l *Leader) settle(sb state.Sandbox) (state.Sandbox, error) {
	if !sb.HasVM() {
		return sb, nil
	}
	status, err := l.inspect(sb)
	trace.Mark(l.ctx, "host_call")
	if err == nil && status.End == nil && status.Closed {
		l.reopenIfCurrent(sb)
	}
	if err != nil || status.End == nil {
		return sb, err
	}
	err = l.recordEnd(sb, *status.End)
	sb, _ = l.store.View().SandboxByID(sb.ID)
	return sb, err
}

func (l *Leader) recordEnd(sb state.Sandbox, end hostrpc.End) error {
	view := l.store.View()
	if end.Cause == hostrpc.Paused && sb.Phase == state.Running {
		// Whoever asked for this pause was never told that it worked. A move may have recorded its capture.
		c, recorded := view.Capture(end.Capture)
		if !recorded {
			c = newCapture(sb, end.Capture, end.DiskOnly)
		}
		return l.recordPause(sb, state.PauseSandbox{Capture: c, Dozing: true, Displaced: end.Resume || isDraining(view, sb.Host)})
	}
	if end.Cause == hostrpc.PlatformFault && view.Restorable(sb) && time.Since(sb.Restored.At) > restoreRest {
		return l.restore(sb, end.Reason)
	}
	cause := state.PlatformFault
	if end.Cause == hostrpc.WorkloadFault {
		cause = state.WorkloadFault
	}
	return l.end(sb, cause, end.Reason)
}

// end ends the sandbox's present run, and the sandbox with it. Losing a race with a delete is fine.
func (l *Leader) end(sb state.Sandbox, cause state.Cause, reason string) error {
	c := state.EndSandbox{VM: sb.VM(), End: state.End{Cause: cause, Reason: reason, At: now()}}
	if cause == state.PlatformFault {
		c.Keep = keep(false)
	}
	return l.commitEnd(sb, c)
}

func (l *Leader) commitEnd(sb state.Sandbox, c state.EndSandbox) error {
	err := l.log.Apply(c)
	if errors.Is(err, rpc.NotFound) {
		return nil
	} else if err != nil {
		return err
	}
	l.setUnsynced(sb.ID, false)
	if c.End.Cause != state.TimedOut && sb.Phase != state.Warm {
		l.logger.Warn("sandbox ended", "sandbox", sb.ID, "cause", c.End.Cause, "reason", c.End.Reason)
	}
	if sb.HasVM() && !c.Keep.HostMayReturn && l.fleet.Status(sb.Host).Expected() {
		l.stopLater(sb.Host, sb.VM())
	}
	return nil
}

func newCapture(sb state.Sandbox, id string, diskOnly bool) state.Capture {
	return state.Capture{
		ID: id, Team: sb.Team, Class: sb.Class, Machine: sb.Machine,
		Holder: sb.Host, DiskOnly: diskOnly, Parent: sb.Capture, KeepsFallback: true, CreatedAt: now(),
	}
}

// capture is the one way in which a running sandbox is captured. It fills in the request's VM and
// capture. The caller holds the sandbox's lock, and records the result.
func (l *Leader) capture(sb state.Sandbox, req hostrpc.CaptureRequest) (state.Capture, error) {
	for try := 1; ; try++ {
		req.VM, req.Capture = sb.VM(), ids.NewCapture(sb.ID)
		_, failure := callOnce(l, sb.Host, hostrpc.Capture, req)
		trace.Mark(l.ctx, "host_call")
		if failure == nil {
			l.fleet.Remember(sb.Host, req.Capture)
			return newCapture(sb, req.Capture, req.DiskOnly), nil
		}
		reply := hostError("capture the sandbox", sb.Host, failure)
		if errors.Is(failure, fleet.ErrHostDown) {
			return state.Capture{}, reply
		}
		switch status, err := l.inspect(sb); {
		case err != nil:
			return state.Capture{}, reply
		case status.End == nil:
			if !fleet.Broken(failure) || try == fleet.MaxTries {
				return state.Capture{}, reply
			}
		case status.End.Cause == hostrpc.Paused && req.Pause:
			return newCapture(sb, status.End.Capture, status.End.DiskOnly), nil
		default:
			if err := l.recordEnd(sb, *status.End); err != nil {
				return state.Capture{}, err
			}
			return state.Capture{}, state.ErrStale
		}
	}
}

// waitDurable returns once the capture is recorded as durable, or is needed no more.
func (l *Leader) waitDurable(ctx context.Context, id string) error {
	c, ok := l.store.View().Capture(id)
	if !ok || c.Durable() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()
	_, err := fleet.Repeat(ctx, l.fleet, c.Holder, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: id})
	if again, ok := l.store.View().Capture(id); !ok || again.Durable() {
		return nil
	} else if err != nil {
		// Not Unavailable: the capture has taken effect, and clients repeat a call after a 503.
		return rpc.Errorf(rpc.Internal, "the capture is on host %s and has not reached the store: %v", c.Holder, err)
	}
	trace.Mark(l.ctx, "upload")
	return l.commit(state.MarkDurable{Captures: []string{id}})
}
