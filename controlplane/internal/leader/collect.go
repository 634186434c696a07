package leader

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

const (
	// collectDelay gathers a burst of deletes into one pass, and lets hosts release their holds.
	collectDelay    = 2 * time.Second
	collectInterval = 10 * time.Minute
	// collectRest is how many times its own length a pass is followed by rest, so that a cluster that
	// deletes all the time does not list its store all the time.
	collectRest = 20
	// parallelHostCalls bounds the calls of one step.
	parallelHostCalls = 64
	// forgetTimeout is how long a requested pass waits for hosts to release what was just deleted.
	forgetTimeout = 5 * time.Second
)

// DefaultCollectGrace is the default of Config.CollectGrace.
const DefaultCollectGrace = time.Hour

// grace is the time for which regular passes keep what they have found unreferenced.
type grace struct {
	period time.Duration
	// keeping says that the last pass kept something, and a full store has not asked for another since.
	keeping atomic.Bool
}

// noteRoom starts a pass if the store is full and holds garbage.
func (l *Leader) noteRoom(r hostrpc.Report) {
	if r.Store.Full && l.stores.has(fleet.Status{Report: r}) && l.grace.keeping.Swap(false) {
		l.noteGarbage()
	}
}

// gracePeriod is that of a regular pass. A full store gets none.
func (l *Leader) gracePeriod() time.Duration {
	if l.stores.State().Full {
		return 0
	}
	return cmp.Or(l.grace.period, DefaultCollectGrace)
}

func (l *Leader) noteGarbage() {
	select {
	case l.garbage <- struct{}{}:
	default:
	}
}

// collectRegularly is the duty that collects after deletes, at the start of a term, and on a timer.
func (l *Leader) collectRegularly() {
	if l.store.View().Unconfirmed() {
		l.logger.Warn(errUnconfirmed.Error())
		_ = l.await(l.ctx, func(view state.View) bool { return !view.Unconfirmed() }) // or the term is over
	}
	for delay, retry := collectDelay, collectDelay; ; {
		if !await.Sleep(l.ctx, delay) {
			return
		}
		// This pass covers all that was released before it.
		for _, signal := range []<-chan struct{}{l.store.Released(), l.garbage} {
			select {
			case <-signal:
			default:
			}
		}
		began := time.Now()
		result, err := l.collect(l.ctx, l.gracePeriod())
		l.grace.keeping.Store(!result.Due.IsZero())
		rested := time.Now().Add(min(collectRest*time.Since(began), collectInterval))
		if err != nil {
			// The first tries of a term often find no host yet.
			if retry = min(2*retry, collectInterval); retry > 8*collectDelay && l.ctx.Err() == nil {
				l.logger.Warn("cannot collect garbage", "error", err)
			}
			select {
			case <-l.fleet.Changed():
			case <-time.After(retry - collectDelay):
			case <-l.ctx.Done():
			}
			delay = collectDelay
			continue
		}
		l.logger.Debug("collected garbage", "objects", result.Objects, "bytes", result.Bytes)
		select {
		case <-l.store.Released():
		case <-l.garbage:
		case <-time.After(time.Until(soonest(result.Due, time.Now().Add(collectInterval)))):
		case <-l.ctx.Done():
		}
		delay, retry = max(collectDelay, time.Until(rested)), collectDelay
	}
}

// Collect deletes from the store what nothing refers to, now, without a grace period.
func (l *Leader) Collect(ctx context.Context) (hostrpc.SweepResult, error) {
	var forgetting []*job
	view := l.store.View()
	for _, h := range l.fleet.Ready() {
		for _, id := range unrecorded(view, h.Report) {
			forgetting = append(forgetting, l.forgetLater(h.ID, id))
		}
	}
	patient, cancel := context.WithTimeout(ctx, forgetTimeout)
	defer cancel()
	for _, j := range forgetting {
		select {
		case <-j.done:
		case <-patient.Done():
		}
	}
	return l.collect(ctx, 0)
}

// collect makes one pass, in the four steps of hostrpc.Collection.
func (l *Leader) collect(ctx context.Context, grace time.Duration) (result hostrpc.SweepResult, err error) {
	if l.store.View().Unconfirmed() {
		return result, errUnconfirmed
	}
	release, err := l.acquire(ctx, l.collecting)
	if err != nil {
		return result, err
	}
	defer release()
	sweeper, err := l.stores.anyHost(ctx)
	if err != nil {
		return result, err
	}
	volumes, volumesErr := l.homes.sweep(grace)
	defer func() { result, err = sumOfSweeps(result, volumes), cmp.Or(err, volumesErr) }()
	var hosts []string
	for h := range l.store.View().Hosts() {
		if l.fleet.Status(h.ID).Up() {
			hosts = append(hosts, h.ID)
		}
	}
	if err := l.checkAbsentHosts(l.store.View(), hosts); err != nil {
		return result, err
	}
	pass := hostrpc.Collection{ID: ids.NewToken()}
	if err := eachHost(hosts, "begin the collection", func(host string) error {
		_, err := callOnce(l, host, hostrpc.BeginCollection, hostrpc.BeginCollectionRequest{Collection: pass, Sweeper: host == sweeper})
		return err
	}); err != nil {
		return result, err
	}
	crashpoint.Reach("collect-begun")

	if err := l.log.Barrier(); err != nil {
		return result, err
	}
	view := l.store.View()
	if err := l.checkAbsentHosts(view, hosts); err != nil {
		return result, err
	}
	sweep := hostrpc.SweepRequest{Collection: pass, Roots: view.WithBackedUp(durableCaptures(view)), Grace: grace, Now: now(), HostsLostAt: lossTimes(view)}
	crashpoint.Reach("collect-marked")

	var mu sync.Mutex
	if err := eachHost(hosts, "list what is in use", func(host string) error {
		pins, err := callOnce(l, host, hostrpc.Pins, pass)
		mu.Lock()
		defer mu.Unlock()
		sweep.Pins.Captures = append(sweep.Pins.Captures, pins.Captures...)
		sweep.Pins.Layers = append(sweep.Pins.Layers, pins.Layers...)
		return err
	}); err != nil {
		return result, err
	}
	crashpoint.Reach("collect-pinned")

	if result, err = callOnce(l, sweeper, hostrpc.Sweep, sweep); errors.Is(err, rpc.Conflict) {
		return result, err
	} else if err != nil {
		return result, hostError("sweep the store", sweeper, err)
	}
	return result, nil
}

// checkAbsentHosts lets a pass go on without a host only if that is silent and has nothing that
// Raft could ever want.
func (l *Leader) checkAbsentHosts(view state.View, present []string) error {
	l.mu.Lock()
	building := slices.Collect(maps.Values(l.building))
	l.mu.Unlock()
	for h := range view.Hosts() {
		if !slices.Contains(present, h.ID) && (l.fleet.Status(h.ID).Up() || view.HostInUse(h.ID) || slices.Contains(building, h.ID)) {
			return rpc.Errorf(rpc.Unavailable, "host %s (%s) may be using stored data, and was not there to say which", h.ID, h.Hostname)
		}
	}
	return nil
}

func eachHost(hosts []string, action string, f func(host string) error) error {
	var g errgroup.Group
	g.SetLimit(parallelHostCalls)
	for _, host := range hosts {
		g.Go(func() error {
			if err := f(host); errors.Is(err, rpc.Conflict) { // the cluster may not delete
				return err
			} else if err != nil {
				return hostError(action, host, err)
			}
			return nil
		})
	}
	return g.Wait()
}

func (l *Leader) anyHost(ctx context.Context) (string, error) {
	need := needAny(nil)
	need.OrCordoned = true
	hosts, err := l.fleet.Candidates(ctx, need)
	if err != nil {
		return "", err
	}
	return hosts[0].ID, nil
}

func durableCaptures(view state.View) []string {
	all := []string{}
	for c := range view.Captures() {
		if c.Durable() {
			all = append(all, c.ID)
		}
	}
	return all
}

// Verify has a host read every durable capture from the store. It also returns their number.
func (l *Leader) Verify(ctx context.Context) (hostrpc.VerifyResult, int, error) {
	host, err := l.anyHost(ctx)
	if err != nil {
		return hostrpc.VerifyResult{}, 0, err
	}
	captures := durableCaptures(l.store.View())
	result, err := fleet.Repeat(ctx, l.fleet, host, hostrpc.Verify, hostrpc.CaptureList{Captures: captures})
	if err != nil {
		return result, 0, hostError("verify the store", host, err)
	}
	// What was deleted meanwhile may be missing with good reason.
	view := l.store.View()
	result.Problems = slices.DeleteFunc(result.Problems, func(p hostrpc.Problem) bool {
		_, recorded := view.Capture(p.Capture)
		return !recorded
	})
	return result, len(captures), nil
}
