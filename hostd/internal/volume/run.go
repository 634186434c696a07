package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelog"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	flushInterval = time.Second
	tidyInterval  = 10 * time.Second
	// checkInterval is how often a tree that nothing uses learns whether it has moved.
	checkInterval = 10 * time.Minute
	// parallelTrees bounds the trees that are tidied or swept at a time, and parallelOpens those that are opened.
	parallelTrees = 4
	parallelOpens = 16
)

// Run stores the trees' changes and tidies the trees, until ctx ends.
func (s *Site) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	defer s.end()
	tasks.Go(func() {
		for s.openAll(ctx); await.Sleep(ctx, tidyInterval); s.openAll(ctx) {
		}
	})
	tasks.Go(func() { s.tidyRegularly(ctx) })
	for await.Sleep(ctx, flushInterval) {
		s.cache.makeRoom() // for others who fill the disk
		for id, t := range s.openTrees() {
			if t.waiting() && !t.flushing.Swap(true) {
				tasks.Go(func() {
					defer t.flushing.Store(false)
					s.complain(id, t.sync(ctx))
				})
			}
		}
	}
}

// complain logs a failure of work that nobody waits for.
func (s *Site) complain(id string, err error) {
	if err != nil && s.life.Err() == nil && !errors.Is(err, ErrElsewhere) && !errors.Is(err, volumelog.ErrFenced) && !errors.Is(err, errClosed) {
		s.cfg.Logger.Error("cannot tend a persistent volume", "volume", id, "error", err)
	}
}

// openAll opens the trees that an earlier hostd has left, and removes the files of those that have moved.
func (s *Site) openAll(ctx context.Context) {
	dirs, err := os.ReadDir(s.localDir)
	s.complain("", err)
	var opens errgroup.Group
	opens.SetLimit(parallelOpens)
	for _, dir := range dirs {
		opens.Go(func() error {
			t, err := s.tree(ctx, dir.Name())
			if err == nil && t.sinceCheck() > checkInterval {
				err = t.admit(ctx)
			}
			s.complain(dir.Name(), err)
			return nil
		})
	}
	_ = opens.Wait() // none returns an error
}

// tidyRegularly gives each tree a goroutine, so that one long upload does not hold up the others.
func (s *Site) tidyRegularly(ctx context.Context) {
	var tasks errgroup.Group
	tasks.SetLimit(parallelTrees)
	for await.Sleep(ctx, tidyInterval) {
		for id, t := range s.openTrees() {
			tasks.Go(func() error {
				if !t.readOnly() && t.tidying.TryLock() {
					defer t.tidying.Unlock()
					s.complain(id, errors.Join(t.expire(time.Now().Add(-orphanLife)), t.tidy(ctx)))
				}
				return nil
			})
		}
	}
	_ = tasks.Wait() // none returns an error
}

func (s *Site) sweep(ctx context.Context, req hostrpc.SweepVolumesRequest) (result hostrpc.SweepResult, _ error) {
	var mu sync.Mutex
	var sweeps errgroup.Group
	sweeps.SetLimit(parallelTrees)
	for id, t := range s.openTrees() {
		if t.readOnly() || hasLegacy(t.legacyDir) { // an import can hold tidying for hours
			continue
		}
		sweeps.Go(func() error {
			if req.Grace == 0 {
				t.tidying.Lock()
			} else if !t.tidying.TryLock() {
				return nil // until the next pass
			}
			defer t.tidying.Unlock()
			var tidyErr error
			if req.Grace == 0 {
				tidyErr = errors.Join(t.expire(time.Now().Add(-orphanRest)), t.tidy(ctx))
			}
			deleted, kept, err := t.sweep(ctx, req.Grace)
			mu.Lock()
			defer mu.Unlock()
			if count(&result, deleted); kept {
				result.Due = time.Now().Add(req.Grace)
			}
			if err = errors.Join(err, tidyErr); err != nil && !t.ended.Load() {
				return fmt.Errorf("sweep volume %s: %w", id, err)
			}
			return nil
		})
	}
	err := sweeps.Wait()
	return result, err
}

func count(result *hostrpc.SweepResult, deleted []store.Object) {
	for _, o := range deleted {
		result.Objects++
		result.Bytes += o.Bytes
	}
}
