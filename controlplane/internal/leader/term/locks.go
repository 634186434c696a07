package term

import (
	"context"
	"errors"
	"sync"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// maxWaiters bounds the requests that wait for one lock. docs/using/api.md lists it.
const maxWaiters = 1024

// Locks is a mutex for each name, kept only while someone holds it or waits for it. The zero value is ready.
type Locks struct {
	mu    sync.Mutex
	names map[string]*lock
}

type lock struct {
	held  chan struct{}
	users int
}

// join returns the name's lock, and a function to call when done with it.
func (ls *Locks) join(name string) (*lock, func()) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.names == nil {
		ls.names = map[string]*lock{}
	}
	k := ls.names[name]
	if k == nil {
		k = &lock{held: make(chan struct{}, 1)}
		ls.names[name] = k
	}
	k.users++
	return k, func() {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		if k.users--; k.users == 0 {
			delete(ls.names, name)
		}
	}
}

func (ls *Locks) users(name string) int {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if k := ls.names[name]; k != nil {
		return k.users
	}
	return 0
}

// Lock waits for the name's lock, until ctx or the term ends.
func (ls *Locks) Lock(ctx context.Context, t *Term, name string) (unlock func(), err error) {
	k, leave := ls.join(name)
	release, err := t.Acquire(ctx, k.held)
	if err != nil {
		leave()
		return nil, err
	}
	return func() { release(); leave() }, nil
}

// TryLock takes the name's lock if it is free.
func (ls *Locks) TryLock(name string) (unlock func(), ok bool) {
	k, leave := ls.join(name)
	select {
	case k.held <- struct{}{}:
		return func() { <-k.held; leave() }, true
	default:
		leave()
		return nil, false
	}
}

// Queue is Lock for a user's request, which is refused if the line is long or does not move.
func (ls *Locks) Queue(ctx context.Context, t *Term, name string) (unlock func(), err error) {
	if unlock, ok := ls.TryLock(name); ok {
		return unlock, nil
	}
	if ls.users(name) >= maxWaiters {
		return nil, rpc.Errorf(rpc.Busy, "%d other calls are waiting for the sandbox", maxWaiters)
	}
	queue, cancel := context.WithTimeout(ctx, QueueTimeout)
	defer cancel()
	if unlock, err = ls.Lock(queue, t, name); errors.Is(err, context.DeadlineExceeded) {
		return nil, rpc.Errorf(rpc.Busy, "an earlier call on the sandbox has not ended yet")
	}
	return unlock, err
}

// Acquire waits for one of the slots, until ctx or the term ends.
func (t *Term) Acquire(ctx context.Context, slots chan struct{}) (release func(), err error) {
	select {
	case slots <- struct{}{}:
		return func() { <-slots }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-t.Ctx.Done():
		return nil, ErrSteppedDown
	}
}
