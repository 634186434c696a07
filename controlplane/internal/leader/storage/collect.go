package storage

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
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
	// idleFactor is the wait after a pass, as a multiple of its length, so that a cluster that
	// deletes all the time does not list its store all the time.
	idleFactor = 20
	// forgetTimeout is how long a requested pass waits for hosts to release what was just deleted.
	forgetTimeout = 5 * time.Second
)

// DefaultCollectGrace is how long regular passes keep what they find unreferenced, unless another time is set.
const DefaultCollectGrace = time.Hour

// gracePeriod is that of a regular pass. A full store gets none.
func (o *Owner) gracePeriod() time.Duration {
	if o.State().Full {
		return 0
	}
	return o.grace
}

// collectRegularly is the duty that collects after deletes, at the start of a term, and on a timer.
func (o *Owner) collectRegularly() {
	if o.term.View().Unconfirmed() {
		o.term.Logger.Warn(errUnconfirmed.Error())
		_ = o.term.Await(o.term.Ctx, func(view state.View) bool { return !view.Unconfirmed() }) // or the term is over
	}
	for delay, retry := collectDelay, collectDelay; ; {
		if !await.Sleep(o.term.Ctx, delay) {
			return
		}
		// This pass covers all that was released before it.
		for _, signal := range []<-chan struct{}{o.term.Store.Released(), o.term.Garbage()} {
			select {
			case <-signal:
			default:
			}
		}
		began := time.Now()
		result, err := o.collect(o.term.Ctx, o.gracePeriod())
		o.keeping.Store(!result.Due.IsZero())
		earliest := time.Now().Add(min(idleFactor*time.Since(began), collectInterval))
		if err != nil {
			// The first tries of a term often find no host yet.
			if retry = min(2*retry, collectInterval); retry > 8*collectDelay && o.term.Ctx.Err() == nil {
				o.term.Logger.Warn("cannot collect garbage", "error", err)
			}
			select {
			case <-o.term.Fleet.Changed():
			case <-time.After(retry - collectDelay):
			case <-o.term.Ctx.Done():
			}
			delay = collectDelay
			continue
		}
		o.term.Logger.Debug("collected garbage", "objects", result.Objects, "bytes", result.Bytes)
		select {
		case <-o.term.Store.Released():
		case <-o.term.Garbage():
		case <-time.After(time.Until(term.Soonest(result.Due, time.Now().Add(collectInterval)))):
		case <-o.term.Ctx.Done():
		}
		delay, retry = max(collectDelay, time.Until(earliest)), collectDelay
	}
}

// Collect deletes from the store what nothing refers to, now, without a grace period.
func (o *Owner) Collect(ctx context.Context) (hostrpc.SweepResult, error) {
	var forgetting []*term.Job
	view := o.term.View()
	for _, h := range o.term.Fleet.Ready() {
		for _, id := range unrecorded(view, h.Report) {
			forgetting = append(forgetting, o.forgetLater(h.ID, id))
		}
	}
	limited, cancel := context.WithTimeout(ctx, forgetTimeout)
	defer cancel()
	for _, j := range forgetting {
		select {
		case <-j.Done:
		case <-limited.Done():
		}
	}
	return o.collect(ctx, 0)
}

// collect makes one pass, in the four steps of hostrpc.Collection.
func (o *Owner) collect(ctx context.Context, grace time.Duration) (result hostrpc.SweepResult, err error) {
	if o.term.View().Unconfirmed() {
		return result, errUnconfirmed
	}
	release, err := o.term.Acquire(ctx, o.collecting)
	if err != nil {
		return result, err
	}
	defer release()
	sweeper, err := o.hostWithStore(ctx)
	if err != nil {
		return result, err
	}
	ofVolumes, volumesErr := o.volumes.Sweep(grace)
	defer func() { result, err = result.Plus(ofVolumes), cmp.Or(err, volumesErr) }()
	var hosts []string
	for h := range o.term.View().Hosts().All() {
		if o.term.Fleet.Status(h.ID).Up() {
			hosts = append(hosts, h.ID)
		}
	}
	if err := o.checkAbsentHosts(o.term.View(), hosts); err != nil {
		return result, err
	}
	pass := hostrpc.Collection{ID: ids.NewToken()}
	if err := term.EachHost(hosts, "begin the collection", func(host string) error {
		_, err := term.CallOnce(o.term, host, hostrpc.BeginCollection, hostrpc.BeginCollectionRequest{Collection: pass, Sweeper: host == sweeper})
		return err
	}); err != nil {
		return result, err
	}
	crashpoint.Reach("collect-begun")

	if err := o.term.Log.Barrier(); err != nil {
		return result, err
	}
	view := o.term.View()
	if err := o.checkAbsentHosts(view, hosts); err != nil {
		return result, err
	}
	sweep := hostrpc.SweepRequest{Collection: pass, Roots: view.WithBackedUp(durableCaptures(view)), Grace: grace, Now: term.Now(), HostsLostAt: lossTimes(view)}
	crashpoint.Reach("collect-marked")

	var mu sync.Mutex
	if err := term.EachHost(hosts, "list what is in use", func(host string) error {
		pins, err := term.CallOnce(o.term, host, hostrpc.Pins, pass)
		mu.Lock()
		defer mu.Unlock()
		sweep.Pins.Captures = append(sweep.Pins.Captures, pins.Captures...)
		sweep.Pins.Layers = append(sweep.Pins.Layers, pins.Layers...)
		return err
	}); err != nil {
		return result, err
	}
	crashpoint.Reach("collect-pinned")

	if result, err = term.CallOnce(o.term, sweeper, hostrpc.Sweep, sweep); errors.Is(err, rpc.Conflict) {
		return result, err
	} else if err != nil {
		return result, term.HostError("sweep the store", sweeper, err)
	}
	return result, nil
}

// checkAbsentHosts lets a pass go on without a host only if that is silent and has nothing that
// Raft could ever want.
func (o *Owner) checkAbsentHosts(view state.View, present []string) error {
	for h := range view.Hosts().All() {
		if !slices.Contains(present, h.ID) && (o.term.Fleet.Status(h.ID).Up() || view.Hosts().InUse(h.ID) || o.work.Busy(h.ID)) {
			return rpc.Errorf(rpc.Unavailable, "host %s (%s) may be using stored data, and was not there to say which", h.ID, h.Hostname)
		}
	}
	return nil
}

// lossTimes returns when each host was lost that has something to hand in.
func lossTimes(view state.View) []time.Time {
	lostAt := map[string]time.Time{}
	for s := range view.Hosts().AllStranded() {
		lostAt[s.Host] = term.Latest(lostAt[s.Host], s.LostAt)
	}
	return slices.Collect(maps.Values(lostAt))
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
func (o *Owner) Verify(ctx context.Context) (hostrpc.VerifyResult, int, error) {
	host, err := o.term.AnyHost(ctx)
	if err != nil {
		return hostrpc.VerifyResult{}, 0, err
	}
	captures := durableCaptures(o.term.View())
	result, err := fleet.Repeat(ctx, o.term.Fleet, host, hostrpc.Verify, hostrpc.CaptureList{Captures: captures})
	if err != nil {
		return result, 0, term.HostError("verify the store", host, err)
	}
	// What was deleted meanwhile may be missing with good reason.
	view := o.term.View()
	result.Problems = slices.DeleteFunc(result.Problems, func(p hostrpc.Problem) bool {
		_, recorded := view.Capture(p.Capture)
		return !recorded
	})
	return result, len(captures), nil
}
