package capture

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/layer"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

const parallelVerifies = 4

// Verify reads every byte of the captures from the store, each layer once. Missing and damaged
// objects are problems of each capture that needs them. An outage is an error.
func (k *Keeper) Verify(ctx context.Context, ids []string) (hostrpc.VerifyResult, error) {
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
			m, err := k.fetchManifest(manifestCtx, id)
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
			bytes, err := k.lib.Verify(layerCtx, id, func(key string, err error) { report(captures, key, err) })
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
