package storage

import (
	"context"
	"errors"
	"math"

	"github.com/warren-vm/warren/internal/collection"
)

const (
	// sweeperTries is how many passes must fail in a row before another host becomes the sweeper.
	sweeperTries = 3
	// allHolds is the size of Owner.holds.
	allHolds = math.MaxInt64
)

// chooseSweeper keeps to the last one for as long as it can, since a new one has to read the ledger. One that has failed
// gets another turn only when all have.
func (o *Owner) chooseSweeper(ctx context.Context) error {
	if o.failures >= sweeperTries {
		o.failed, o.sweeper, o.failures = append(o.failed, o.sweeper), "", 0
	}
	if o.sweeper != "" && o.term.Fleet.Status(o.sweeper).Ready() {
		return nil
	}
	if o.term.Fleet.Check(needStore(o.failed)) != nil {
		o.failed = nil
	}
	hosts, err := o.hostsWithStore(ctx, o.failed...)
	if err == nil {
		o.sweeper, o.failures = hosts[0].ID, 0
	}
	return err
}

// pass collects captures with the chosen sweeper. If that is frozen, another host makes the pass again.
func (o *Owner) pass(ctx context.Context, options collection.Options) (collection.Result, error) {
	result, err := o.passOnce(ctx, options)
	if frozen := o.sweeper; errors.Is(err, collection.ErrFrozen) && o.chooseSweeper(ctx) == nil && o.sweeper != frozen {
		o.term.Logger.Warn("another host takes over collection", "from", frozen, "to", o.sweeper, "cause", err)
		return o.passOnce(ctx, options)
	}
	return result, err
}

func (o *Owner) passOnce(ctx context.Context, options collection.Options) (result collection.Result, err error) {
	if err := o.holds.Acquire(ctx, allHolds); err != nil {
		return result, err
	}
	defer o.holds.Release(allHolds)
	o.collector.Cluster, options.Sweeper = cluster{o}, o.sweeper
	switch result, err = o.collector.Pass(o.term.Ctx, options); {
	case err == nil:
		o.failures = 0
	case errors.Is(err, collection.ErrFrozen):
		o.failures = sweeperTries
	default:
		o.failures++
	}
	return result, err
}

// HoldCollection waits for the pass that is under way, and keeps the next from starting until release is called. So a
// capture that is found whole in the store, and recorded, in between has lost nothing to a pass that did not know of it.
func (o *Owner) HoldCollection() (release func(), err error) {
	if err := o.holds.Acquire(o.term.Ctx, 1); err != nil {
		return nil, err
	}
	return func() { o.holds.Release(1) }, nil
}
