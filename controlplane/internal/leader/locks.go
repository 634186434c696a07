package leader

import (
	"context"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/trace"
)

// locks is a mutex for each name, kept only while someone holds it or waits for it.
type locks struct {
	mu    sync.Mutex
	names map[string]*lock
}

type lock struct {
	held  chan struct{}
	users int
}

// join returns the name's lock, and a function to call when done with it.
func (ls *locks) join(name string) (*lock, func()) {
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

func (l *Leader) lock(ctx context.Context, name string) (unlock func(), err error) {
	k, leave := l.locks.join(name)
	release, err := l.acquire(ctx, k.held)
	if err != nil {
		leave()
		return nil, err
	}
	return func() { release(); leave() }, nil
}

func (l *Leader) tryLock(name string) (unlock func(), ok bool) {
	k, leave := l.locks.join(name)
	select {
	case k.held <- struct{}{}:
		return func() { <-k.held; leave() }, true
	default:
		leave()
		return nil, false
	}
}

// operate calls f with the team's running or paused sandbox, under its lock. It returns the
// sandbox as f left it.
func (l *Leader) operate(ctx context.Context, team, id string, f func(state.Sandbox) error) (state.Sandbox, error) {
	if sb, err := l.store.View().Sandbox(team, id); err != nil {
		return sb, err
	}
	trace.Mark(l.ctx, "request")
	unlock, err := l.queueFor(ctx, id)
	if err != nil {
		return state.Sandbox{}, err
	}
	defer unlock()
	trace.Mark(l.ctx, "queue")
	sb, err := l.store.View().Sandbox(team, id)
	if err != nil {
		return sb, err
	}
	err = f(sb)
	// Whatever else went wrong, an end of the sandbox is what the caller needs to hear of.
	after, ended := l.store.View().Sandbox(team, id)
	if ended != nil {
		return after, ended
	}
	return after, err
}

// tend starts a job that calls f with the sandbox under its lock. If Raft has no record of the
// sandbox, f gets the zero value.
func (l *Leader) tend(job, id string, f func(state.Sandbox) error) {
	l.jobs.start(job+" "+id, func() error { return l.locked(id, f) })
}

func (l *Leader) locked(id string, f func(state.Sandbox) error) error {
	unlock, err := l.lock(l.ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	sb, _ := l.store.View().SandboxByID(id)
	return f(sb)
}

// tendCapture is tend for a job that captures, of which only a few run at once.
func (l *Leader) tendCapture(job, id string, f func(state.Sandbox) error) {
	l.jobs.start(job+" "+id, func() error {
		release, err := l.acquire(l.ctx, l.captureSlots)
		if err != nil {
			return err
		}
		defer release()
		return l.locked(id, f)
	})
}

// traffic keeps a pause for idleness from cutting off a request that is on its way to the guest.
type traffic struct {
	mu      sync.Mutex
	pausing map[string]bool
	// routed holds two generations of the times at which requests were routed.
	routed  [2]map[string]time.Time
	rotated time.Time
}

// inTransit is the longest that a routed request is taken to need to reach its host.
const inTransit = 500 * time.Millisecond

// route notes a request, and reports whether it must wait for the sandbox's lock.
func (t *traffic) route(id string) (pausing bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	at := time.Now()
	if at.Sub(t.rotated) > inTransit {
		t.routed, t.rotated = [2]map[string]time.Time{{}, t.routed[0]}, at
	}
	t.routed[0][id] = at
	return t.pausing[id]
}

// hold makes new requests wait, and reports whether an earlier one may not have arrived yet.
func (t *traffic) hold(id string) (release func(), busy bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pausing == nil {
		t.pausing = map[string]bool{}
	}
	t.pausing[id] = true
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.pausing, id)
	}, time.Since(latest(t.routed[0][id], t.routed[1][id])) < inTransit
}
