package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/collection"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// collectDelay gathers a burst of deletes into one pass, and lets hosts release their holds.
	collectDelay    = 2 * time.Second
	collectInterval = 10 * time.Minute
	// idleFactor is the wait after a pass, as a multiple of the time for which it asked hosts, so that a cluster that
	// deletes all the time does not ask them all the time. maxIdle bounds that wait.
	idleFactor = 20
	maxIdle    = 20 * time.Second
	// unansweredDelay is the wait for the next pass, after one that has kept something for a silent host.
	unansweredDelay = 30 * time.Second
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
	defer o.term.Store.EndWatch(&o.watch)
	if o.term.View().Unconfirmed() {
		o.term.Logger.Warn(errUnconfirmed.Error())
		_ = o.term.Await(o.term.Ctx, func(view state.View) bool { return !view.Unconfirmed() }) // or the term is over
	}
	var warned time.Time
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
		result, err := o.collect(o.term.Ctx, o.gracePeriod(), false)
		o.keeping.Store(!result.Due.IsZero())
		earliest := time.Now().Add(min(idleFactor*result.Asking, maxIdle))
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
		if err := incomplete(result); err != nil && (result.AuditErr != nil || time.Since(warned) >= collectInterval) {
			o.term.Logger.Warn(err.Error())
			warned = time.Now()
		}
		interval := collectInterval
		if result.Unanswered > 0 {
			interval = unansweredDelay
		}
		select {
		case <-o.term.Store.Released():
		case <-o.term.Garbage():
		case <-time.After(time.Until(term.Soonest(result.Due, time.Now().Add(interval)))):
		case <-o.term.Ctx.Done():
		}
		delay, retry = max(collectDelay, time.Until(earliest)), collectDelay
	}
}

// Collect audits the store, and deletes what nothing refers to, now, without a grace period.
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
	result, err := o.collect(ctx, 0, true)
	return result.SweepResult, cmp.Or(err, incomplete(result))
}

// collect makes one pass, for captures and for volumes.
func (o *Owner) collect(ctx context.Context, grace time.Duration, audit bool) (result collection.Result, err error) {
	if o.term.View().Unconfirmed() {
		return result, errUnconfirmed
	}
	release, err := o.term.Acquire(ctx, o.collecting)
	if err != nil {
		return result, err
	}
	defer release()
	if err := o.chooseSweeper(ctx); err != nil {
		return result, err
	}
	began := time.Now()
	ofVolumes, volumesErr := o.volumes.Sweep(grace)
	askingHomes := time.Since(began)
	result, err = o.pass(ctx, collection.Options{Grace: grace, Audit: audit})
	result.Asking += askingHomes
	result.SweepResult = result.Plus(ofVolumes)
	if err != nil && !errors.Is(err, rpc.Conflict) {
		err = term.HostError("sweep the store", o.sweeper, err)
	}
	if result.Unsaved != "" {
		o.term.Logger.Warn("collection's ledger is out of date in the store", "error", result.Unsaved)
	}
	return result, cmp.Or(err, volumesErr)
}

// incomplete returns an error if a pass has kept, or failed to look for, what might have been deleted.
func incomplete(r collection.Result) error {
	switch deleted := fmt.Sprintf("collection deleted %d objects", r.Objects); {
	case r.AuditErr != nil:
		return rpc.Errorf(rpc.Unavailable, "%s, and could not look through the whole store: %v", deleted, r.AuditErr)
	case r.Unreadable != "":
		return rpc.Errorf(rpc.Damaged, "%s, and keeps older layers because %s; put its manifest back, or delete what `warren cluster verify` names", deleted, r.Unreadable)
	case r.Unanswered > 0 && len(r.Silent) > 0:
		host := slices.Min(slices.Collect(maps.Keys(r.Silent)))
		return rpc.Errorf(rpc.Unavailable, "%s, and keeps %d captures and layers because host %s may be using stored data, and was not there to say which: %v",
			deleted, r.Unanswered, host, r.Silent[host])
	}
	return nil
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
