package bench

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// together calls f for each index at once, and returns the latest of the times that it gave.
func together(count int, f func(i int) (time.Time, error)) (time.Time, error) {
	times, errs := make([]time.Time, count), make([]error, count)
	var wg sync.WaitGroup
	for i := range count {
		wg.Go(func() { times[i], errs[i] = f(i) })
	}
	wg.Wait()
	return slices.MaxFunc(times, time.Time.Compare), errors.Join(errs...)
}

// burst creates sandboxes all at once, and returns the time at which the last one answered the first command.
// Call remove even after an error.
func (r *run) burst(ctx context.Context, count int) ([]client.Sandbox, time.Time, error) {
	all := make([]client.Sandbox, count)
	answered, err := together(count, func(i int) (_ time.Time, err error) {
		if all[i], err = r.create(ctx); err != nil {
			return time.Time{}, err
		}
		return r.command(ctx, all[i], firstCommand)
	})
	return all, answered, err
}

func (r *run) remove(ctx context.Context, all []client.Sandbox) (err error) {
	for _, sb := range all {
		if sb.ID != "" {
			err = errors.Join(err, r.api.DeleteSandbox(ctx, sb.ID))
		}
	}
	return err
}

func measureResume(ctx context.Context, r *run) error {
	count := r.size(2, 16)
	r.report.Sizes = map[string]int{"sandboxes": count}
	for i := range count {
		r.say("the floor's snapshot %d/%d", i+1, count)
		if _, err := r.floorSnapshot(ctx, firstCommand); err != nil {
			return err
		}
		if _, err := floorrpc.Keep.Call(ctx, r.floor.rpc, rpc.Empty{}); err != nil {
			return err
		}
		if err := r.floor.reset(ctx); err != nil {
			return err
		}
	}
	floor := func(ctx context.Context, keep record) error {
		launch, restore, err := r.floorRestore(ctx, floorrpc.LaunchRequest{Count: count, FromKept: true})
		keep("floor_resumes", restore)
		keep("floor_launch", launch)
		return err
	}
	if err := r.alternate(ctx, "round", r.timeResumes("resumes", count, true), floor, r.timeResumes("no_slot_resumes", count, false)); err != nil {
		return err
	}
	r.report.compare("ratio", medianRatio, "resumes", "floor_resumes")
	r.report.compare("no_slot_ratio", medianRatio, "no_slot_resumes", "floor_resumes")
	return nil
}

// timeResumes makes new sandboxes in each round, so that each has one capture, as the floor's have.
// Without slots, it first has the host give up those that it fills for sandboxes that it has just
// paused, so that the resumes are like those after a long pause.
func (r *run) timeResumes(series string, count int, slots bool) trial {
	return func(ctx context.Context, keep record) error {
		all, _, err := r.burst(ctx, count)
		if err == nil {
			_, err = together(count, func(i int) (time.Time, error) {
				_, err := r.api.Pause(ctx, all[i].ID, client.PauseRequest{})
				return time.Time{}, err
			})
		}
		if err == nil && !slots {
			_, err = r.api.Collect(ctx)
		}
		if err == nil {
			var answered time.Time
			began := r.settle(ctx)
			answered, err = together(count, func(i int) (time.Time, error) {
				ctx := trace.Start(ctx)
				if _, err := r.api.Resume(ctx, all[i].ID, client.ResumeRequest{TimeoutSeconds: lifetimeSeconds}); err != nil {
					return time.Time{}, err
				}
				if !slots && !hasPhase(ctx, "attach") {
					return time.Time{}, errors.New("a filled slot waited for a resume that was to have none")
				}
				return r.command(ctx, all[i], firstCommand)
			})
			keep(series, answered.Sub(began))
		}
		return errors.Join(err, r.remove(ctx, all))
	}
}
