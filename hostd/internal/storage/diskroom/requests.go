package diskroom

import (
	"context"
	"errors"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// roomWait is how long a call waits for data to be moved.
	roomWait = 20 * time.Second
	// reservationTime ends a reservation whose maker has died.
	reservationTime = 2 * time.Minute
)

// AskRoom implements storageapi.AskRoom.
func (g *Governor) AskRoom(ctx context.Context) (bytes int64, _ error) {
	var r reading
	hopeless := func() bool { return r.room() < keptSteps*r.leastStep() }
	settled := func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		r = g.latest
		return hopeless() || r.available >= fileSteps*r.step()
	}
	wait, cancel := context.WithTimeout(ctx, roomWait)
	defer cancel()
	if err := g.await(wait, settled); ctx.Err() != nil {
		return 0, ctx.Err()
	} else if err != nil || hopeless() {
		return 0, rpc.Errorf(rpc.Busy, "the host's disk has no room: %d MiB are available, and its sandboxes need them", max(r.available, 0)>>20)
	}
	return r.smallBytes(), nil
}

// Reserve implements storageapi.ReserveRoom.
func (w *Writer) Reserve(ctx context.Context, bytes int64) error {
	g := w.governor
	g.mu.Lock()
	failure := g.failure
	if time.Since(g.failedAt) > roomWait {
		failure = nil
	}
	if w.reserved = 0; failure == nil {
		w.reserved, w.reservedUntil = bytes, time.Now().Add(reservationTime)
	}
	g.mu.Unlock()
	if bytes == 0 {
		g.wake()
		return nil
	}
	// Do not reserve while the store is down. Nothing can be moved, and running sandboxes need the cache that this would
	// shrink.
	if failure != nil {
		return rpc.Errorf(rpc.Unavailable, "no data can be moved to the store: %v", failure)
	}
	wait, cancel := context.WithTimeout(ctx, roomWait)
	defer cancel()
	settled := 0
	err := g.await(wait, func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		if settled++; g.latest.available < 0 && g.latest.local >= g.latest.step() && !g.cfg.HoldsStore {
			settled = 0
		}
		// The first round may have begun before the reservation, and moved files take a moment to go.
		return settled > 1
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return ctx.Err() // what has been freed may be enough
	}
	return err
}
