package bench

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/trace"
)

// changeRound adds 1 MiB of new random data, half in memory and half on the disk, since each has a
// chain of its own.
const changeRound = `head -c 512K /dev/urandom >>/dev/shm/chain &&
	dd if=/dev/urandom of=$HOME/chain bs=512K count=1 iflag=fullblock oflag=direct,append conv=notrunc status=none &&
	echo done`

// chainBench times a long chain of captures of one sandbox.
type chainBench struct{ *run }

// measureChain runs ten rounds per sample. With 20 samples it compares rounds 181 to 200 with
// rounds 2 to 21.
func measureChain(ctx context.Context, r *run) error {
	b := chainBench{r}
	// A checkpoint returns once it is in the store, so a pause is asked to do the same.
	if err := b.chain(ctx, "checkpoint", func(ctx context.Context, id string) error {
		_, err := r.api.CreateSnapshot(ctx, id, client.CreateSnapshotRequest{})
		return err
	}); err != nil {
		return err
	}
	if err := b.chain(ctx, "restore", func(ctx context.Context, id string) error {
		if _, err := r.api.Pause(ctx, id, client.PauseRequest{}); err != nil {
			return err
		}
		_, err := r.api.Resume(ctx, id, client.ResumeRequest{TimeoutSeconds: lifetimeSeconds})
		return err
	}); err != nil {
		return err
	}
	r.report.leadWithWorst("ratio")
	return nil
}

func (b chainBench) chain(ctx context.Context, name string, capture func(ctx context.Context, id string) error) error {
	rounds := b.size(3, 10) * b.Samples
	store := growth{dir: dev.StoreDir(b.dataDir), seen: map[string]int64{}}
	err := b.withSandbox(ctx, firstCommand, func(sb client.Sandbox) error {
		if _, err := store.added(); err != nil {
			return err
		}
		for round := 1; round <= rounds; round++ {
			windows := b.chainWindows(round, rounds)
			elapsed, err := b.chainRound(ctx, sb, capture, name, windows)
			if err != nil {
				return fmt.Errorf("%s, round %d: %w", name, round, err)
			}
			b.settle(ctx) // so that what compaction writes counts towards this round
			stored, err := store.added()
			if err != nil {
				return err
			}
			b.say("%s %d/%d  %.1f ms  %.2f MiB", name, round, rounds, milliseconds(elapsed), stored)
			for _, window := range windows {
				b.report.add(name+"_stored_"+window, unitMiB, stored)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	b.report.compare(name+"_time_ratio", medianRatio, name+"_time_late", name+"_time_early")
	// A median would hide compaction, which writes much in few rounds.
	b.report.compare(name+"_stored_ratio", meanRatio, name+"_stored_late", name+"_stored_early")
	return nil
}

// chainWindows names the series that a round belongs to. The first is the warm-up.
func (b chainBench) chainWindows(round, rounds int) (windows []string) {
	if round == 1 {
		return nil
	}
	if round <= b.Samples+1 {
		windows = append(windows, "early")
	}
	if round > rounds-b.Samples {
		windows = append(windows, "late")
	}
	return append(windows, "all")
}

// chainRound changes the sandbox, and times its capture.
func (b chainBench) chainRound(ctx context.Context, sb client.Sandbox, capture func(context.Context, string) error, name string, windows []string) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if _, err := b.api.SetTimeout(ctx, sb.ID, client.TimeoutRequest{TimeoutSeconds: lifetimeSeconds}); err != nil {
		return 0, err
	}
	if _, err := b.command(ctx, sb, changeRound); err != nil {
		return 0, err
	}
	began := b.settle(ctx)
	ctx = trace.Start(ctx)
	err := capture(ctx, sb.ID)
	elapsed := time.Since(began)
	for _, window := range windows {
		record(b.report.addTime).traced(ctx, name+"_time_"+window, elapsed)
	}
	return elapsed, err
}

// growth counts what is written to a directory store. Deletions do not offset it.
type growth struct {
	dir  string
	seen map[string]int64
}

// added returns the MiB of objects that are new since the last call.
func (g *growth) added() (float64, error) {
	var bytes int64
	err := filepath.WalkDir(g.dir, func(path string, entry fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = entry.Info()
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil // collected meanwhile
		}
		if err == nil && info.Mode().IsRegular() {
			bytes += max(0, info.Size()-g.seen[path])
			g.seen[path] = info.Size()
		}
		return err
	})
	return float64(bytes) / (1 << 20), err
}
