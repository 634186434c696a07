package leader

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/trace"
)

// MaxForks bounds the children of one fork.
const MaxForks = 100

// Child is the outcome of a fork for one child.
type Child struct {
	Sandbox state.Sandbox
	Err     error
}

// Fork captures a running sandbox once and starts children from the capture. They have its
// settings, and IDs and tokens of their own. Each starts or fails by itself.
func (l *Leader) Fork(ctx context.Context, team, id string, count int, timeout time.Duration) ([]Child, error) {
	trace.Name(l.ctx, "fork")
	var children []Child
	_, err := l.operate(ctx, team, id, func(source state.Sandbox) (err error) {
		if source, err = l.wake(ctx, source); err != nil {
			return err
		}
		view := l.store.View()
		if err := cmp.Or(view.CheckRoom(team, source.TemplateID, 1), view.CheckQuota(team, state.Usage{}, source.Usage())); err != nil {
			return err
		}
		c, err := l.capture(source, hostrpc.CaptureRequest{})
		if err != nil {
			return err
		}
		crashpoint.Reach("fork-captured")
		if err := l.commit(state.RecordCapture{VM: source.VM(), Capture: c}); err != nil {
			return err
		}
		children, err = l.startChildren(ctx, source, c, count, timeout)
		return err
	})
	if children != nil {
		return children, nil // they outlive a source that ended just now
	}
	return nil, err
}

func (l *Leader) startChildren(queue context.Context, source state.Sandbox, c state.Capture, count int, timeout time.Duration) ([]Child, error) {
	children := make([]Child, count)
	var wg sync.WaitGroup
	for i := range children {
		child := &children[i]
		child.Sandbox = newSandbox(source.Team, source.Origin)
		child.Sandbox.Settings = source.Settings
		child.Sandbox.Timeout, child.Sandbox.Machine = timeout, source.Machine
		var release func()
		if release, child.Err = l.prepare(child.Sandbox); child.Err == nil {
			defer release()
			wg.Go(func() { child.Err = l.untraced().start(queue, &child.Sandbox, launch{captures: []state.Capture{c}}) })
		}
	}
	wg.Wait()
	trace.Mark(l.ctx, "children")
	crashpoint.Reach("fork-started")

	var started []state.Sandbox
	for i := range children {
		if children[i].Err == nil {
			handOver(&children[i].Sandbox, timeout)
			started = append(started, children[i].Sandbox)
		}
	}
	if len(started) == 0 {
		return nil, children[0].Err
	}
	if err := l.commitStarted(state.AddSandboxes{Sandboxes: started, ForkOf: source.ID}, started...); err != nil {
		return nil, err
	}
	return children, nil
}

// Snapshot captures a sandbox and leaves it as it was. It returns once the capture is in the store.
// A name that an earlier snapshot has moves to the new one.
func (l *Leader) Snapshot(ctx context.Context, team, id, name string, diskOnly bool) (state.Snapshot, error) {
	view := l.store.View()
	source, _ := view.Sandbox(team, id) // a missing one is reported below
	if err := cmp.Or(view.CheckSnapshotName(team, name), view.CheckQuota(team, state.Usage{}, state.Usage{Snapshots: 1, DiskMiB: source.Machine.DiskMiB})); err != nil {
		return state.Snapshot{}, err
	}
	trace.Name(l.ctx, "snapshot")
	var capture string
	s := state.Snapshot{ID: ids.New(ids.Snapshot), Name: name, Pending: true}
	_, err := l.operate(ctx, team, id, func(sb state.Sandbox) (err error) {
		c, _ := l.store.View().Capture(sb.Capture)
		record := state.RecordCapture{Snapshot: s}
		if sb.Phase == state.Running || diskOnly && !c.DiskOnly {
			if sb, err = l.wake(ctx, sb); err != nil {
				return err
			}
			if c, err = l.capture(sb, hostrpc.CaptureRequest{DiskOnly: diskOnly, Hurry: true}); err != nil {
				return err
			}
			crashpoint.Reach("snapshot-captured")
			record.Capture = c
		}
		record.VM, record.Snapshot.CreatedAt, record.Snapshot.Lineage = sb.VM(), now(), view.LineageOf(sb.Origin)
		if err = l.commit(record); err == nil {
			capture = c.ID
		}
		return err
	})
	if capture == "" {
		return state.Snapshot{}, err
	}
	crashpoint.Reach("snapshot-recorded")
	if err = l.waitDurable(l.ctx, capture); err == nil {
		crashpoint.Reach("snapshot-durable")
		err = l.commit(state.PublishSnapshot{ID: s.ID})
	}
	if err != nil {
		// If this fails too, the term is over, and the next leader deletes it.
		if cleanup := l.log.Apply(state.DeleteSnapshots{IDs: []string{s.ID}}); cleanup != nil && !errors.Is(cleanup, rpc.NotFound) {
			l.logger.Warn("cannot delete an unfinished snapshot", "snapshot", s.ID, "error", cleanup)
		}
		return state.Snapshot{}, err
	}
	return l.store.View().Snapshot(team, s.ID)
}

// DeleteSnapshot deletes a snapshot. What descends from it is unharmed.
func (l *Leader) DeleteSnapshot(team, ref string) error {
	s, err := l.store.View().Snapshot(team, ref)
	if err != nil {
		return err
	}
	return l.log.Apply(state.DeleteSnapshots{IDs: []string{s.ID}})
}
