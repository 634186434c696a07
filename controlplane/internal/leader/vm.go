package leader

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

// stopTimeout is how long a caller waits for a VM that Raft has already let go of.
const stopTimeout = 3 * time.Second

// launch describes a VM to start.
type launch struct {
	// captures are the same machine for different classes of host.
	captures []state.Capture
	boot     bool
	shared   bool
}

func (la launch) need() fleet.Need {
	return fleet.Need{MemoryMiB: la.captures[0].Machine.MemoryMiB, CaptureFor: func(h fleet.Status) (string, bool) {
		for _, c := range la.captures {
			fits := c.Class == h.Class || (la.boot || c.DiskOnly) && c.Class.Arch == h.Class.Arch
			if fits && (c.Durable() || c.Holder == h.ID) {
				return c.ID, true
			}
		}
		return "", false
	}}
}

// start places and starts a VM for the sandbox, whose lock the caller holds. It sets the sandbox's
// run and capture, and records nothing. If a try leaves a VM behind, reconciliation stops it.
func (l *Leader) start(queue context.Context, sb *state.Sandbox, la launch) error {
	need, began := la.need(), time.Now()
	for broken := 0; ; {
		hosts, err := l.fleet.Candidates(queue, need)
		if errors.Is(err, fleet.ErrNoMatch) {
			return l.explainNoMatch(la.captures[0])
		} else if err != nil {
			return err
		}
		var host fleet.Status
		for _, host = range hosts {
			capture, _ := need.CaptureFor(host)
			if err = l.startOn(queue, host, sb, capture, la); !errors.Is(err, rpc.Busy) && !errors.Is(err, rpc.Unavailable) {
				break
			}
		}
		switch {
		case err == nil:
			return nil
		case fleet.Broken(err) && broken+1 < fleet.MaxTries && l.ctx.Err() == nil:
			broken++
		case errors.Is(err, rpc.Unavailable) && l.fleet.AwaitReport(queue, host.ID, began):
		default:
			return hostError("start the sandbox", host.ID, err)
		}
	}
}

func (l *Leader) startOn(queue context.Context, host fleet.Status, sb *state.Sandbox, capture string, la launch) error {
	machine := la.captures[0].Machine
	done, err := l.fleet.Admit(queue, host.ID, capture, machine.MemoryMiB)
	if err != nil {
		return err
	}
	defer done()
	vm := hostrpc.VM{Sandbox: sb.ID, Epoch: l.newEpoch()}
	req := hostrpc.StartRequest{VM: vm, Settings: l.settingsOf(*sb), Capture: capture, Boot: la.boot, Shared: la.shared}
	if _, err := callOnce(l, host.ID, hostrpc.Start, req); err != nil {
		return err
	}
	sb.Run, sb.Capture = state.Run{Host: host.ID, Epoch: vm.Epoch, Class: host.Class, Machine: machine}, capture
	return nil
}

// errOtherClass marks the refusal to start a capture on hosts of another class.
var errOtherClass = rpc.Errorf(rpc.Conflict, "no host can restore its memory")

func (l *Leader) explainNoMatch(c state.Capture) error {
	if !c.Durable() && !l.fleet.Status(c.Holder).Ready() {
		return rpc.Errorf(rpc.Unavailable, "the only copy of the capture is on host %s, which is not ready", c.Holder)
	}
	return fmt.Errorf("the capture was made on %s, and %w; a paused sandbox can still boot from its disk "+
		`(resume it with "memory": false, or disk-only)`, c.Class, errOtherClass)
}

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
	return hostrpc.Settings{TemplateID: sb.TemplateID, Env: sb.Env, Egress: l.egressOf(sb)}
}

// commitStarted records VMs that have just started, and stops them if Raft refuses.
func (l *Leader) commitStarted(c state.Command, started ...state.Sandbox) error {
	err := l.log.Apply(c)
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
		if l.fleet.Status(sb.Host).Up() {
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
	if err != nil || status.End == nil {
		return sb, err
	}
	err = l.recordEnd(sb, *status.End)
	sb, _ = l.store.View().SandboxByID(sb.ID)
	return sb, err
}

func (l *Leader) recordEnd(sb state.Sandbox, end hostrpc.End) error {
	if end.Cause == hostrpc.Paused && sb.Phase == state.Running {
		// Whoever asked for this pause was never told that it worked.
		return l.recordPause(sb, newCapture(sb, end.Capture, end.DiskOnly), true)
	}
	cause := state.PlatformFault
	if end.Cause == hostrpc.WorkloadFault {
		cause = state.WorkloadFault
	}
	return l.end(sb, cause, end.Reason)
}

// end ends the sandbox's present run, and the sandbox with it. Losing a race with a delete is fine.
func (l *Leader) end(sb state.Sandbox, cause state.Cause, reason string) error {
	err := l.log.Apply(state.EndSandbox{VM: sb.VM(), End: state.End{Cause: cause, Reason: reason, At: now()}})
	if errors.Is(err, rpc.NotFound) {
		return nil
	} else if err != nil {
		return err
	}
	l.setUnsynced(sb.ID, false)
	if cause != state.TimedOut && sb.Phase != state.Warm {
		l.logger.Warn("sandbox ended", "sandbox", sb.ID, "cause", cause, "reason", reason)
	}
	if sb.HasVM() && l.fleet.Status(sb.Host).Up() {
		l.stopLater(sb.Host, sb.VM())
	}
	return nil
}

func newCapture(sb state.Sandbox, id string, diskOnly bool) state.Capture {
	return state.Capture{
		ID: id, Team: sb.Team, Class: sb.Class, Machine: sb.Machine,
		Holder: sb.Host, DiskOnly: diskOnly, Parent: sb.Capture, CreatedAt: now(),
	}
}

// capture is the one way in which a running sandbox is captured. The caller holds its lock, and
// records the result.
func (l *Leader) capture(sb state.Sandbox, diskOnly, pause bool) (state.Capture, error) {
	for try := 1; ; try++ {
		req := hostrpc.CaptureRequest{VM: sb.VM(), Capture: ids.NewCapture(sb.ID), DiskOnly: diskOnly, Pause: pause}
		_, failure := callOnce(l, sb.Host, hostrpc.Capture, req)
		if failure == nil {
			l.fleet.Remember(sb.Host, req.Capture)
			return newCapture(sb, req.Capture, diskOnly), nil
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
		case status.End.Cause == hostrpc.Paused && pause:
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
	return l.log.Apply(state.MarkDurable{Captures: []string{id}})
}
