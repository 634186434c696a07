package hosts

import (
	"errors"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/collection"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// A lost host may have had the newest state of a sandbox. Raft records that state as stranded, and if
// the host returns in time it hands the state in, as a snapshot.

// HandInAll starts to save what only a host that has returned has. Until that is done,
// reconciliation neither stops those VMs nor has the host forget any capture.
func (o *Owner) HandInAll(view state.View, host string) {
	for s := range view.Hosts().StrandedOn(host) {
		id := s.Snapshot.SandboxID
		o.term.Jobs.Start("hand in "+id+" from "+host, func() error {
			release, err := o.vms.AcquireCapturePermit(host, s.Snapshot.Team)
			if err != nil {
				return err
			}
			s, ok := o.term.View().Hosts().Stranded(host, id)
			var c state.Capture
			if ok {
				c, err = o.captureStranded(s)
			}
			if release(); err != nil || !ok {
				return err
			}
			return o.handIn(s, c)
		})
	}
}

// captureStranded returns the newest capture that the host should have of the sandbox, if any. It
// pauses a VM that still runs.
func (o *Owner) captureStranded(s state.Stranded) (state.Capture, error) {
	if !s.Running {
		return s.Capture, nil
	}
	sb := state.Sandbox{ID: s.Snapshot.SandboxID, Team: s.Snapshot.Team, Run: s.Run, Capture: s.Base}
	status, err := o.vms.Inspect(sb)
	switch {
	case err != nil:
		return state.Capture{}, err
	case status.End == nil:
		req := hostrpc.CaptureRequest{VM: sb.VM(), Capture: ids.NewCapture(sb.ID), Pause: true}
		size, err := term.CallOnce(o.term, s.Host, hostrpc.Capture, req)
		return vms.NewCapture(sb, req.Capture, false, size), err
	case status.End.Cause == hostrpc.Paused:
		return vms.NewCapture(sb, status.End.Capture, status.End.DiskOnly, status.End.Size), nil
	}
	return s.Capture, nil
}

// handIn makes a snapshot of the capture, or gives the state up if the host has lost it.
func (o *Owner) handIn(s state.Stranded, c state.Capture) error {
	done := state.HandIn{Host: s.Host, Sandbox: s.Snapshot.SandboxID}
	if c.ID == "" {
		return o.term.Log.Apply(done)
	}
	giveUp := func(cause string) error {
		o.term.Logger.Warn("a host that has returned cannot hand in a sandbox's state", "host", s.Host, "sandbox", done.Sandbox, "cause", cause)
		return o.term.Log.Apply(done)
	}
	if _, err := term.Call(o.term, s.Host, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.ID}); errors.Is(err, rpc.NotFound) || errors.Is(err, rpc.Damaged) {
		return giveUp(err.Error())
	} else if err != nil {
		return err
	}
	// Only a storage server that knows pings can be told from a frozen one. The first release's may take its time.
	verify := term.CallUnlessFrozen[hostrpc.CaptureList, hostrpc.VerifyResult]
	if _, err := term.CallUnlessFrozen(o.term, s.Host, hostrpc.PingStorage, rpc.Empty{}); errors.Is(err, collection.ErrFrozen) {
		return err
	} else if err != nil {
		verify = term.Call
	}
	release, err := o.storage.HoldCollection()
	if err != nil {
		return err
	}
	defer release()
	result, err := verify(o.term, s.Host, hostrpc.Verify, hostrpc.CaptureList{Captures: []string{c.ID}})
	if err != nil {
		return err
	} else if len(result.Problems) > 0 {
		return giveUp(result.Problems[0].Message)
	}
	c.Holder, c.Lost = "", false
	done.Capture, done.Snapshot, done.ExpiresAt = c, ids.New(ids.Snapshot), term.Now().Add(vms.KeptFor)
	if err := o.term.Log.Apply(done); err != nil {
		return err
	}
	o.term.Logger.Warn("a host that has returned handed in a sandbox's state", "host", s.Host, "sandbox", done.Sandbox, "snapshot", done.Snapshot)
	return nil
}

// expireKept is the duty that lets go of what was kept of failed sandboxes and deleted pools.
func (o *Owner) expireKept(view state.View, at time.Time) (next time.Time) {
	var expired []state.Command
	for s := range view.ExpiringSnapshots() {
		if s.ExpiresAt.After(at) {
			next = s.ExpiresAt
			break
		}
		expired = append(expired, state.DeleteSnapshots{IDs: []string{s.ID}})
	}
	for s := range view.Hosts().AllStranded() {
		if s.Until.After(at) && !view.Members().Removed(s.Host) {
			next = term.Soonest(next, s.Until)
		} else {
			expired = append(expired, state.HandIn{Host: s.Host, Sandbox: s.Snapshot.SandboxID})
		}
	}
	for p := range view.Pools().UnusedFormerPools() {
		expired = append(expired, state.ForgetFormerPool{Team: p.Team, Template: p.Template})
	}
	if len(expired) > 0 {
		o.term.Jobs.Start("expire what was kept", func() error {
			for _, c := range expired {
				if err := o.term.Log.Apply(c); err != nil && !errors.Is(err, rpc.NotFound) {
					return err
				}
			}
			return nil
		})
	}
	return next
}
