package vms

import (
	"context"
	"errors"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/trace"
)

// NewCapture returns the record of a capture that the sandbox's host has just taken.
func NewCapture(sb state.Sandbox, id string, diskOnly bool, size hostrpc.CaptureSize) state.Capture {
	return state.Capture{
		ID: id, Team: sb.Team, Class: sb.Class, Machine: sb.Machine,
		Holder: sb.Host, DiskOnly: diskOnly, Size: size, Parent: sb.Capture, KeepsFallback: true, CreatedAt: term.Now(),
	}
}

// Capture is the one way in which a running sandbox is captured. It fills in the request's VM and
// capture. The caller holds the sandbox's lock, and records the result.
func (o *Owner) Capture(sb state.Sandbox, req hostrpc.CaptureRequest) (state.Capture, error) {
	for try := 1; ; try++ {
		req.VM, req.Capture = sb.VM(), ids.NewCapture(sb.ID)
		size, failure := term.CallOnce(o.term, sb.Host, hostrpc.Capture, req)
		trace.Mark(o.term.Ctx, "host_call")
		if failure == nil {
			o.term.Fleet.Remember(sb.Host, req.Capture)
			return NewCapture(sb, req.Capture, req.DiskOnly, size), nil
		}
		reply := term.HostError("capture the sandbox", sb.Host, failure)
		if errors.Is(failure, fleet.ErrHostDown) {
			return state.Capture{}, reply
		}
		switch status, err := o.Inspect(sb); {
		case err != nil:
			return state.Capture{}, reply
		case status.End == nil:
			if !fleet.Broken(failure) || try == fleet.MaxTries {
				return state.Capture{}, reply
			}
		case status.End.Cause == hostrpc.Paused && req.Pause:
			return NewCapture(sb, status.End.Capture, status.End.DiskOnly, status.End.Size), nil
		default:
			if err := o.recordEnd(sb, *status.End); err != nil {
				return state.Capture{}, err
			}
			return state.Capture{}, state.ErrStale
		}
	}
}

// WaitDurable returns once the capture is recorded as durable, or is needed no more.
func (o *Owner) WaitDurable(ctx context.Context, id string) error {
	c, ok := o.term.View().Capture(id)
	if !ok || c.Durable() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, term.CallTimeout)
	defer cancel()
	defer context.AfterFunc(o.term.Ctx, cancel)()
	_, err := fleet.Repeat(ctx, o.term.Fleet, c.Holder, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: id})
	if again, ok := o.term.View().Capture(id); !ok || again.Durable() {
		return nil
	} else if err != nil {
		// Not Unavailable: the capture has taken effect, and clients repeat a call after a 503.
		return rpc.Errorf(rpc.Internal, "the capture is on host %s and has not reached the store: %v", c.Holder, err)
	}
	trace.Mark(o.term.Ctx, "upload")
	return o.term.Commit(state.MarkDurable{Captures: []string{id}})
}

// Pause is the one path of every pause: by hand, by deadline, by policy and before a shutdown.
// The sandbox is locked and awake.
func (o *Owner) Pause(sb state.Sandbox, req hostrpc.CaptureRequest, dozing bool) error {
	if sb.Phase == state.Paused {
		return o.term.Log.Apply(state.KeepPaused{VM: sb.VM(), At: term.Now()})
	}
	release, _ := o.HoldTraffic(sb.ID)
	defer release()
	req.Pause, req.Soon = true, true
	c, err := o.Capture(sb, req)
	if err != nil {
		return err
	}
	crashpoint.Reach("pause-captured")
	return o.recordPause(sb, state.PauseSandbox{Capture: c, Dozing: dozing})
}

func (o *Owner) recordPause(sb state.Sandbox, c state.PauseSandbox) error {
	c.VM = sb.VM()
	if err := o.term.Commit(c); err != nil {
		return err
	}
	crashpoint.Reach("pause-recorded")
	o.stopLater(sb.Host, sb.VM())
	return nil
}

// isIdle reports whether the policy wants the sandbox paused. Time in a pool does not count.
func isIdle(view state.View, sb state.Sandbox, vm hostrpc.VMStatus) bool {
	if sb.Phase != state.Running || vm.End != nil {
		return false
	}
	limit := view.Pools().PolicyOf(sb.Team, sb.TemplateID).PauseAfterIdle.Value()
	return limit > 0 && min(vm.IdleFor, time.Since(sb.RunningSince)) >= limit
}

func (o *Owner) pauseIfIdle(sb state.Sandbox) error {
	if sb.Phase != state.Running {
		return nil
	}
	release, busy := o.HoldTraffic(sb.ID)
	defer release()
	if busy {
		return nil
	}
	status, err := o.Inspect(sb)
	if err != nil || !isIdle(o.term.View(), sb, status) {
		return err
	}
	return o.Pause(sb, hostrpc.CaptureRequest{}, true)
}

// evict takes a locked sandbox off a host that is short of memory, if the host still asks for that.
// To its owner the sandbox goes on running, so it is resumed as soon as there is room.
func (o *Owner) evict(sb state.Sandbox) error {
	if !sb.HasVM() {
		return nil
	}
	release, routed := o.HoldTraffic(sb.ID)
	defer release()
	status, err := o.Inspect(sb)
	switch {
	case err != nil || status.Evict == "" || status.Evict == hostrpc.EvictIdle && routed:
		return err
	case sb.Phase == state.Warm:
		return o.Retire(sb)
	}
	c, err := o.Capture(sb, hostrpc.CaptureRequest{Pause: true, Resume: true})
	if err != nil {
		return err
	}
	return o.recordPause(sb, state.PauseSandbox{Capture: c, Dozing: true, Displaced: true, Idle: status.Evict == hostrpc.EvictIdle})
}
