package hosts

import (
	"context"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/leader/vms"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const watchInterval = 250 * time.Millisecond

// watchHosts is the duty that acts on hosts' silence.
func (o *Owner) watchHosts() {
	for listening, last := time.Now(), time.Now(); o.term.Ctx.Err() == nil; await.Sleep(o.term.Ctx, watchInterval) {
		// Time in which this process stood still, as on a laptop that slept, is no host's fault.
		if time.Since(last) > watchInterval+o.term.HostTimes.Lease/3 {
			listening = time.Now()
		}
		last = time.Now()
		for _, h := range o.term.Fleet.Silent(min(vms.WithMargin(o.term.HostTimes.Lease), o.term.HostTimes.LostAfter)) {
			switch silence := min(h.Silence, time.Since(listening)); {
			case silence >= o.term.HostTimes.LostAfter:
				o.giveUp(h.ID, true, fmt.Sprintf("its host %s was lost: it did not report for %v", h.ID, o.term.HostTimes.LostAfter))
			case silence >= vms.WithMargin(o.term.HostTimes.Lease):
				o.giveUp(h.ID, false, fmt.Sprintf("its host %s was lost: it did not renew its lease", h.ID))
			}
		}
	}
}

// giveUpRemoved treats a removed host as lost. Its leases still have to run out.
func (o *Owner) giveUpRemoved(host string) *term.Job {
	return o.term.Jobs.Start("write off "+host, func() error {
		for ; o.term.Ctx.Err() == nil && o.term.View().Hosts().InUse(host); await.Sleep(o.term.Ctx, watchInterval) {
			o.giveUp(host, true, "its host "+host+" was removed from the cluster")
		}
		o.term.NoteGarbage()
		return nil
	})
}

// giveUp starts to restore the host's leased sandboxes. If the host is lost for good, it also ends
// the others, and records the captures that only the host has as lost.
func (o *Owner) giveUp(host string, forGood bool, reason string) {
	o.term.Fleet.Sever(host)
	view := o.term.View()
	kept := vms.Keep(!view.Members().Removed(host))
	for sb := range view.SandboxesOn(host) {
		switch {
		case view.Restorable(sb):
			o.term.Jobs.Start("restore "+sb.ID, func() error { return o.vms.RestoreIfFrozen(sb, reason) })
		case forGood:
			o.term.Jobs.Start("write off "+sb.ID, func() error {
				return o.vms.CommitEnd(sb, state.EndSandbox{VM: sb.VM(), End: state.End{Cause: state.PlatformFault, Reason: reason, At: term.Now()}, Keep: kept})
			})
		}
	}
	if !forGood {
		return
	}
	for c := range view.CapturesHeldBy(host) {
		o.term.Jobs.Start("write off "+c.ID, func() error {
			if o.isInStore(c.ID) {
				return o.term.Log.Apply(state.MarkDurable{Captures: []string{c.ID}})
			}
			return o.term.Log.Apply(state.LoseCapture{Capture: c.ID, Reason: reason + ", and had the only copy of its last capture", At: term.Now(), Keep: kept})
		})
	}
}

// isInStore asks any host whether a capture's upload ended before its holder could report that.
func (o *Owner) isInStore(capture string) bool {
	ctx, cancel := context.WithTimeout(o.term.Ctx, term.ProbeTimeout)
	defer cancel()
	host, err := o.term.AnyHost(ctx)
	if err == nil {
		_, err = fleet.Call(ctx, o.term.Fleet, host, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: capture})
	}
	return err == nil
}
