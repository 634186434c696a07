package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/trace"
)

// heartbeat prints every few milliseconds without forking, until its standard input is closed.
const heartbeat = `while read -r -t 0.002; (( $? > 128 )); do printf .; done`

func (r *run) changeMemory() string {
	return fmt.Sprintf("head -c %dM /dev/urandom >/dev/shm/changed && echo done", r.size(1, 64))
}

// changeDisk writes 1 GiB past the guest's page cache, so that it changes no more memory.
func (b pauseBench) changeDisk() string {
	return b.changeMemory() + fmt.Sprintf(` && for i in $(seq %d); do
		dd if=/dev/shm/changed of=$HOME/changed bs=1M oflag=direct,append conv=notrunc status=none || exit; done`, b.size(1, 16))
}

// pauseBench times pauses, checkpoints and resumes of one sandbox.
type pauseBench struct{ *run }

func measurePause(ctx context.Context, r *run) error {
	b := pauseBench{r}
	if err := r.alternate(ctx, "round", b.timePause, b.timeFloorPause, b.timeCheckpoint, b.timeHeavyPause); err != nil {
		return err
	}
	r.report.compare("ratio", medianRatio, "pause", "floor_snapshot")
	r.report.compare("checkpoint_ratio", medianRatio, "checkpoint_stop", "floor_snapshot")
	r.report.compare("heavy_disk_ratio", medianRatio, "heavy_disk_pause", "pause")
	r.report.compare("resume_overhead_ms", medianDifference, "resume", "floor_resume")
	return measureDurablePause(ctx, r)
}

// pause times the quick call, and then waits for the upload, which would disturb the next step.
func (r *run) pause(ctx context.Context, sb client.Sandbox, keep record, series string) error {
	began := r.settleForWrites(ctx)
	ctx = trace.Start(ctx)
	if _, err := r.api.Pause(ctx, sb.ID, client.PauseRequest{Quick: true}); err != nil {
		return err
	}
	keep.traced(ctx, series, time.Since(began))
	return until(ctx, "the capture to be durable", func() (bool, error) {
		now, err := r.api.Sandbox(ctx, sb.ID)
		return now.Durable, err
	})
}

func (b pauseBench) timePause(ctx context.Context, keep record) error {
	return b.withSandbox(ctx, b.changeMemory(), func(sb client.Sandbox) error {
		if err := b.pause(ctx, sb, keep, "pause"); err != nil {
			return err
		}
		began := b.settle(ctx)
		ctx := trace.Start(ctx)
		if _, err := b.api.Resume(ctx, sb.ID, client.ResumeRequest{TimeoutSeconds: lifetimeSeconds}); err != nil {
			return err
		}
		keep("resume_call", time.Since(began))
		answered, err := b.command(ctx, sb, firstCommand)
		keep.traced(ctx, "resume", answered.Sub(began))
		return err
	})
}

func (b pauseBench) timeHeavyPause(ctx context.Context, keep record) error {
	if err := b.withSandbox(ctx, b.changeDisk(), func(sb client.Sandbox) error {
		return b.pause(ctx, sb, keep, "heavy_disk_pause")
	}); err != nil {
		return err
	}
	_, err := b.api.Collect(ctx) // or the store would grow by 1 GiB a round
	return err
}

func (b pauseBench) timeFloorPause(ctx context.Context, keep record) error {
	snapshot, err := b.floorSnapshot(ctx, b.changeMemory())
	if err := errors.Join(err, b.floor.reset(ctx)); err != nil {
		return err
	}
	keep("floor_snapshot", snapshot.Elapsed)
	_, elapsed, err := b.floorRestore(ctx, floorrpc.LaunchRequest{Count: 1, FromSnapshot: true})
	keep("floor_resume", elapsed)
	return err
}

// timeCheckpoint takes the guest's stop time from outside, as the longest silence of a heartbeat
// during a snapshot. That is an upper bound; heartbeat_gap shows how much of it is the method's own.
func (b pauseBench) timeCheckpoint(ctx context.Context, keep record) error {
	return b.withSandbox(ctx, b.changeMemory(), func(sb client.Sandbox) error {
		b.settleForWrites(ctx) // before the heartbeat, which keeps the machine busy
		agent, command := b.agent(sb), envd.Shell(heartbeat)
		command.Stdin = true
		g, ctx := errgroup.WithContext(ctx)
		stream, err := agent.Start(ctx, command)
		if err != nil {
			return err
		}
		var beats arrivals
		finished := make(chan struct{})
		g.Go(func() error {
			exit, err := stream.Wait(&beats, nil)
			select {
			case <-finished:
				return err
			default:
				return errors.Join(fmt.Errorf("the heartbeat ended early: %s", exit.Status), err)
			}
		})
		g.Go(func() error {
			if err := b.checkpoint(ctx, sb, &beats, keep); err != nil {
				return err
			}
			close(finished)
			return agent.CloseStdin(ctx, stream.PID)
		})
		return g.Wait()
	})
}

func (b pauseBench) checkpoint(ctx context.Context, sb client.Sandbox, beats *arrivals, keep record) error {
	beatAfter := func(t time.Time) error {
		return until(ctx, "the heartbeat", func() (bool, error) { return beats.since(t), nil })
	}
	if err := beatAfter(time.Time{}); err != nil {
		return err
	}
	steady := time.Now().Add(300 * time.Millisecond)
	if err := beatAfter(steady.Add(300 * time.Millisecond)); err != nil {
		return err
	}
	keep("heartbeat_gap", beats.longestGap(steady, time.Now()))

	began, ctx := time.Now(), trace.Start(ctx)
	snapshot, err := b.api.CreateSnapshot(ctx, sb.ID, client.CreateSnapshotRequest{})
	if err != nil {
		return err
	}
	ended := time.Now()
	if err := beatAfter(ended); err != nil {
		return err
	}
	keep("checkpoint_stop", beats.longestGap(began, ended))
	keep.traced(ctx, "checkpoint_call", ended.Sub(began))
	return b.api.DeleteSnapshot(ctx, snapshot.ID)
}
