package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// leaderWait is how long the control plane gets to make a pause, before the host makes it alone.
// It is well within a lease.
const leaderWait = 5 * time.Second

var errStopping = rpc.Errorf(rpc.Unavailable, "the host's storage server is about to stop")

// RefuseStartsFor makes every Start fail for a time. It replaces an earlier call, so 0 lifts a refusal.
func (m *Manager) RefuseStartsFor(d time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refuseUntil = time.Now().Add(d)
}

// PauseAll pauses every running sandbox, and returns the errors of those that still run. The caller
// first refuses starts, or the sandboxes would be resumed here at once.
//
// The control plane is asked to make each pause, as when memory is short. If it does not, the host
// makes the pause alone, and the control plane records it from a later report.
func (m *Manager) PauseAll(ctx context.Context) error {
	m.mu.Lock()
	all := slices.Collect(maps.Values(m.instances))
	m.mu.Unlock()

	p := &pauser{Manager: m, turns: semaphore.NewWeighted(int64(max(4, runtime.NumCPU()/2)))}
	errs := make([]error, len(all))
	var pausing sync.WaitGroup
	for i, in := range all {
		pausing.Go(func() {
			if err := p.pause(ctx, in); err != nil {
				errs[i] = fmt.Errorf("sandbox %s was not paused: %w", in.id.Sandbox, err)
			}
		})
	}
	pausing.Wait()
	return errors.Join(errs...)
}

// pauser is the state of one PauseAll.
type pauser struct {
	*Manager
	turns *semaphore.Weighted
	// alone is set once the control plane has missed a pause. The others then do not wait for it.
	alone atomic.Bool
}

func (p *pauser) pause(ctx context.Context, in *instance) error {
	if _, started := in.status(); !started {
		_, _ = p.Inspect(ctx, in.id) // waits for the start to succeed or fail
	}
	vm := in.running()
	if vm == nil {
		return nil
	}
	// A capture would let a frozen guest run, although it may have been restored on another host.
	if !in.lease.await(ctx, vm, thawWait) {
		return errFrozen
	}
	if err := p.turns.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.turns.Release(1)

	in.pauseWanted.Store(true)
	defer in.pauseWanted.Store(false)
	p.cfg.Changed()
	if !p.alone.Load() {
		select {
		case <-vm.Life().Done():
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(leaderWait):
		}
	}
	if !in.lease.await(ctx, vm, 0) {
		return errFrozen
	}
	// This waits for a capture that the control plane has begun.
	_, err := p.Capture(ctx, hostrpc.CaptureRequest{VM: in.id, Capture: hostrpc.NewCaptureID(in.id.Sandbox), Pause: true})
	if errors.Is(err, rpc.NotFound) && in.running() == nil {
		return nil
	} else if err != nil {
		return err
	}
	p.alone.Store(true)
	p.cfg.Logger.Warn("paused a sandbox without the control plane", "sandbox", in.id.Sandbox)
	p.cfg.Changed()
	return nil
}
