package microvm

import (
	"context"
	"runtime"
	"sync"
	"time"
)

// turnTime is the longest that one restore holds up others. One that takes longer is probably waiting
// for the store, and leaves its core idle.
const turnTime = time.Second

// restores lets a burst's guests start one to a core. All at once they would only displace each other
// from the caches, and the first would be ready as late as the last.
var restores = make(turns, runtime.NumCPU())

// TakeTurn waits until a restore may begin, as Host.Start does. Call done once its guest is greeted.
func TakeTurn(ctx context.Context) (done func(), err error) { return restores.take(ctx, turnTime) }

// turns has an element for each turn that is taken.
type turns chan struct{}

// take waits for a turn, which lasts until done is called, or for limit.
func (t turns) take(ctx context.Context, limit time.Duration) (done func(), err error) {
	select {
	case t <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	end := sync.OnceFunc(func() { <-t })
	timer := time.AfterFunc(limit, end)
	return func() {
		timer.Stop()
		end()
	}, nil
}
