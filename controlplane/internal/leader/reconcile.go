package leader

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// probeTimeout bounds the question whether a host still has a capture.
const probeTimeout = 5 * time.Second

// Observe takes in a host's report, and starts a job for each difference from the state. A report
// can be older than the last operation, so each job looks again, under the sandbox's lock.
func (l *Leader) Observe(host string, r hostrpc.Report) (hostrpc.ReportReply, error) {
	if _, known := l.store.View().Host(host); !known {
		if err := l.log.Apply(state.AddHost{Host: state.Host{ID: host, Team: state.SystemTeam, Hostname: r.Hostname, JoinedAt: now()}}); err != nil {
			return hostrpc.ReportReply{}, err
		}
		l.logger.Info("host joined", "host", host, "hostname", r.Hostname, "class", r.Class.String())
	}
	r = l.stores.vet(host, r)
	l.fleet.Observe(host, r)
	l.noteRoom(r)
	view := l.store.View()
	l.reconcileVMs(view, host, r.VMs)
	l.reconcileCaptures(view, host, r)
	if r.Fault == "" && !view.Unconfirmed() {
		l.handInAll(view, host)
	}
	return l.renew(host, r.VMs)
}

func wants(sb state.Sandbox, host string, vm hostrpc.VM) bool {
	return sb.HasVM() && sb.Host == host && sb.VM() == vm
}

func (l *Leader) reconcileVMs(view state.View, host string, vms []hostrpc.VMStatus) {
	reported := make(map[hostrpc.VM]hostrpc.VMStatus, len(vms))
	for _, vm := range vms {
		reported[vm.VM] = vm
		if sb, _ := view.SandboxByID(vm.Sandbox); !wants(sb, host, vm.VM) {
			l.tend(fmt.Sprintf("check epoch %d of", vm.Epoch), vm.Sandbox, func(sb state.Sandbox) error { return l.stopStray(sb, host, vm.VM) })
		}
	}
	for sb := range view.SandboxesOn(host) {
		vm, ok := reported[sb.VM()]
		switch {
		case !ok || vm.End != nil || vm.Closed:
			l.tend("settle", sb.ID, func(sb state.Sandbox) error {
				_, err := l.settle(sb)
				return err
			})
		case vm.Evict != "":
			l.tend("evict", sb.ID, l.evict)
		case l.leaseOutdated(view, sb):
			l.tend("change the lease of", sb.ID, l.updateLease)
		case vm.Lease != sb.Lease || l.isUnsynced(sb.ID):
			l.tend("update", sb.ID, l.resync)
		case isIdle(view, sb, vm):
			l.tendCapture("pause idle", sb.ID, l.pauseIfIdle)
		}
	}
}

func (l *Leader) stopStray(sb state.Sandbox, host string, vm hostrpc.VM) error {
	view := l.store.View()
	if s, _ := view.Stranded(host, vm.Sandbox); wants(sb, host, vm) || s.VM() == vm || keptUntilConfirmed(view, sb, vm) {
		return nil
	}
	// A run that the record has reached and left never comes back. Any other could be the work of a
	// newer leader.
	if sb.Epoch < vm.Epoch {
		if err := l.log.Barrier(); err != nil {
			return err
		}
		if sb, _ = l.store.View().SandboxByID(vm.Sandbox); wants(sb, host, vm) {
			return nil
		}
		defer l.noteGarbage()
	}
	_, err := call(l, host, hostrpc.Stop, vm)
	return err
}

func (l *Leader) isUnsynced(id string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.unsynced[id]
}

func (l *Leader) resync(sb state.Sandbox) error {
	if sb.HasVM() {
		if _, err := call(l, sb.Host, hostrpc.Update, hostrpc.UpdateRequest{VM: sb.VM(), Settings: l.settingsOf(sb)}); err != nil {
			return err
		}
		l.leases.noteGrant(sb)
	}
	l.setUnsynced(sb.ID, false)
	return nil
}

func (l *Leader) reconcileCaptures(view state.View, host string, r hostrpc.Report) {
	held := make(map[string]bool, len(r.Captures))
	var durable []string
	for _, c := range r.Captures {
		held[c.ID] = true
		if _, recorded := view.Capture(c.ID); recorded && c.Durable {
			durable = append(durable, c.ID)
		}
	}
	if len(durable) > 0 {
		l.jobs.start("release durable captures on "+host, func() error { return l.releaseDurable(host, durable) })
	}
	for _, id := range unrecorded(view, r) {
		l.forgetLater(host, id)
	}
	if r.Fault != "" {
		return
	}
	for c := range view.CapturesHeldBy(host) {
		if !held[c.ID] {
			l.jobs.start("look for "+c.ID, func() error { return l.probeCapture(c) })
		}
	}
}

// unrecorded lists the captures that the host keeps something for, and Raft has no record of.
func unrecorded(view state.View, r hostrpc.Report) []string {
	all := slices.Clone(r.Waiting)
	for _, c := range r.Captures {
		all = append(all, c.ID)
	}
	return slices.DeleteFunc(all, func(id string) bool {
		_, recorded := view.Capture(id)
		return recorded
	})
}

func (l *Leader) releaseDurable(host string, captures []string) error {
	view := l.store.View()
	if slices.ContainsFunc(captures, func(id string) bool { c, _ := view.Capture(id); return !c.Durable() }) {
		crashpoint.Reach("durable-reported")
		if err := l.log.Apply(state.MarkDurable{Captures: captures}); err != nil {
			return err
		}
		crashpoint.Reach("durable-recorded")
	}
	_, err := call(l, host, hostrpc.Forget, hostrpc.CaptureList{Captures: captures, Durable: true})
	return err
}

// forgetLater makes the host let go of a capture, once it is sure that nothing will record it.
func (l *Leader) forgetLater(host, id string) *job {
	wanted := func() bool {
		view := l.store.View()
		_, recorded := view.Capture(id)
		// To a restored cluster, all that was captured after the backup is unrecorded.
		return recorded || view.Unconfirmed() || hasStranded(view, host)
	}
	forget := func() error {
		if wanted() {
			return nil
		}
		if err := l.log.Barrier(); err != nil {
			return err
		}
		if wanted() {
			return nil
		}
		defer l.noteGarbage()
		_, err := call(l, host, hostrpc.Forget, hostrpc.CaptureList{Captures: []string{id}})
		return err
	}
	return l.jobs.start("forget "+id+" on "+host, func() error {
		if sandbox, ok := ids.CapturedSandbox(id); ok {
			return l.locked(sandbox, func(sb state.Sandbox) error {
				// It may be the capture of a pause that an earlier leader did not live to record.
				if _, recorded := l.store.View().Capture(id); !recorded && sb.Host == host {
					if _, err := l.settle(sb); err != nil {
						return err
					}
				}
				return forget()
			})
		}
		l.mu.Lock()
		_, building := l.building[id]
		l.mu.Unlock()
		if building {
			return nil
		}
		return forget()
	})
}

// probeCapture finds out what became of a capture that its holder did not report.
func (l *Leader) probeCapture(c state.Capture) error {
	ctx, cancel := context.WithTimeout(l.ctx, probeTimeout)
	defer cancel()
	switch _, err := fleet.Call(ctx, l.fleet, c.Holder, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.ID}); {
	case err == nil:
		return l.log.Apply(state.MarkDurable{Captures: []string{c.ID}})
	case errors.Is(err, rpc.NotFound), errors.Is(err, rpc.Damaged):
		reason := fmt.Sprintf("its only copy was lost on host %s before it reached the store: %v", c.Holder, err)
		return l.log.Apply(state.LoseCapture{Capture: c.ID, Reason: reason, At: now(), Keep: keep(false)})
	default:
		return nil // it is still uploading, or the next report will tell
	}
}
