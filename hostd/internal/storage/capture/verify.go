package capture

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const parallelVerifies = 4

// Verify reads every byte of the captures from the store, each layer once. Missing and damaged
// objects are problems of each capture that needs them. An outage is an error.
func (mgr *Manager) Verify(ctx context.Context, ids []string) (hostrpc.VerifyResult, error) {
	var (
		mu     sync.Mutex
		result hostrpc.VerifyResult
		users  = map[layer.ID][]string{}
	)
	report := func(captures []string, key string, err error) {
		mu.Lock()
		defer mu.Unlock()
		for _, id := range captures {
			result.Problems = append(result.Problems, hostrpc.Problem{Capture: id, Object: key, Message: err.Error()})
		}
	}

	g, manifestCtx := errgroup.WithContext(ctx)
	g.SetLimit(parallelReads)
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		g.Go(func() error {
			m, err := mgr.fetchManifest(manifestCtx, id)
			if errors.Is(err, rpc.Damaged) {
				report([]string{id}, folder+id, err)
				return nil
			} else if err != nil {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			for _, l := range layersOf(m.chains()...) {
				users[l] = append(users[l], id)
			}
			return nil
		})
	}
	if err := g.Wait(); err != nil {
		return hostrpc.VerifyResult{}, err
	}

	g, layerCtx := errgroup.WithContext(ctx)
	g.SetLimit(parallelVerifies)
	for id, captures := range users {
		g.Go(func() error {
			bytes, err := mgr.lib.Verify(layerCtx, id, func(key string, err error) { report(captures, key, err) })
			mu.Lock()
			defer mu.Unlock()
			result.Layers++
			result.Bytes += bytes
			return err
		})
	}
	if err := g.Wait(); err != nil {
		return hostrpc.VerifyResult{}, err
	}
	slices.SortFunc(result.Problems, func(a, b hostrpc.Problem) int {
		return cmp.Or(cmp.Compare(a.Capture, b.Capture), cmp.Compare(a.Object, b.Object))
	})
	return result, nil
}

// FindMissing names those of the captures whose manifests are not in the store, which need not be the
// cluster's.
func (mgr *Manager) FindMissing(ctx context.Context, ids []string) ([]string, error) {
	if err := mgr.cfg.Store.CheckOwner(ctx, mgr.cfg.Cluster); errors.Is(err, store.ErrNotFound) {
		return ids, nil
	} else if err != nil {
		return nil, err
	}
	objects, err := mgr.cfg.Store.ListUnchecked(ctx, folder)
	if err != nil {
		return nil, err
	}
	stored := make(map[string]bool, len(objects))
	for _, o := range objects {
		stored[o.Key] = true
	}
	return slices.DeleteFunc(ids, func(id string) bool { return stored[folder+id] }), nil
}

// MarkAllPending makes the next Manager in dir check and finish the uploads of all held captures. It is for a host whose
// store has changed: what was durable in the last store may not be in this one.
func MarkAllPending(dir string) error {
	dir = filepath.Join(dir, "captures")
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, e := range entries {
		if id, ok := strings.CutSuffix(e.Name(), durableSuffix); ok {
			err = errors.Join(err, os.Rename(filepath.Join(dir, e.Name()), filepath.Join(dir, id+pendingSuffix)))
		}
	}
	return errors.Join(err, store.Sync(dir))
}
