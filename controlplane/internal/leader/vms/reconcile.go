package vms

import (
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Reconcile takes in the VMs of a report, and returns the reply. It starts a job for each VM that differs
// from its record, or that should be paused. Its cost follows what has changed on either side.
func (o *Owner) Reconcile(host string, r hostrpc.Report) (reply hostrpc.ReportReply, err error) {
	received, h := time.Now(), o.reports.of(host)
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.follows(r) {
		return reply, nil
	}
	if h.vms == nil {
		o.takeFirst(host, h, r)
	} else {
		h.take(r, func(id hostrpc.VM) { h.unsettled[id] = true })
	}
	// The grant comes before the view, so that the view has every restore that is not among the revoked.
	if reply.RenewsWanted = h.leased > 0; reply.RenewsWanted {
		if reply.Unwanted, reply.Age, err = o.grantLeases(host, h, received); err != nil {
			return hostrpc.ReportReply{}, err
		}
	}
	view := o.catchUp(h)
	for id := range h.unsettled {
		delete(h.idle, id)
		switch sb, _ := view.SandboxByID(id.Sandbox); {
		case Wants(sb, host, id):
			if o.compare(view, h, sb) {
				delete(h.unsettled, id)
			}
		case h.vms[id] == nil:
			delete(h.unsettled, id)
		default:
			if reply.Unwanted = append(reply.Unwanted, id); sb.VM() == id && (lately(sb.PausedAt) || lately(sb.End.At)) {
				continue // its Stop is under way
			}
			o.InBackground(fmt.Sprintf("check epoch %d of", id.Epoch), id.Sandbox, func(sb state.Sandbox) error { return o.stopStray(sb, host, id) })
		}
	}
	o.pauseIdle(view, h)
	if r.Number == 0 {
		return hostrpc.ReportReply{Renewed: reply.Renewals(r.VMs), Age: reply.Age}, nil
	}
	reply.Taken, reply.IdleLimits = r.Number, h.listIdleLimits()
	return reply, nil
}

// lately reports whether a change is so recent that a report which lacks it is most likely just older. A
// call to the host for each such change would make a busy leader busier.
func lately(at time.Time) bool { return time.Since(at).Abs() < hostrpc.ReportInterval }

// takeFirst takes a locked host's first list of the term. The reply needs only to know which VMs are not
// wanted. The others are compared in the background, one host at a time.
func (o *Owner) takeFirst(host string, h *hostVMs, r hostrpc.Report) {
	view := o.catchUp(h)
	h.take(r, func(id hostrpc.VM) {
		if sb, _ := view.SandboxByID(id.Sandbox); !Wants(sb, host, id) {
			h.unsettled[id] = true
		}
	})
	o.term.Jobs.Start("compare the VMs of "+host, func() error {
		select {
		case o.reports.comparing <- struct{}{}:
			defer func() { <-o.reports.comparing }()
		case <-o.term.Ctx.Done():
			return term.ErrSteppedDown
		}
		h.mu.Lock()
		defer h.mu.Unlock()
		view := o.catchUp(h)
		for sb := range view.SandboxesOn(host) {
			if !o.compare(view, h, sb) {
				h.unsettled[sb.VM()] = true
			}
		}
		return nil
	})
}

// compare reports whether a sandbox's VM is as its record says, and may stay so. If not, it starts the job
// that sees to that. It also notes a VM that is idle. The host is locked.
func (o *Owner) compare(view state.View, h *hostVMs, sb state.Sandbox) (settled bool) {
	vm := h.vms[sb.VM()]
	if vm == nil && lately(sb.RunningSince) {
		return false // the report is older than the start
	}
	if vm == nil || vm.End != nil || vm.Closed {
		o.InBackground("settle", sb.ID, func(sb state.Sandbox) error {
			_, err := o.Settle(sb)
			return err
		})
		return false
	}
	var idleLimit time.Duration
	if sb.Phase == state.Running {
		idleLimit = view.Pools().PolicyOf(sb.Team, sb.TemplateID).PauseAfterIdle.Value()
		// The last leader may have died between changing a VM's settings and recording that, or before it
		// had passed on a change to a pool's rules. Its last call may even reach the host only now.
		if !vm.digestChecked && !o.term.Made(sb.Epoch) && vm.Digest != SettingsOf(view, sb).Digest() {
			o.SetUnsynced(sb.ID, true)
		}
		vm.digestChecked = true
	}
	switch h.setIdleLimit(vm, idleLimit); {
	case vm.Evict != "":
		o.InBackground("evict", sb.ID, o.evict)
		return false
	case o.leaseOutdated(view, sb):
		o.InBackground("change the lease of", sb.ID, o.updateLease)
	case vm.Lease != sb.Lease || o.needsResync(view, sb):
		o.InBackground("update", sb.ID, o.resync)
	default:
		settled = !o.isUnsynced(sb.ID)
	}
	// Also while updates keep failing.
	if idleLimit == 0 || vm.IdleFor < idleLimit {
		return settled
	} else if !isIdle(view, sb, vm.VMStatus) {
		return false // it will be, once it has run for that long
	}
	h.idle[sb.VM()] = sb.Team
	return settled
}

// pauseIdle puts a locked host's idle VMs in its line for captures. It reads no record of a team whose line is full.
func (o *Owner) pauseIdle(view state.View, h *hostVMs) {
	full := map[string]bool{}
	for id, team := range h.idle {
		if !full[team] {
			sb, _ := view.SandboxByID(id.Sandbox)
			full[team] = o.CaptureInBackground("pause idle", sb, o.pauseIfIdle)
		}
	}
}

// ShutOut returns once a node that lags can no longer reach the VM of a sandbox that was just deleted.
// Either the VM has stopped, or its host no longer goes by an answer from before the delete.
func (o *Owner) ShutOut(sb state.Sandbox) {
	host := o.term.Fleet.Status(sb.Host)
	if !host.Expected() {
		await.Sleep(o.term.Ctx, time.Until(host.SeenAt.Add(hostrpc.ConfirmedFor)))
		return
	}
	outdated, stop := time.After(hostrpc.ConfirmedFor), o.stopLater(sb.Host, sb.VM())
	select {
	case <-stop.Done:
		if stop.Err != nil {
			select {
			case <-outdated:
			case <-o.term.Ctx.Done():
			}
		}
	case <-outdated:
	}
}

func (o *Owner) stopStray(sb state.Sandbox, host string, vm hostrpc.VM) error {
	view := o.term.View()
	if s, _ := view.Hosts().Stranded(host, vm.Sandbox); Wants(sb, host, vm) || s.VM() == vm || KeptUntilConfirmed(view, sb, vm) {
		return nil
	}
	// An epoch above the record's could be a newer leader's, so the leadership is confirmed first.
	if sb.Epoch < vm.Epoch {
		if err := o.term.Log.Barrier(); err != nil {
			return err
		}
		if sb, _ = o.term.View().SandboxByID(vm.Sandbox); Wants(sb, host, vm) {
			return nil
		}
		defer o.term.NoteGarbage()
	}
	_, err := term.Call(o.term, host, hostrpc.Stop, vm)
	return err
}

// KeptUntilConfirmed reports whether a VM must be left alone until the cluster is confirmed: the former
// cluster started it, and it may be the only copy of a sandbox that the record does not have running.
// sb is the record with the VM's ID, if there is one.
func KeptUntilConfirmed(view state.View, sb state.Sandbox, vm hostrpc.VM) bool {
	return term.OfFormerCluster(view, vm.Epoch) && (sb.Epoch != vm.Epoch || sb.Phase == state.Ended)
}
