package leader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Defaults of HostTimes.
const (
	DefaultLease     = 15 * time.Second
	DefaultLostAfter = 5 * time.Minute
)

const (
	watchInterval = 250 * time.Millisecond
	// restoreRest keeps a sandbox whose VM fails again and again from being restored for ever.
	restoreRest = time.Minute
)

// HostTimes says how long a host may be silent. A zero field has its default.
type HostTimes struct {
	// Lease is for the sandboxes that are restored when their host is lost.
	Lease time.Duration
	// LostAfter is the silence after which the others end.
	LostAfter time.Duration
}

func (t HostTimes) orDefaults() HostTimes {
	return HostTimes{cmp.Or(t.Lease, DefaultLease), cmp.Or(t.LostAfter, DefaultLostAfter)}
}

// watchHosts is the duty that acts on hosts' silence.
func (l *Leader) watchHosts() {
	for listening, last := time.Now(), time.Now(); l.ctx.Err() == nil; await.Sleep(l.ctx, watchInterval) {
		// Time in which this process stood still, as on a laptop that slept, is no host's fault.
		if time.Since(last) > watchInterval+l.hostTimes.Lease/3 {
			listening = time.Now()
		}
		last = time.Now()
		for _, h := range l.fleet.Silent(min(withMargin(l.hostTimes.Lease), l.hostTimes.LostAfter)) {
			switch silence := min(h.Silence, time.Since(listening)); {
			case silence >= l.hostTimes.LostAfter:
				l.giveUp(h.ID, true, fmt.Sprintf("its host %s was lost: it did not report for %v", h.ID, l.hostTimes.LostAfter))
			case silence >= withMargin(l.hostTimes.Lease):
				l.giveUp(h.ID, false, fmt.Sprintf("its host %s was lost: it did not renew its lease", h.ID))
			}
		}
	}
}

// giveUp starts to restore the host's leased sandboxes. If the host is lost for good, it also ends
// the others, and writes off the captures that only the host has.
func (l *Leader) giveUp(host string, forGood bool, reason string) {
	l.fleet.Sever(host)
	view := l.store.View()
	kept := keep(!view.Removed(host))
	for sb := range view.SandboxesOn(host) {
		switch {
		case view.Restorable(sb):
			l.jobs.start("restore "+sb.ID, func() error { return l.restoreIfFrozen(sb, reason) })
		case forGood:
			l.jobs.start("write off "+sb.ID, func() error {
				return l.commitEnd(sb, state.EndSandbox{VM: sb.VM(), End: state.End{Cause: state.PlatformFault, Reason: reason, At: now()}, Keep: kept})
			})
		}
	}
	if !forGood {
		return
	}
	for c := range view.CapturesHeldBy(host) {
		l.jobs.start("write off "+c.ID, func() error {
			if l.isInStore(c.ID) {
				return l.log.Apply(state.MarkDurable{Captures: []string{c.ID}})
			}
			return l.log.Apply(state.LoseCapture{Capture: c.ID, Reason: reason + ", and had the only copy of its last capture", At: now(), Keep: kept})
		})
	}
}

// isInStore asks any host whether a capture's upload ended before its holder could report that.
func (l *Leader) isInStore(capture string) bool {
	ctx, cancel := context.WithTimeout(l.ctx, probeTimeout)
	defer cancel()
	host, err := l.anyHost(ctx)
	if err == nil {
		_, err = fleet.Call(ctx, l.fleet, host, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: capture})
	}
	return err == nil
}

// restore sets a sandbox whose VM cannot run any more back to its last durable capture. It is woken
// by wakeDisplaced, or by a request that comes sooner.
func (l *Leader) restore(sb state.Sandbox, reason string) error {
	err := l.log.Apply(state.RestoreSandbox{VM: sb.VM(), Epoch: l.newEpoch(), Reason: reason, At: now()})
	if errors.Is(err, rpc.NotFound) || errors.Is(err, state.ErrStale) {
		return nil
	} else if err == nil {
		l.logger.Warn("sandbox is being restored from its last durable capture", "sandbox", sb.ID, "reason", reason)
	}
	return err
}

// wakeDisplaced is the duty that gives displaced sandboxes their VMs.
func (l *Leader) wakeDisplaced(view state.View, _ time.Time) time.Time {
	for sb := range view.Displaced() {
		l.tend("wake", sb.ID, func(sb state.Sandbox) error {
			if !sb.Displaced {
				return nil
			}
			return l.resume(l.ctx, sb, 0, launch{unhurried: sb.Idle})
		})
	}
	return time.Time{}
}
