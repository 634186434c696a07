package vms

import (
	"fmt"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Reconcile starts a job for each VM of a report that differs from its record, or that should be paused.
func (o *Owner) Reconcile(view state.View, host string, vms []hostrpc.VMStatus) {
	reported := make(map[hostrpc.VM]hostrpc.VMStatus, len(vms))
	for _, vm := range vms {
		reported[vm.VM] = vm
		if sb, _ := view.SandboxByID(vm.Sandbox); !Wants(sb, host, vm.VM) {
			o.InBackground(fmt.Sprintf("check epoch %d of", vm.Epoch), vm.Sandbox, func(sb state.Sandbox) error { return o.stopStray(sb, host, vm.VM) })
		}
	}
	for sb := range view.SandboxesOn(host) {
		vm, ok := reported[sb.VM()]
		switch {
		case !ok || vm.End != nil || vm.Closed:
			o.InBackground("settle", sb.ID, func(sb state.Sandbox) error {
				_, err := o.Settle(sb)
				return err
			})
		case vm.Evict != "":
			o.InBackground("evict", sb.ID, o.evict)
		case o.leaseOutdated(view, sb):
			o.InBackground("change the lease of", sb.ID, o.updateLease)
		case vm.Lease != sb.Lease || o.isUnsynced(sb.ID):
			o.InBackground("update", sb.ID, o.resync)
		case isIdle(view, sb, vm):
			o.CaptureInBackground("pause idle", sb, o.pauseIfIdle)
		}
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
