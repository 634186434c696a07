// Package hosts owns the hosts' standing in the cluster: joining, cordons, drains and removal, and
// what becomes of the sandboxes of a host that is lost, or that returns.
package hosts

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// VMs acts on the VMs of a host that is lost, or has returned.
type VMs interface {
	RestoreIfFrozen(sb state.Sandbox, reason string) error
	CommitEnd(state.Sandbox, state.EndSandbox) error
	Inspect(state.Sandbox) (hostrpc.VMStatus, error)
	ForgetHost(host string)
	AcquireCapturePermit(host, team string) (release func(), err error)
}

// Work knows whether a host is making a capture that Raft does not show yet.
type Work interface {
	Busy(host string) bool
}

// Sandboxes moves a running sandbox off a draining host.
type Sandboxes interface {
	Move(id, from string) error
}

// Records takes what a host has yet to tell of its VMs.
type Records interface {
	TakeLast(ctx context.Context, host string) error
}

// Storage keeps collection from deleting what is being handed in.
type Storage interface {
	HoldCollection() (release func(), err error)
}

// Owner is safe for concurrent use.
type Owner struct {
	term      *term.Term
	vms       VMs
	work      Work
	sandboxes Sandboxes
	records   Records
	storage   Storage
	*shared
}

type shared struct {
	// locks has one for each host, which keeps Raft and the fleet agreed on its standing. No other is taken under it.
	locks term.Locks
	// drains holds a *drain for each draining host.
	drains sync.Map
}

// New returns an owner that needs Bind.
func New() Owner { return Owner{shared: &shared{}} }

// Bind sets the term that this copy of the owner works in, and the owners that it calls.
func (o *Owner) Bind(t *term.Term, vms VMs, work Work, sandboxes Sandboxes, records Records, storage Storage) {
	o.term, o.vms, o.work, o.sandboxes, o.records, o.storage = t, vms, work, sandboxes, records, storage
}

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() {
	return []func(){o.watchHosts, o.term.Duty(20*time.Millisecond, o.drainHosts), o.term.Duty(time.Second, o.expireKept)}
}

// Expect tells the fleet what Raft knows of hosts, at the start of a term.
func (o *Owner) Expect(view state.View) {
	for h := range view.Hosts().All() {
		o.term.Fleet.Expect(h.ID, h.Standing != state.InService)
	}
	for h := range view.Hosts().In(state.Removed) {
		if o.term.Fleet.Remove(h.ID); view.Hosts().InUse(h.ID) {
			o.giveUpRemoved(h.ID)
		}
	}
}

// Join records a host at its first report.
func (o *Owner) Join(host string, r hostrpc.Report) error {
	if _, known := o.term.View().Hosts().Get(host); known {
		return nil
	}
	if err := o.term.Log.Apply(state.AddHost{Host: state.Host{ID: host, Team: state.SystemTeam, Hostname: r.Hostname, JoinedAt: term.Now()}}); err != nil {
		return err
	}
	o.term.Logger.Info("host joined", "host", host, "hostname", r.Hostname, "class", r.Class.String())
	return nil
}

// SetStanding cordons, uncordons or starts to drain a host. Cordoning ends a drain.
func (o *Owner) SetStanding(ctx context.Context, ref string, standing state.Standing) (state.Host, error) {
	return o.changeHost(ctx, ref, standing, func(state.Host) error { return nil })
}

// Remove takes a host out of the cluster for good, and returns once what it had was restored or
// has ended. It refuses one that reports and still has something to lose.
func (o *Owner) Remove(ctx context.Context, ref string) error {
	removable := func(h state.Host) error {
		if left := o.State(h); left.Expected() && (left.Running+left.Uploading > 0 || left.Building) {
			return rpc.Errorf(rpc.Conflict, "host %s reports and is in use, with %d running sandboxes and %d captures to upload; drain it first",
				h.ID, left.Running, left.Uploading)
		}
		return o.term.View().Volumes().CheckNoneOn(h.ID)
	}
	h, err := o.changeHost(ctx, ref, state.Removed, func(h state.Host) error {
		if err := removable(h); err != nil {
			return err
		}
		// The host can have got a sandbox while it was being asked.
		return cmp.Or(o.records.TakeLast(ctx, h.ID), removable(h))
	})
	if err != nil {
		return err
	}
	select {
	case <-o.giveUpRemoved(h.ID).Done:
	case <-ctx.Done():
	}
	return nil
}

func (o *Owner) changeHost(ctx context.Context, ref string, standing state.Standing, check func(state.Host) error) (state.Host, error) {
	h, err := o.term.View().Hosts().Find(ref)
	if err != nil {
		return h, err
	}
	unlock, err := o.locks.Lock(ctx, o.term, h.ID)
	if err != nil {
		return h, err
	}
	defer unlock()
	if err := check(h); err != nil {
		return h, err
	}
	if err := o.term.Log.Apply(state.SetStanding{Host: h.ID, Standing: standing, At: term.Now()}); err != nil {
		return h, err
	}
	if h.Standing = standing; standing == state.Removed {
		o.term.Fleet.Remove(h.ID)
		o.vms.ForgetHost(h.ID)
	} else {
		o.term.Fleet.SetCordoned(h.ID, standing != state.InService)
	}
	if standing != state.Draining {
		o.drains.Delete(h.ID)
	}
	return h, nil
}

// State is what the leader knows of a host beyond its record.
type State struct {
	fleet.Status
	// Lost says that the host has been silent for so long that its sandboxes were given up.
	Lost bool
	// Running, Warm and Uploading count what Raft has on the host.
	Running, Warm, Uploading int
	Building                 bool
	// Home says that it serves persistent volumes.
	Home bool
	// Blocked is why the last try to move one of its sandboxes failed, or names a volume that stays.
	Blocked error
}

// Empty reports whether the host could be switched off without loss.
func (s State) Empty() bool {
	return s.Running+s.Warm+s.Uploading+s.Starting == 0 && !s.Building && !s.Home && (!s.Up() || s.LiveVMs() == 0)
}

// State describes a host.
func (o *Owner) State(h state.Host) State {
	view := o.term.View()
	s := State{Status: o.term.Fleet.Status(h.ID)}
	s.Lost = s.Silence >= o.term.HostTimes.LostAfter
	if s.Running, s.Warm = view.CountOn(h.ID); h.Standing == state.Draining {
		for sb := range view.SandboxesOn(h.ID) {
			if sb.Phase != state.Warm && s.Blocked == nil {
				s.Blocked = o.drainOf(h.ID).blocked(sb.ID)
			}
		}
	}
	if h.Standing == state.Draining && s.Expected() {
		// A move that was cut short leaves its sandbox without a VM, and this host is its last resort.
		for sb := range view.Displaced() {
			if sb.Host == h.ID {
				s.Running++
			}
		}
	}
	if err := view.Volumes().CheckNoneOn(h.ID); err != nil {
		if s.Home = true; h.Standing == state.Draining && s.Blocked == nil {
			s.Blocked = err
		}
	}
	for range view.CapturesHeldBy(h.ID) {
		s.Uploading++
	}
	s.Building = o.work.Busy(h.ID)
	if h.Standing == state.Draining && !s.Ready() && !s.Empty() {
		s.Blocked = errors.New("the host is not ready")
	}
	return s
}
