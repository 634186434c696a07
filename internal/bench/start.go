package bench

import (
	"context"
	"errors"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/floorrpc"
	"github.com/warren-vm/warren/internal/trace"
)

func measureStart(ctx context.Context, r *run) error {
	err := r.alternate(ctx, "restore", r.timeCreate("start"), func(ctx context.Context, keep record) error {
		_, elapsed, err := r.floorRestore(ctx, floorrpc.LaunchRequest{Count: 1})
		keep("floor_start", elapsed)
		return err
	})
	if err != nil {
		return err
	}

	pool, err := r.api.CreatePool(ctx, client.PoolSpec{Name: "bench", TemplateID: r.template.ID, Warm: 1})
	if err != nil {
		return err
	}
	// Both sides wait for the refill. The refill that a claim sets off is part of Warren's sample.
	refilled := func(next trial) trial {
		return func(ctx context.Context, keep record) error {
			if err := until(ctx, "the pool to fill", func() (bool, error) {
				p, err := r.api.Pool(ctx, pool.ID)
				return p.Status.Ready > 0, err
			}); err != nil {
				return err
			}
			return next(ctx, keep)
		}
	}
	if err := r.alternate(ctx, "pool", refilled(r.timeCreate("pool_start")), refilled(r.timeFloorRun)); err != nil {
		return err
	}

	r.report.compare("overhead_ms", medianDifference, "start", "floor_start")
	r.report.compare("pool_overhead_ms", medianDifference, "pool_start", "floor_pool_start")
	return nil
}

// timeCreate times a create until the first command's output.
func (r *run) timeCreate(series string) trial {
	return func(ctx context.Context, keep record) error {
		began := r.settle(ctx)
		ctx = trace.Start(ctx)
		sb, err := r.create(ctx)
		if err != nil {
			return err
		}
		keep(series+"_call", time.Since(began))
		answered, err := r.command(ctx, sb, firstCommand)
		keep.traced(ctx, series, answered.Sub(began))
		return errors.Join(err, r.api.DeleteSandbox(ctx, sb.ID))
	}
}

func (r *run) timeFloorRun(ctx context.Context, keep record) error {
	vm, err := r.floor.restored(ctx, "")
	if err != nil {
		return err
	}
	r.settle(ctx)
	timing, err := floorrpc.Run.Call(ctx, r.floor.rpc, floorrpc.RunRequest{VMs: []floorrpc.VM{vm}, Script: firstCommand})
	keep("floor_pool_start", timing.Elapsed)
	return errors.Join(err, r.floor.reset(ctx))
}
