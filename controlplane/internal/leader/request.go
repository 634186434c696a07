package leader

import (
	"context"
	"errors"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// Bounds on what users' requests wait for. docs/using/api.md lists them.
const (
	// maxWaiters is for one sandbox or one idempotency key.
	maxWaiters = 1024
	// maxQueuedBuilds is for one team, running builds included.
	maxQueuedBuilds = 256
)

// For returns the leader as one request sees it: its calls to hosts carry the request's ID, and it
// marks phases in the request's trace.
func (l *Leader) For(request context.Context, id string) *Leader {
	return &Leader{ctx: trace.Carry(rpc.WithRequestID(l.ctx, id), request), shared: l.shared}
}

// untraced returns the leader for work that runs side by side, which has no one order of phases.
func (l *Leader) untraced() *Leader { return &Leader{ctx: trace.Without(l.ctx), shared: l.shared} }

// queueFor is lock for a user's request, which is refused if the line is long or does not move.
func (l *Leader) queueFor(ctx context.Context, name string) (unlock func(), err error) {
	if unlock, ok := l.tryLock(name); ok {
		return unlock, nil
	}
	if l.locks.users(name) >= maxWaiters {
		return nil, rpc.Errorf(rpc.Busy, "%d other calls are waiting for the sandbox", maxWaiters)
	}
	queue, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	if unlock, err = l.lock(queue, name); errors.Is(err, context.DeadlineExceeded) {
		return nil, rpc.Errorf(rpc.Busy, "an earlier call on the sandbox has not ended yet")
	}
	return unlock, err
}

func (ls *locks) users(name string) int {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if k := ls.names[name]; k != nil {
		return k.users
	}
	return 0
}

func checkBuildQueue(view state.View, team string) error {
	queued := 0
	for t := range view.TemplatesBuilding() {
		if t.Team == team {
			queued++
		}
	}
	if queued >= maxQueuedBuilds {
		return rpc.Errorf(rpc.Busy, "%d of the team's builds are waiting or running", queued)
	}
	return nil
}
