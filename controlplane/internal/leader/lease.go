package leader

import (
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// leases knows the latest time from which a host can be counting the lease of a VM.
//
// A renewal counts from no later than an instant at which its leader was confirmed as such. So all
// that earlier leaders granted counts from before this term began, even if one of them still runs.
type leases struct {
	mu    sync.Mutex
	began time.Time
	// granted is by host.
	granted map[string]time.Time
	// revoked holds the VMs whose replacement is being committed.
	revoked map[hostrpc.VM]bool

	confirming sync.Mutex
	confirmed  time.Time
}

func (ls *leases) init() {
	ls.began, ls.granted, ls.revoked = time.Now(), map[string]time.Time{}, map[hostrpc.VM]bool{}
}

// withMargin allows for clocks that run at different rates, and for the time that freezing takes.
func withMargin(lease time.Duration) time.Duration { return lease + lease/3 }

// noteGrant follows a call that has given the sandbox's VM its lease, if it has one.
func (ls *leases) noteGrant(sb state.Sandbox) {
	if sb.Lease > 0 {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		ls.granted[sb.Host] = time.Now()
	}
}

// revoke reports whether the VM is sure to be frozen, and then keeps it so until release.
func (ls *leases) revoke(sb state.Sandbox) (release func(), ok bool) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if time.Since(latest(ls.began, ls.granted[sb.Host])) < withMargin(sb.Lease) {
		return nil, false
	}
	ls.revoked[sb.VM()] = true
	return func() {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		delete(ls.revoked, sb.VM())
	}, true
}

// leaseFor returns the lease that the sandbox's policy asks for.
func (l *Leader) leaseFor(view state.View, sb state.Sandbox) time.Duration {
	if view.PolicyOf(sb.Team, sb.TemplateID).OnHostLoss == state.OnHostLossRestore {
		return l.hostTimes.Lease
	}
	return 0
}

// confirm returns a recent instant at which no later leader had been elected. All hosts share it,
// so that the log's load does not grow with the fleet.
func (l *Leader) confirm() (time.Time, error) {
	l.leases.confirming.Lock()
	defer l.leases.confirming.Unlock()
	if at := time.Now(); at.Sub(l.leases.confirmed) > l.hostTimes.Lease/10 {
		if err := l.log.Barrier(); err != nil {
			return time.Time{}, err
		}
		l.leases.confirmed = at
	}
	return l.leases.confirmed, nil
}

// renew answers a report that has just come.
func (l *Leader) renew(host string, vms []hostrpc.VMStatus) (reply hostrpc.ReportReply, _ error) {
	leased := func(vm hostrpc.VMStatus) bool { return vm.Lease > 0 && vm.End == nil }
	if !slices.ContainsFunc(vms, leased) {
		return reply, nil
	}
	received := time.Now()
	confirmed, err := l.confirm()
	if err != nil {
		return reply, err
	}
	l.leases.mu.Lock()
	defer l.leases.mu.Unlock()
	view := l.store.View()
	for _, vm := range vms {
		if sb, _ := view.SandboxByID(vm.Sandbox); leased(vm) && wants(sb, host, vm.VM) && !l.leases.revoked[vm.VM] {
			reply.Renewed = append(reply.Renewed, vm.VM)
		}
	}
	l.leases.granted[host], reply.Age = time.Now(), max(0, received.Sub(confirmed))
	return reply, nil
}

func (l *Leader) leaseOutdated(view state.View, sb state.Sandbox) bool {
	return (sb.Lease > 0) != (l.leaseFor(view, sb) > 0)
}

// updateLease follows a change of a locked sandbox's policy. Whenever Raft says that a VM has a
// lease, it has.
func (l *Leader) updateLease(sb state.Sandbox) error {
	view := l.store.View()
	if !sb.HasVM() || !l.leaseOutdated(view, sb) {
		return nil
	}
	if sb.Lease = l.leaseFor(view, sb); sb.Lease > 0 {
		if err := l.resync(sb); err != nil {
			return err
		}
	}
	return l.log.Apply(state.SetLease{VM: sb.VM(), Lease: sb.Lease})
}

// restoreIfFrozen restores a sandbox of a silent host, once its lease is out. It takes no lock,
// which a call to that host may hold.
func (l *Leader) restoreIfFrozen(sb state.Sandbox, reason string) error {
	release, ok := l.leases.revoke(sb)
	if !ok {
		return nil
	}
	err := l.restore(sb, reason)
	if !fleet.Broken(err) {
		release()
	}
	return err
}
