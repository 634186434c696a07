package sandboxes

import (
	"context"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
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
func (o *Owner) Fork(ctx context.Context, team, id string, count int, timeout time.Duration) ([]Child, error) {
	trace.Name(o.term.Ctx, "fork")
	var children []Child
	_, err := o.operate(ctx, team, id, func(parent state.Sandbox) (err error) {
		if parent, err = o.wake(ctx, parent); err == nil {
			children, err = o.fork(ctx, parent, count, timeout)
		}
		return err
	})
	if children != nil {
		return children, nil // they outlive a parent that ended just now
	}
	return nil, err
}

// fork admits the children before it captures their locked parent, so a fork with no room costs no capture.
func (o *Owner) fork(queue context.Context, parent state.Sandbox, count int, timeout time.Duration) ([]Child, error) {
	children := make([]Child, count)
	var admitted []*Child
	for i := range children {
		child := &children[i]
		child.Sandbox = newSandbox(parent.Team, parent.Origin)
		child.Sandbox.Settings = parent.Settings
		child.Sandbox.Timeout, child.Sandbox.Machine = timeout, parent.Machine
		var release func()
		if release, child.Err = o.admit(child.Sandbox); child.Err == nil {
			defer release()
			admitted = append(admitted, child)
		}
	}
	if len(admitted) == 0 {
		return nil, children[0].Err
	}
	c, err := o.vms.Capture(parent, hostrpc.CaptureRequest{})
	if err != nil {
		return nil, err
	}
	crashpoint.Reach("fork-captured")
	if err := o.term.Commit(state.RecordCapture{VM: parent.VM(), Capture: c}); err != nil {
		return nil, err
	}

	untraced := *o
	untraced.term = o.term.Untraced()
	var wg sync.WaitGroup
	for _, child := range admitted {
		wg.Go(func() { child.Err = untraced.place(queue, &child.Sandbox, launch.Spec{Captures: []state.Capture{c}}) })
	}
	wg.Wait()
	trace.Mark(o.term.Ctx, "children")
	crashpoint.Reach("fork-started")

	var started []state.Sandbox
	for _, child := range admitted {
		if child.Err == nil {
			handOver(&child.Sandbox, timeout)
			started = append(started, child.Sandbox)
		}
	}
	if len(started) == 0 {
		return nil, children[0].Err
	}
	if err := o.commit(state.AddForks(parent.ID, started), started...); err != nil {
		return nil, err
	}
	return children, nil
}
