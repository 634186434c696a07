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

// forkBench times a fork into that many children.
type forkBench struct {
	*run
	children int
}

func measureFork(ctx context.Context, r *run) error {
	b := forkBench{r, r.size(2, 16)}
	if err := r.alternate(ctx, "round", b.timeFork, b.timeFloorFork); err != nil {
		return err
	}
	r.report.compare("ratio", medianRatio, "fork", "floor_fork")
	return nil
}

func (b forkBench) timeFork(ctx context.Context, keep record) error {
	return b.withSandbox(ctx, firstCommand, func(parent client.Sandbox) error {
		began := b.settleForWrites(ctx)
		ctx := trace.Start(ctx)
		children, err := b.api.Fork(ctx, parent.ID, client.ForkRequest{Count: b.children, TimeoutSeconds: lifetimeSeconds})
		if err != nil {
			return err
		}
		keep("fork_call", time.Since(began))
		if len(children) != b.children {
			return fmt.Errorf("the fork gave %d children, not %d", len(children), b.children)
		}
		for _, child := range children {
			if child.Error != nil {
				return fmt.Errorf("start a child: %w", child.Error)
			}
		}

		answered, err := together(len(children), func(i int) (time.Time, error) { return b.command(ctx, *children[i].Sandbox, firstCommand) })
		keep.traced(ctx, "fork", answered.Sub(began))
		for _, child := range children {
			err = errors.Join(err, b.api.DeleteSandbox(ctx, child.Sandbox.ID))
		}
		return err
	})
}

// timeFloorFork restores in VMMs that already wait. Starting them is reported, but is not part of
// the floor.
func (b forkBench) timeFloorFork(ctx context.Context, keep record) error {
	snapshot, err := b.floorSnapshot(ctx, firstCommand)
	if err != nil {
		return err
	}
	launch, restore, err := b.floorRestore(ctx, floorrpc.LaunchRequest{Count: b.children, FromSnapshot: true})
	keep("floor_fork", snapshot.Elapsed+restore)
	keep("floor_launch", launch)
	return err
}
