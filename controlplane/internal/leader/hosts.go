package leader

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// expectHosts tells the fleet what Raft knows of hosts, at the start of a term.
func (l *Leader) expectHosts(view state.View) {
	for h := range view.Hosts() {
		l.fleet.Expect(h.ID, h.Standing != state.InService)
	}
	for h := range view.HostsIn(state.Removed) {
		if l.fleet.Remove(h.ID); view.HostInUse(h.ID) {
			l.writeOff(h.ID)
		}
	}
}

// SetStanding cordons, uncordons or starts to drain a host. Cordoning ends a drain.
func (l *Leader) SetStanding(ctx context.Context, ref string, standing state.Standing) (state.Host, error) {
	return l.changeHost(ctx, ref, standing, func(state.Host) error { return nil })
}

// RemoveHost takes a host out of the cluster for good, and returns once what it had was restored or
// has ended. It refuses one that reports and still has something to lose.
func (l *Leader) RemoveHost(ctx context.Context, ref string) error {
	h, err := l.changeHost(ctx, ref, state.Removed, func(h state.Host) error {
		if left := l.HostState(h); left.Expected() && (left.Running+left.Uploading > 0 || left.Building) {
			return rpc.Errorf(rpc.Conflict, "host %s reports and is in use, with %d running sandboxes and %d captures to upload; drain it first",
				h.ID, left.Running, left.Uploading)
		}
		return nil
	})
	if err != nil {
		return err
	}
	select {
	case <-l.writeOff(h.ID).done:
	case <-ctx.Done():
	}
	return nil
}

func (l *Leader) changeHost(ctx context.Context, ref string, standing state.Standing, check func(state.Host) error) (state.Host, error) {
	h, err := l.store.View().FindHost(ref)
	if err != nil {
		return h, err
	}
	unlock, err := l.lock(ctx, "host "+h.ID)
	if err != nil {
		return h, err
	}
	defer unlock()
	if err := check(h); err != nil {
		return h, err
	}
	if err := l.log.Apply(state.SetStanding{Host: h.ID, Standing: standing, At: now()}); err != nil {
		return h, err
	}
	if h.Standing = standing; standing == state.Removed {
		l.fleet.Remove(h.ID)
	} else {
		l.fleet.SetCordoned(h.ID, standing != state.InService)
	}
	if standing != state.Draining {
		l.drains.Delete(h.ID)
	}
	return h, nil
}

// writeOff treats a removed host as lost. Its leases still have to run out.
func (l *Leader) writeOff(host string) *job {
	return l.jobs.start("write off "+host, func() error {
		for ; l.ctx.Err() == nil && l.store.View().HostInUse(host); await.Sleep(l.ctx, watchInterval) {
			l.giveUp(host, true, "its host "+host+" was removed from the cluster")
		}
		l.noteGarbage()
		return nil
	})
}

// HostState is what the leader knows of a host beyond its record.
type HostState struct {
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
func (s HostState) Empty() bool {
	return s.Running+s.Warm+s.Uploading+s.Starting == 0 && !s.Building && !s.Home && (!s.Up() || s.LiveVMs() == 0)
}

// HostState describes a host.
func (l *Leader) HostState(h state.Host) HostState {
	view := l.store.View()
	s := HostState{Status: l.fleet.Status(h.ID)}
	s.Lost = s.Silence >= l.hostTimes.LostAfter
	for sb := range view.SandboxesOn(h.ID) {
		if sb.Phase == state.Warm {
			s.Warm++
		} else if s.Running++; h.Standing == state.Draining && s.Blocked == nil {
			s.Blocked = l.drainOf(h.ID).blocked(sb.ID)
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
	if err := view.CheckNoVolumes(h.ID); err != nil {
		if s.Home = true; h.Standing == state.Draining && s.Blocked == nil {
			s.Blocked = err
		}
	}
	for range view.CapturesHeldBy(h.ID) {
		s.Uploading++
	}
	l.mu.Lock()
	s.Building = slices.Contains(slices.Collect(maps.Values(l.building)), h.ID)
	l.mu.Unlock()
	if h.Standing == state.Draining && !s.Ready() && !s.Empty() {
		s.Blocked = errors.New("the host is not ready")
	}
	return s
}
