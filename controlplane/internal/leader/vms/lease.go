package vms

import (
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// leases knows when each host was last granted a lease, and so when its VMs are sure to be frozen.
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

// WithMargin allows for clocks that run at different rates, and for the time that freezing takes.
func WithMargin(lease time.Duration) time.Duration { return lease + lease/3 }

// NoteGrant follows a call that has given the sandbox's VM its lease, if it has one.
func (o *Owner) NoteGrant(sb state.Sandbox) {
	if sb.Lease > 0 {
		o.leases.mu.Lock()
		defer o.leases.mu.Unlock()
		o.leases.granted[sb.Host] = time.Now()
	}
}

// revoke reports whether the VM is sure to be frozen, and then keeps it so until release.
func (ls *leases) revoke(sb state.Sandbox) (release func(), ok bool) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if time.Since(term.Latest(ls.began, ls.granted[sb.Host])) < WithMargin(sb.Lease) {
		return nil, false
	}
	ls.revoked[sb.VM()] = true
	return func() {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		delete(ls.revoked, sb.VM())
	}, true
}

// LeaseFor returns the lease that the sandbox's policy asks for.
func (o *Owner) LeaseFor(view state.View, sb state.Sandbox) time.Duration {
	if view.Pools().PolicyOf(sb.Team, sb.TemplateID).OnHostLoss == state.OnHostLossRestore {
		return o.term.HostTimes.Lease
	}
	return 0
}

// confirm returns a recent instant at which no later leader had been elected. All hosts share it,
// so that the log's load does not grow with the fleet.
func (o *Owner) confirm() (time.Time, error) {
	o.leases.confirming.Lock()
	defer o.leases.confirming.Unlock()
	if at := time.Now(); at.Sub(o.leases.confirmed) > o.term.HostTimes.Lease/10 {
		if err := o.term.Log.Barrier(); err != nil {
			return time.Time{}, err
		}
		o.leases.confirmed = at
	}
	return o.leases.confirmed, nil
}

// grantLeases notes that a locked host's leases are renewed from age before the report was received. It
// returns those of the host's VMs whose replacement is being committed, which must not be renewed.
func (o *Owner) grantLeases(host string, h *hostVMs, received time.Time) (revoked []hostrpc.VM, age time.Duration, _ error) {
	confirmed, err := o.confirm()
	if err != nil {
		return nil, 0, err
	}
	o.leases.mu.Lock()
	defer o.leases.mu.Unlock()
	for id := range o.leases.revoked {
		if h.vms[id] != nil {
			revoked = append(revoked, id)
		}
	}
	o.leases.granted[host] = time.Now()
	return revoked, max(0, received.Sub(confirmed)), nil
}

func (o *Owner) leaseOutdated(view state.View, sb state.Sandbox) bool {
	return (sb.Lease > 0) != (o.LeaseFor(view, sb) > 0)
}

// updateLease follows a change of a locked sandbox's policy. The VM gets a lease before Raft records
// it and loses it after, so Raft never claims a lease that the VM lacks.
func (o *Owner) updateLease(sb state.Sandbox) error {
	view := o.term.View()
	if !sb.HasVM() || !o.leaseOutdated(view, sb) {
		return nil
	}
	if sb.Lease = o.LeaseFor(view, sb); sb.Lease > 0 {
		if err := o.resync(sb); err != nil {
			return err
		}
	}
	return o.term.Log.Apply(state.SetLease{VM: sb.VM(), Lease: sb.Lease})
}

// RestoreIfFrozen restores a sandbox of a silent host, once its lease is out. It takes no lock,
// which a call to that host may hold.
func (o *Owner) RestoreIfFrozen(sb state.Sandbox, reason string) error {
	release, ok := o.leases.revoke(sb)
	if !ok {
		return nil
	}
	err := o.restore(sb, reason)
	if !fleet.Broken(err) {
		release()
	}
	return err
}
