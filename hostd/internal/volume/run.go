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
	// checkInterval is how often a volume that nothing uses learns whether it has moved.
	checkInterval = 10 * time.Minute
	// parallelVolumes bounds the volumes that are tidied or swept at a time, and parallelOpens those that are opened.
	parallelVolumes = 4
	parallelOpens   = 16
)

// Run stores the volumes' changes and tidies the volumes, until ctx ends.
func (s *Server) Run(ctx context.Context) {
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
		for id, v := range s.openVolumes() {
			if v.waiting() && !v.flushing.Swap(true) {
				tasks.Go(func() {
					defer v.flushing.Store(false)
					s.logFailure(id, v.sync(ctx))
				})
			}
		}
	}
}

// logFailure logs a failure of background work.
func (s *Server) logFailure(id string, err error) {
	if err != nil && s.life.Err() == nil && !errors.Is(err, ErrElsewhere) && !errors.Is(err, volumelog.ErrFenced) && !errors.Is(err, errClosed) {
		s.cfg.Logger.Error("cannot tend a persistent volume", "volume", id, "error", err)
	}
}

// openAll opens the volumes that an earlier hostd has left, and removes the files of those that have moved.
func (s *Server) openAll(ctx context.Context) {
	dirs, err := os.ReadDir(s.localDir)
	s.logFailure("", err)
	var opens errgroup.Group
	opens.SetLimit(parallelOpens)
	for _, dir := range dirs {
		opens.Go(func() error {
			v, err := s.get(ctx, dir.Name())
			if err == nil && v.sinceCheck() > checkInterval {
				err = v.admit(ctx)
			}
			s.logFailure(dir.Name(), err)
			return nil
		})
	}
	_ = opens.Wait() // none returns an error
}

// tidyRegularly tidies the volumes concurrently, so that one long upload does not hold up the others.
func (s *Server) tidyRegularly(ctx context.Context) {
	var tasks errgroup.Group
	tasks.SetLimit(parallelVolumes)
	for await.Sleep(ctx, tidyInterval) {
		for id, v := range s.openVolumes() {
			tasks.Go(func() error {
				if !v.readOnly() && v.tidying.TryLock() {
					defer v.tidying.Unlock()
					s.logFailure(id, errors.Join(v.expire(time.Now().Add(-orphanLife)), v.tidy(ctx)))
				}
				return nil
			})
		}
	}
	_ = tasks.Wait() // none returns an error
}

func (s *Server) sweep(ctx context.Context, req hostrpc.SweepVolumesRequest) (result hostrpc.SweepResult, _ error) {
	var mu sync.Mutex
	var sweeps errgroup.Group
	sweeps.SetLimit(parallelVolumes)
	for id, v := range s.openVolumes() {
		if v.readOnly() || hasLegacy(v.legacyDir) { // an import can hold tidying for hours
			continue
		}
		sweeps.Go(func() error {
			if req.Grace == 0 {
				v.tidying.Lock()
			} else if !v.tidying.TryLock() {
				return nil // until the next pass
			}
			defer v.tidying.Unlock()
			var tidyErr error
			if req.Grace == 0 {
				tidyErr = errors.Join(v.expire(time.Now().Add(-orphanMinIdle)), v.tidy(ctx))
			}
			deleted, kept, err := v.sweep(ctx, req.Grace)
			mu.Lock()
			defer mu.Unlock()
			if count(&result, deleted); kept {
				result.Due = time.Now().Add(req.Grace)
			}
			if err = errors.Join(err, tidyErr); err != nil && !v.ended.Load() {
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
