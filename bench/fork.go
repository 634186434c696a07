package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/trace"
)

func (r *run) forkChildren() int { return r.size(2, 16) }

func measureFork(ctx context.Context, r *run) error {
	if err := r.alternate(ctx, "round", r.timeFork, r.timeFloorFork); err != nil {
		return err
	}
	r.report.compare("ratio", medianRatio, "fork", "floor_fork")
	return nil
}

func (r *run) timeFork(ctx context.Context, keep record) error {
	return r.withSandbox(ctx, firstCommand, func(parent client.Sandbox) error {
		began := r.settleForWrites(ctx)
		ctx := trace.Start(ctx)
		children, err := r.api.Fork(ctx, parent.ID, client.ForkRequest{Count: r.forkChildren(), TimeoutSeconds: lifetimeSeconds})
		if err != nil {
			return err
		}
		keep("fork_call", time.Since(began))
		if len(children) != r.forkChildren() {
			return fmt.Errorf("the fork gave %d children, not %d", len(children), r.forkChildren())
		}
		for _, child := range children {
			if child.Error != nil {
				return fmt.Errorf("start a child: %w", child.Error)
			}
		}

		answered, err := together(len(children), func(i int) (time.Time, error) { return r.command(ctx, *children[i].Sandbox, firstCommand) })
		keep.traced(ctx, "fork", answered.Sub(began))
		for _, child := range children {
			err = errors.Join(err, r.api.DeleteSandbox(ctx, child.Sandbox.ID))
		}
		return err
	})
}

// timeFloorFork restores in VMMs that already wait. Starting them is reported, but is not part of
// the floor.
func (r *run) timeFloorFork(ctx context.Context, keep record) error {
	snapshot, err := r.floorSnapshot(ctx, firstCommand)
	if err != nil {
		return err
	}
	launch, restore, err := r.floorRestore(ctx, floorrpc.LaunchRequest{Count: r.forkChildren(), FromSnapshot: true})
	keep("floor_fork", snapshot.Elapsed+restore)
	keep("floor_launch", launch)
	return err
}
