package bench

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/trace"
)

// poolSize allows two claims: the first starts the pool's refill, and the second is timed.
const poolSize = 2

// startBench times creates, with and without a pool.
type startBench struct{ *run }

func measureStart(ctx context.Context, r *run) error {
	b := startBench{r}
	err := r.alternate(ctx, "restore", b.timeStart, func(ctx context.Context, keep record) error {
		_, elapsed, err := r.floorRestore(ctx, floorrpc.LaunchRequest{Count: 1})
		keep("floor_start", elapsed)
		return err
	})
	if err != nil {
		return err
	}

	pool, err := r.api.CreatePool(ctx, client.PoolSpec{Name: "bench", TemplateID: r.template.ID, Warm: poolSize})
	if err != nil {
		return err
	}
	// Both sides begin with a full pool, so that neither pays for the last sample's refill.
	refilled := func(next trial) trial {
		return func(ctx context.Context, keep record) error {
			if err := until(ctx, "the pool to fill", func() (bool, error) {
				p, err := r.api.Pool(ctx, pool.ID)
				return p.Status.Ready == poolSize, err
			}); err != nil {
				return err
			}
			return next(ctx, keep)
		}
	}
	if err := r.alternate(ctx, "pool", refilled(b.timeClaim), refilled(b.timeFloorRun)); err != nil {
		return err
	}

	r.report.compare("overhead_ms", medianDifference, "start", "floor_start")
	r.report.compare("pool_overhead_ms", medianDifference, "pool_start", "floor_pool_start")
	return nil
}

func (b startBench) timeStart(ctx context.Context, keep record) error {
	b.settle(ctx)
	_, err := b.timeCreate(ctx, keep, "start")
	return err
}

// timeClaim times a create from a pool that is refilling, because another has just taken from it.
func (b startBench) timeClaim(ctx context.Context, keep record) error {
	b.settle(ctx)
	first, err := b.create(ctx)
	if err != nil {
		return err
	}
	restored, err := b.timeCreate(ctx, keep, "pool_start")
	if err == nil && restored {
		err = errors.New("a create restored a sandbox, although the pool had a warm one")
	}
	return errors.Join(err, b.api.DeleteSandbox(ctx, first.ID))
}

// timeCreate times a create until the first command's output, and says whether it restored a VM.
func (b startBench) timeCreate(ctx context.Context, keep record, series string) (restored bool, err error) {
	began := time.Now()
	ctx = trace.Start(ctx)
	sb, err := b.create(ctx)
	if err != nil {
		return false, err
	}
	keep(series+"_call", time.Since(began))
	answered, err := b.command(ctx, sb, firstCommand)
	keep.traced(ctx, series, answered.Sub(began))
	return hasPhase(ctx, "load"), errors.Join(err, b.api.DeleteSandbox(ctx, sb.ID))
}

// hasPhase reports whether a call in ctx's trace went through a phase.
func hasPhase(ctx context.Context, name string) bool {
	_, phases := trace.Result(ctx)
	return slices.ContainsFunc(phases, func(p trace.Phase) bool { return p.Name == name })
}

func (b startBench) timeFloorRun(ctx context.Context, keep record) error {
	vm, err := b.floor.restored(ctx, "")
	if err != nil {
		return err
	}
	b.settle(ctx)
	timing, err := floorrpc.Run.Call(ctx, b.floor.rpc, floorrpc.RunRequest{VMs: []floorrpc.VM{vm}, Script: firstCommand})
	keep("floor_pool_start", timing.Elapsed)
	return errors.Join(err, b.floor.reset(ctx))
}
