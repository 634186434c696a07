package leader

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// keptFor is how long a snapshot of a sandbox that the platform has failed lasts, and how long a
// lost host can still hand in what only it has.
const keptFor = 7 * 24 * time.Hour

func keep(hostMayReturn bool) state.Keep {
	return state.Keep{Until: now().Add(keptFor), HostMayReturn: hostMayReturn}
}

func hasStranded(view state.View, host string) bool {
	for range view.StrandedOn(host) {
		return true
	}
	return false
}

// lossTimes returns when each host was lost that has something to hand in.
func lossTimes(view state.View) []time.Time {
	lostAt := map[string]time.Time{}
	for s := range view.AllStranded() {
		lostAt[s.Host] = latest(lostAt[s.Host], s.LostAt)
	}
	return slices.Collect(maps.Values(lostAt))
}

// handInAll starts to save what only a host that has returned has. Until that is done,
// reconciliation neither stops those VMs nor has the host forget any capture.
func (l *Leader) handInAll(view state.View, host string) {
	for s := range view.StrandedOn(host) {
		id := s.Snapshot.SandboxID
		l.jobs.start("hand in "+id+" from "+host, func() error {
			release, err := l.acquire(l.ctx, l.captureSlots)
			if err != nil {
				return err
			}
			s, ok := l.store.View().Stranded(host, id)
			var c state.Capture
			if ok {
				c, err = l.captureStranded(s)
			}
			if release(); err != nil || !ok {
				return err
			}
			return l.handIn(s, c)
		})
	}
}

// captureStranded returns the newest capture that the host should have of the sandbox, if any. It
// pauses a VM that still runs.
func (l *Leader) captureStranded(s state.Stranded) (state.Capture, error) {
	if !s.Running {
		return s.Capture, nil
	}
	sb := state.Sandbox{ID: s.Snapshot.SandboxID, Team: s.Snapshot.Team, Run: s.Run, Capture: s.Base}
	status, err := l.inspect(sb)
	switch {
	case err != nil:
		return state.Capture{}, err
	case status.End == nil:
		req := hostrpc.CaptureRequest{VM: sb.VM(), Capture: ids.NewCapture(sb.ID), Pause: true}
		_, err = callOnce(l, s.Host, hostrpc.Capture, req)
		return newCapture(sb, req.Capture, false), err
	case status.End.Cause == hostrpc.Paused:
		return newCapture(sb, status.End.Capture, status.End.DiskOnly), nil
	}
	return s.Capture, nil
}

// handIn makes a snapshot of the capture, or gives the state up if the host has lost it.
func (l *Leader) handIn(s state.Stranded, c state.Capture) error {
	done := state.HandIn{Host: s.Host, Sandbox: s.Snapshot.SandboxID}
	if c.ID == "" {
		return l.log.Apply(done)
	}
	giveUp := func(cause string) error {
		l.logger.Warn("a host that has returned cannot hand in a sandbox's state", "host", s.Host, "sandbox", done.Sandbox, "cause", cause)
		return l.log.Apply(done)
	}
	if _, err := call(l, s.Host, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.ID}); errors.Is(err, rpc.NotFound) || errors.Is(err, rpc.Damaged) {
		return giveUp(err.Error())
	} else if err != nil {
		return err
	}
	result, err := call(l, s.Host, hostrpc.Verify, hostrpc.CaptureList{Captures: []string{c.ID}})
	if err != nil {
		return err
	} else if len(result.Problems) > 0 {
		return giveUp(result.Problems[0].Message)
	}
	c.Holder, c.Lost = "", false
	done.Capture, done.Snapshot, done.ExpiresAt = c, ids.New(ids.Snapshot), now().Add(keptFor)
	if err := l.log.Apply(done); err != nil {
		return err
	}
	l.logger.Warn("a host that has returned handed in a sandbox's state", "host", s.Host, "sandbox", done.Sandbox, "snapshot", done.Snapshot)
	return nil
}

// expireKept is the duty that lets go of what was kept of failed sandboxes and deleted pools.
func (l *Leader) expireKept(view state.View, at time.Time) (next time.Time) {
	var expired []state.Command
	for s := range view.ExpiringSnapshots() {
		if s.ExpiresAt.After(at) {
			next = s.ExpiresAt
			break
		}
		expired = append(expired, state.DeleteSnapshots{IDs: []string{s.ID}})
	}
	for s := range view.AllStranded() {
		if s.Until.After(at) && !view.Removed(s.Host) {
			next = soonest(next, s.Until)
		} else {
			expired = append(expired, state.HandIn{Host: s.Host, Sandbox: s.Snapshot.SandboxID})
		}
	}
	for p := range view.UnusedFormerPools() {
		expired = append(expired, state.ForgetFormerPool{Team: p.Team, Template: p.Template})
	}
	if len(expired) > 0 {
		l.jobs.start("expire what was kept", func() error {
			for _, c := range expired {
				if err := l.log.Apply(c); err != nil && !errors.Is(err, rpc.NotFound) {
					return err
				}
			}
			return nil
		})
	}
	return next
}
