// Package term has what all of a leader's owners share for one Raft term: the log, the state, calls
// to hosts, background jobs, locks and epochs.
package term

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/activity"
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/keyring"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// QueueTimeout is how long a request waits for its turn or its template. SDKs give up after 60 s.
const QueueTimeout = 40 * time.Second

// epochBits is the width of the counter below the term's number in an epoch.
const epochBits = 40

// ErrSteppedDown ends waiting when the term does.
var ErrSteppedDown = rpc.Errorf(rpc.Unavailable, "the control plane is shutting down or electing a leader")

// Log is the replicated log of a node that leads.
type Log interface {
	// Apply commits a command. An *rpc.Error means that it had no effect.
	Apply(state.Command) error
	// Barrier confirms the leadership, so that the next view is a linearizable read.
	Barrier() error
}

// Defaults of HostTimes.
const (
	DefaultLease     = 15 * time.Second
	DefaultLostAfter = 5 * time.Minute
)

// HostTimes says how long a host may be silent. A zero field has its default.
type HostTimes struct {
	// Lease is for the sandboxes that are restored when their host is lost.
	Lease time.Duration
	// LostAfter is the silence after which the others end.
	LostAfter time.Duration
}

// Config holds what outlasts a term.
type Config struct {
	Store     *state.Store
	Log       Log
	Fleet     *fleet.Fleet
	Keys      *keyring.Ring
	Logger    *slog.Logger
	HostTimes HostTimes
}

// Term is safe for concurrent use. Its copies differ only in Ctx.
type Term struct {
	// Ctx ends with the term. In a request's copy it also carries the request's ID and trace.
	Ctx context.Context
	*shared
}

type shared struct {
	Config
	Jobs     *Jobs
	Activity *activity.Log

	number  uint64
	epochs  atomic.Uint64
	garbage chan struct{}
}

// New returns the term with that number, which ends with ctx.
func New(ctx context.Context, number uint64, cfg Config) Term {
	cfg.HostTimes = HostTimes{cmp.Or(cfg.HostTimes.Lease, DefaultLease), cmp.Or(cfg.HostTimes.LostAfter, DefaultLostAfter)}
	return Term{ctx, &shared{Config: cfg, Jobs: newJobs(ctx, cfg.Logger), Activity: activity.New(time.Now), number: number, garbage: make(chan struct{}, 1)}}
}

// Untraced returns the term for work that runs side by side, which has no one order of phases.
func (t *Term) Untraced() *Term { return &Term{trace.Without(t.Ctx), t.shared} }

// View returns the state as it is now.
func (t *Term) View() state.View { return t.Store.View() }

// Commit applies a command on the path of a traced operation.
func (t *Term) Commit(c state.Command) error {
	defer trace.Mark(t.Ctx, "commit")
	return t.Log.Apply(c)
}

// NewEpoch is higher than any that an earlier call or an earlier leader made.
func (t *Term) NewEpoch() uint64 { return t.number<<epochBits | t.epochs.Add(1) }

// Made reports whether the epoch is one of this term's.
func (t *Term) Made(epoch uint64) bool { return epoch>>epochBits == t.number }

// OfFormerCluster reports whether the cluster is restored and not confirmed, and the epoch is from
// before the restore. What the backup says of such a run, its deadline included, may be out of date.
func OfFormerCluster(view state.View, epoch uint64) bool {
	return epoch>>epochBits < view.StoreRecord().RestoredTerm
}

// NoteGarbage asks for a collection, because a host has let go of data that Raft does not know.
func (t *Term) NoteGarbage() { await.Nudge(t.garbage) }

// Garbage receives after NoteGarbage. It is for one listener.
func (t *Term) Garbage() <-chan struct{} { return t.garbage }

// Duty returns a function that calls look until the term ends: whenever the state or the fleet changes
// or a job ends, and at the time that look last returned. look must only read and start jobs. Calls are
// at least gap apart, and further if they are slow, so that many changes cost a bounded share of a CPU.
func (t *Term) Duty(gap time.Duration, look func(view state.View, now time.Time) (next time.Time)) func() {
	// This bounds the effect of a change of the clock, and notices hosts that have gone silent.
	const longestSleep = 10 * time.Second
	return func() {
		for t.Ctx.Err() == nil {
			stateChanged, fleetChanged, jobEnded := t.Store.Changed(), t.Fleet.Changed(), t.Jobs.Ended()
			began := time.Now()
			next := Soonest(look(t.View(), began), began.Add(longestSleep))
			await.Sleep(t.Ctx, max(gap, 10*time.Since(began)))
			select {
			case <-stateChanged:
			case <-fleetChanged:
			case <-jobEnded:
			case <-time.After(time.Until(next)):
			case <-t.Ctx.Done():
			}
		}
	}
}

// Await returns once done holds for the state.
func (t *Term) Await(ctx context.Context, done func(state.View) bool) error {
	for {
		changed := t.Store.Changed()
		if done(t.View()) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-t.Ctx.Done():
			return ErrSteppedDown
		}
	}
}

// While runs f with a context that ends once wanted no longer holds, and then reports no error.
func (t *Term) While(wanted func(state.View) bool, f func(context.Context) error) error {
	ctx, cancel := context.WithCancel(t.Ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		_ = t.Await(ctx, func(view state.View) bool { return !wanted(view) })
		cancel()
	})
	err := f(ctx)
	cancel()
	wg.Wait()
	if !wanted(t.View()) {
		return nil
	}
	return err
}

// Soonest returns the earlier time. The zero time means never.
func Soonest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// Latest returns the later time.
func Latest(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// Now is the time to put in commands.
func Now() time.Time { return time.Now().UTC() }
