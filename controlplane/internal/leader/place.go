package leader

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

const (
	// maxRefusals bounds the hosts that one start tries in a row.
	maxRefusals = 8
	// spillTimeout is how long a start on another host waits for the capture to reach the store.
	spillTimeout = 20 * time.Second
)

// launch describes a VM to start.
type launch struct {
	// captures are the same machine for different classes of host.
	captures []state.Capture
	// replaceable says that they are a template's or an image's, which can be captured anew.
	replaceable bool
	boot        bool
	shared      bool
	// unhurried says that nobody waits for a paused sandbox, so no host should make room for it.
	unhurried bool
	// only, if set, is the one host that may be used.
	only string
	// near, orCordoned and spread are as in fleet.Need.
	near       string
	orCordoned bool
	spread     map[string]int
}

// need leaves out the selector. With spill, any host suits a capture that is not yet durable.
func (l *Leader) need(la launch, spill bool) fleet.Need {
	need := fleet.Need{MemoryMiB: la.captures[0].Machine.MemoryMiB, Near: la.near, OrCordoned: la.orCordoned, Spread: la.spread}
	for _, c := range la.captures {
		if need.Captures = append(need.Captures, c.ID); !c.Durable() {
			need.Near = c.Holder
		}
	}
	need.CaptureFor = func(h fleet.Status) (string, bool) {
		for i := range la.captures {
			c := &la.captures[i]
			fits := c.Class == h.Class || (la.boot || c.DiskOnly) && c.Class.Arch == h.Class.Arch
			if la.replaceable {
				// It is captured anew where it does not fit, and so moves on to each host's own release.
				fits = fits && !l.loads.has(c.ID, h.ID)
			} else {
				fits = fits || slices.Contains(h.OtherClasses, c.Class)
			}
			if fits && (c.Durable() || c.Holder == h.ID || spill) && (la.only == "" || la.only == h.ID) {
				return c.ID, true
			}
		}
		return "", false
	}
	return need
}

// needAny is for work that any host with the labels can do.
func needAny(selector hostrpc.Labels) fleet.Need {
	return fleet.Need{Selector: selector, CaptureFor: func(fleet.Status) (string, bool) { return "", true }}
}

// selectorOf returns the labels that the sandbox's host must have.
func selectorOf(view state.View, sb state.Sandbox) hostrpc.Labels {
	return selectorFor(view, sb.Team, view.LineageOf(sb.Origin))
}

// selectorFor joins the selectors of the pools that bind a lineage. Where two of them disagree, the
// label gets a value that names both, and that no host can have.
func selectorFor(view state.View, team string, lineage state.Lineage) hostrpc.Labels {
	all := hostrpc.Labels{}
	for _, rules := range view.RulesOf(team, lineage) {
		for name, value := range rules.HostSelector {
			if other := all[name]; other != "" && other != value {
				value = other + " and " + value
			}
			all[name] = value
		}
	}
	return all
}

// start places and starts a VM for the sandbox, whose lock the caller holds. It sets the sandbox's
// run and capture, and records nothing. If a try leaves a VM behind, reconciliation stops it.
func (l *Leader) start(queue context.Context, sb *state.Sandbox, la launch) error {
	var (
		first, began = la.captures[0], time.Now()
		spill        = !first.Durable() && l.fleet.Status(first.Holder).Ready()
		refused      []string
		failure      error
		last         string
	)
	for broken, unloaded := 0, 0; ; {
		need := l.need(la, spill)
		if need.Avoid = refused; la.only == "" {
			need.Selector = selectorOf(l.store.View(), *sb)
		}
		spot, err := l.fleet.Place(queue, need)
		switch {
		case err == nil:
		case failure == nil && errors.Is(err, fleet.ErrNoMatch):
			return l.explainNoMatch(first)
		case failure == nil:
			return err
		case errors.Is(failure, rpc.Unavailable) && len(refused) > 0 && l.fleet.AwaitReport(queue, last, began):
			refused = nil
			continue
		default:
			return failure
		}
		if spot.Crowded && la.shared {
			l.widen(*sb, need.Selector)
		}
		if last = spot.Host.ID; spill && last != first.Holder {
			if err := l.awaitSpill(queue, first); err != nil {
				spot.Done(false)
				spill, failure = false, err
				continue
			}
		}
		if err = l.startOn(queue, spot, sb, la); err == nil {
			return nil
		}
		switch failure = hostError("start the sandbox", last, err); {
		case errors.Is(err, rpc.Unmountable):
			return rpc.Errorf(rpc.Invalid, "%v", err)
		case fleet.Broken(err) && broken+1 < fleet.MaxTries && l.ctx.Err() == nil:
			broken, refused, failure = broken+1, nil, nil
		case errors.Is(err, rpc.Unloadable) && la.replaceable:
			l.logger.Warn("a host cannot load a capture", "host", last, "capture", spot.Capture, "error", err)
			l.loads.add(spot.Capture, last, failure)
			if unloaded++; unloaded == maxRefusals {
				return errOtherClass
			}
			failure = nil
		case mayWorkElsewhere(err) && len(refused)+1 < maxRefusals && queue.Err() == nil:
			refused = append(refused, last)
		default:
			return failure
		}
	}
}

// mayWorkElsewhere reports whether a start's error can be the host's own.
func mayWorkElsewhere(err error) bool {
	return errors.Is(err, rpc.Busy) || errors.Is(err, rpc.Unavailable) || errors.Is(err, rpc.Unloadable) || errors.Is(err, rpc.Damaged)
}

// awaitSpill waits until hosts other than its holder can read the capture.
func (l *Leader) awaitSpill(queue context.Context, c state.Capture) error {
	ctx, cancel := context.WithTimeout(queue, spillTimeout)
	defer cancel()
	if err := l.waitDurable(ctx, c.ID); err != nil {
		return rpc.Errorf(rpc.Busy, "another host would have to start the sandbox, but %v", err)
	}
	return nil
}

// widen opens hosts of other classes to a template whose own have no room.
func (l *Leader) widen(sb state.Sandbox, selector hostrpc.Labels) {
	if t, err := l.store.View().Template(sb.Team, sb.TemplateID); err == nil {
		l.classCapture(t, selector)
	}
}

func (l *Leader) startOn(queue context.Context, spot *fleet.Spot, sb *state.Sandbox, la launch) (err error) {
	defer func() { spot.Done(err == nil) }()
	trace.Mark(l.ctx, "place")
	if err := spot.Wait(queue); err != nil {
		return err
	}
	trace.Mark(l.ctx, "queue")
	next := *sb
	next.Capture, next.Run = spot.Capture, state.Run{
		Host: spot.Host.ID, Epoch: l.newEpoch(), Class: spot.Host.Class, Machine: la.captures[0].Machine, Lease: l.leaseFor(l.store.View(), *sb),
	}
	for _, c := range la.captures {
		if c.ID == spot.Capture && !la.boot && !c.DiskOnly {
			next.Class = c.Class
		}
	}
	defer l.logins.give(next.Host, next.Team, l.store.View().LinksOf(next.Capture))()
	req := hostrpc.StartRequest{VM: next.VM(), Settings: l.settingsOf(next), Capture: next.Capture, Boot: la.boot, Shared: la.shared, Resume: sb.Phase == state.Paused && !la.unhurried}
	if _, err := callOnce(l, next.Host, hostrpc.Start, req); err != nil {
		return err
	}
	trace.Mark(l.ctx, "host_call")
	l.leases.noteGrant(next)
	*sb = next
	return nil
}

// errOtherClass marks the refusal to start a capture on hosts of another class, or that failed to load it.
var errOtherClass = rpc.Errorf(rpc.Conflict, "no host can restore its memory")

func (l *Leader) explainNoMatch(c state.Capture) error {
	if !c.Durable() && !l.fleet.Status(c.Holder).Ready() {
		return rpc.Errorf(rpc.Unavailable, "the only copy of the capture is on host %s, which is not ready", c.Holder)
	}
	return fmt.Errorf("the capture was made on %s, and %w; a paused sandbox can still boot from its disk "+
		`(resume it with "memory": false, or disk-only)`, c.Class, errOtherClass)
}
