// Package vms keeps each sandbox's record in line with its VM, once that has started. It has the
// sandboxes' locks, and the steps that operations are made of: capture, pause, update, stop and end.
// It also reconciles VMs with their hosts' reports, and grants their leases.
package vms

import (
	"context"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// BackgroundCaptures is how many captures that no request waits for a host with that many CPUs is given
// at once. docs/cluster/limits.md lists it.
func BackgroundCaptures(cpus int) int { return max(8, cpus/4) }

// waitingPerPermit bounds the captures of one kind and team that stand in a host's line. It is enough to
// keep the host busy until its next report, when the line is filled again.
const waitingPerPermit = 4

// Owner is safe for concurrent use.
type Owner struct {
	term *term.Term
	*shared
}

type shared struct {
	// locks has one for each sandbox. A permit is taken before it, and the mutexes below after it.
	locks    term.Locks
	captures term.Permits
	traffic  traffic
	leases   leases
	reports  reports

	mu sync.Mutex
	// unsynced holds the sandboxes whose VMs may have other settings than their records.
	unsynced map[string]mismatch
	// rulesEpoch is above that of every VM that started before a pool's rules last changed.
	rulesEpoch uint64
}

// New returns an owner that needs Bind.
func New(view state.View) Owner {
	s := &shared{captures: term.Permits{Limit: BackgroundCaptures}, unsynced: map[string]mismatch{}}
	s.leases.began, s.leases.granted, s.leases.revoked = time.Now(), map[string]time.Time{}, map[hostrpc.VM]bool{}
	s.reports.seen, s.reports.hosts, s.reports.comparing = view, map[string]*hostVMs{}, make(chan struct{}, 1)
	return Owner{shared: s}
}

// Bind sets the term that this copy of the owner works in.
func (o *Owner) Bind(t *term.Term) { o.term = t }

// Lock waits for a sandbox's lock, for as long as the term lasts.
func (o *Owner) Lock(id string) (unlock func(), err error) {
	return o.locks.Lock(o.term.Ctx, o.term, id)
}

// Queue is Lock for a user's request, which is refused if the line is long or does not move.
func (o *Owner) Queue(ctx context.Context, id string) (unlock func(), err error) {
	return o.locks.Queue(ctx, o.term, id)
}

// Locked calls f with the sandbox under its lock. If Raft has no record of it, f gets the zero value.
func (o *Owner) Locked(id string, f func(state.Sandbox) error) error {
	unlock, err := o.Lock(id)
	if err != nil {
		return err
	}
	defer unlock()
	sb, _ := o.term.View().SandboxByID(id)
	return f(sb)
}

// InBackground calls Locked in a job, unless a job of that name runs for the sandbox.
func (o *Owner) InBackground(job, id string, f func(state.Sandbox) error) {
	o.term.Jobs.Start(job+" "+id, func() error {
		await.Pace()
		return o.Locked(id, f)
	})
}

// CaptureInBackground is InBackground for a job that captures, of which each host runs only a few at
// once. It does not call f if the host's line is full, or the sandbox has gone to another host meanwhile.
func (o *Owner) CaptureInBackground(job string, sb state.Sandbox, f func(state.Sandbox) error) (lineFull bool) {
	id, host, team := sb.ID, sb.Host, sb.Team
	limit := waitingPerPermit * BackgroundCaptures(o.term.Fleet.Status(host).CPUs)
	return o.term.Jobs.StartInGroup(job+" on "+host+" for "+team, limit, job+" "+id+" on "+host, func() error {
		release, err := o.AcquireCapturePermit(host, team)
		if err != nil {
			return err
		}
		defer release()
		return o.Locked(id, func(sb state.Sandbox) error {
			if sb.Host != host {
				return nil
			}
			return f(sb)
		})
	})
}

// AcquireCapturePermit waits for the turn of a capture that no request waits for.
func (o *Owner) AcquireCapturePermit(host, team string) (release func(), err error) {
	defer await.Pace()
	return o.captures.Acquire(o.term, host, team)
}

// Wants reports whether the record says that the host should be running that VM.
func Wants(sb state.Sandbox, host string, vm hostrpc.VM) bool {
	return sb.HasVM() && sb.Host == host && sb.VM() == vm
}
