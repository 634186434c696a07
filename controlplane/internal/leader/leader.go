// Package leader does everything that changes the cluster: users' operations, and the duties that
// bring hosts in line with the state. A Leader lasts for one Raft term.
//
// These rules keep Raft and the hosts consistent:
//
//   - A VM starts first and is recorded second. It ends in Raft first and on its host second. So a
//     crash leaves only VMs that Raft does not know, and reconciliation stops those.
//   - The exception is a pause, whose host keeps the outcome until it is recorded.
//   - An operation holds its sandbox's lock from before the first call to the host until after the
//     commit, and reconciliation takes the same lock. Delete and the loss of a host take none: they
//     make the commit of whatever is in flight fail.
//   - A caller's context bounds only waiting in line. Work that has begun runs to its end.
package leader

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// queueTimeout is how long a start waits for its turn or its template. SDKs give up after 60 s.
	queueTimeout = 40 * time.Second
	// callTimeout ends a call to a host that reports but never answers.
	callTimeout = 10 * time.Minute
	// epochBits is the width of the counter below the term in an epoch.
	epochBits = 40

	maxBackgroundCaptures = 8
	maxBuilds             = 8
)

// Log is the replicated log of a node that leads.
type Log interface {
	// Apply commits a command. An *rpc.Error means that it had no effect.
	Apply(state.Command) error
	// Barrier confirms the leadership, so that the next view is a linearizable read.
	Barrier() error
}

// Config holds what outlasts a term.
type Config struct {
	Store  *state.Store
	Log    Log
	Fleet  *fleet.Fleet
	Logger *slog.Logger
	Images ImageLimits
	Hosts  HostTimes
	// CollectGrace is how long collection keeps what it condemns. Zero is DefaultCollectGrace.
	CollectGrace time.Duration
}

// Leader is safe for concurrent use. Its methods' errors carry an rpc.Code where one fits.
type Leader struct {
	// ctx ends with the term.
	ctx context.Context
	*shared
}

// shared is the same for all requests of a term.
type shared struct {
	term   uint64
	store  *state.Store
	log    Log
	fleet  *fleet.Fleet
	logger *slog.Logger

	epochs  atomic.Uint64
	locks   locks
	jobs    *jobs
	traffic traffic
	images  imageWork
	logins  loginGrants
	loads   loadFailures

	buildLogs buildLogs
	promises  promises
	auditor   auditor

	hostTimes HostTimes
	leases    leases
	// drains holds a *drain for each draining host.
	drains sync.Map

	captureSlots chan struct{}
	buildSlots   chan struct{}
	collecting   chan struct{}
	grace        grace
	stores       *Stores
	homes        *homes
	// garbage receives when a host has let go of data that Raft does not know.
	garbage chan struct{}

	mu sync.Mutex
	// reserved holds the sandboxes that are about to run in each pool, by pool.
	reserved map[string]map[string]bool
	// building holds the captures of builds in flight, with their hosts.
	building map[string]string
	// unsynced holds sandboxes whose VMs may have other rules than their records.
	unsynced map[string]bool
	// rulesEpoch is above that of every VM that started before a pool's rules last changed.
	rulesEpoch uint64
}

// New returns the leader of a term that ends with ctx. The store must have caught up with the log.
func New(ctx context.Context, term uint64, cfg Config) (*Leader, error) {
	l := &Leader{ctx: ctx}
	l.shared = &shared{
		term: term, store: cfg.Store, log: cfg.Log, fleet: cfg.Fleet, logger: cfg.Logger,
		jobs:         newJobs(ctx, cfg.Logger),
		captureSlots: make(chan struct{}, maxBackgroundCaptures),
		buildSlots:   make(chan struct{}, maxBuilds),
		collecting:   make(chan struct{}, 1),
		garbage:      make(chan struct{}, 1),
		reserved:     map[string]map[string]bool{},
		building:     map[string]string{},
		unsynced:     map[string]bool{},
	}
	l.auditor.waiting = make(chan struct{}, 1)
	l.images.init(cfg.Images)
	l.hostTimes = cfg.Hosts.orDefaults()
	l.leases.init()
	l.grace.period, l.stores = cfg.CollectGrace, newStores(l)
	l.homes = newHomes(l)
	view := l.store.View()
	l.expectHosts(view)
	// The last leader may have died between changing a VM's rules and recording that, or before it
	// had passed on a change to a pool's. So a VM can have rules even if its record has none.
	for sb := range view.SandboxesIn(state.Running) {
		l.unsynced[sb.ID] = true
	}
	// Nobody was told of these, and nobody waits to publish them.
	var abandoned []string
	for s := range view.PendingSnapshots() {
		abandoned = append(abandoned, s.ID)
	}
	if len(abandoned) > 0 {
		if err := l.log.Apply(state.DeleteSnapshots{IDs: abandoned}); err != nil {
			return nil, fmt.Errorf("delete unfinished snapshots: %w", err)
		}
	}
	return l, nil
}

// Run does the leader's duties, and returns when the term is over and they have all stopped.
func (l *Leader) Run() {
	var wg sync.WaitGroup
	wg.Go(func() { l.repeat(5*time.Millisecond, l.expireSandboxes) })
	wg.Go(func() { l.repeat(5*time.Millisecond, l.fillPools) })
	wg.Go(func() { l.repeat(time.Second, l.expireCached) })
	wg.Go(func() { l.repeat(20*time.Millisecond, l.runBuilds) })
	wg.Go(func() { l.repeat(100*time.Millisecond, l.applyPolicies) })
	wg.Go(func() { l.repeat(20*time.Millisecond, l.drainHosts) })
	wg.Go(func() { l.repeat(20*time.Millisecond, l.wakeDisplaced) })
	wg.Go(func() { l.repeat(time.Second, l.expireKept) })
	wg.Go(l.watchHosts)
	wg.Go(func() { l.repeat(100*time.Millisecond, l.homes.tendAll) })
	wg.Go(l.collectRegularly)
	wg.Go(l.evictRegularly)
	wg.Go(l.auditRegularly)
	wg.Wait()
	l.jobs.wait()
}

// repeat calls duty whenever the state or the fleet changes or a job ends, and at the time that duty
// last returned. Duty only looks and starts jobs. Calls are at least gap apart, and further if they
// are slow, so that a storm of changes costs a bounded share of a CPU.
func (l *Leader) repeat(gap time.Duration, duty func(view state.View, now time.Time) (next time.Time)) {
	// This bounds the effect of a change of the clock, and notices hosts that have gone silent.
	const longestSleep = 10 * time.Second
	for l.ctx.Err() == nil {
		stateChanged, fleetChanged, jobEnded := l.store.Changed(), l.fleet.Changed(), l.jobs.ended()
		began := time.Now()
		next := soonest(duty(l.store.View(), began), began.Add(longestSleep))
		await.Sleep(l.ctx, max(gap, 10*time.Since(began)))
		select {
		case <-stateChanged:
		case <-fleetChanged:
		case <-jobEnded:
		case <-time.After(time.Until(next)):
		case <-l.ctx.Done():
		}
	}
}

// soonest returns the earlier time. The zero time means never.
func soonest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func latest(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// now is the time to put in commands.
func now() time.Time { return time.Now().UTC() }

// newEpoch is higher than any that an earlier call or an earlier leader made.
func (l *Leader) newEpoch() uint64 { return l.term<<epochBits | l.epochs.Add(1) }

// errSteppedDown ends waiting when the term does.
var errSteppedDown = rpc.Errorf(rpc.Unavailable, "the control plane is shutting down or electing a leader")

// await returns once done holds for the state.
func (l *Leader) await(ctx context.Context, done func(state.View) bool) error {
	for {
		changed := l.store.Changed()
		if done(l.store.View()) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-l.ctx.Done():
			return errSteppedDown
		}
	}
}

// acquire takes one of the slots.
func (l *Leader) acquire(ctx context.Context, slots chan struct{}) (release func(), err error) {
	select {
	case slots <- struct{}{}:
		return func() { <-slots }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-l.ctx.Done():
		return nil, errSteppedDown
	}
}

// call invokes a method that is safe to repeat, for as long as the term lasts.
func call[Req, Resp any](l *Leader, host string, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(l.ctx, callTimeout)
	defer cancel()
	return fleet.Repeat(ctx, l.fleet, host, m, req)
}

// callOnce invokes a method that is not.
func callOnce[Req, Resp any](l *Leader, host string, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(l.ctx, callTimeout)
	defer cancel()
	return fleet.Call(ctx, l.fleet, host, m, req)
}
