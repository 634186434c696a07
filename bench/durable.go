package bench

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/trace"
	"github.com/warren-vm/warren/testkit/minio"
)

const (
	storePrefix = "store"
	barePrefix  = "bare"
)

// durablePauses times the default pause, which waits for the store, on a MinIO. Its floor is the
// quick pause, and then bare uploads of the objects that the pause has stored.
type durablePauses struct {
	*run
	store *minio.Server
}

// measureDurablePause replaces the run's cluster with one whose store is a MinIO.
func measureDurablePause(ctx context.Context, r *run) error {
	store, err := minio.Start(filepath.Join(r.dataDir, "minio"))
	if errors.Is(err, exec.ErrNotFound) {
		r.say("minio is not on PATH, so the durable pause is not measured")
		return nil
	} else if err != nil {
		return err
	}
	defer store.Stop()
	r.config.DataDir, r.config.Store = filepath.Join(r.dataDir, "durable"), store.URL(storePrefix)
	if err := r.restart(ctx, func() error { return setAWS(store.Env("http://" + store.Address)) }); err != nil {
		return err
	}
	if r.template, err = r.api.Template(ctx, "base"); err != nil {
		return err
	}
	d := durablePauses{r, store}
	if err := r.alternate(ctx, "durable round", d.timePause, d.timeFloor); err != nil {
		return err
	}
	r.report.compare("durable_ratio", medianRatio, "durable_pause", "floor_durable_pause")
	return nil
}

func (d durablePauses) timePause(ctx context.Context, keep record) error {
	return d.withSandbox(ctx, d.changeMemory(), func(sb client.Sandbox) error {
		began, ctx := d.settleForWrites(ctx), trace.Start(ctx)
		paused, err := d.api.Pause(ctx, sb.ID, client.PauseRequest{})
		if keep.traced(ctx, "durable_pause", time.Since(began)); err == nil && !paused.Durable {
			err = errors.New("the pause returned before it was durable")
		}
		return err
	})
}

func (d durablePauses) timeFloor(ctx context.Context, keep record) error {
	return d.withSandbox(ctx, d.changeMemory(), func(sb client.Sandbox) error {
		before, err := d.store.Keys(ctx, storePrefix)
		if err != nil {
			return err
		}
		var quick time.Duration
		if err := d.pause(ctx, sb, func(series string, elapsed time.Duration) {
			if keep(series, elapsed); series == "quick_pause" {
				quick = elapsed
			}
		}, "quick_pause"); err != nil {
			return err
		}
		objects, err := d.storedSince(ctx, before)
		if err != nil {
			return err
		}
		key := func(i int) string { return fmt.Sprint(barePrefix, "/", i) }
		began := d.settleForWrites(ctx)
		uploaded, err := together(len(objects), func(i int) (time.Time, error) {
			err := d.store.Put(ctx, key(i), objects[i])
			return time.Now(), err
		})
		keep("bare_uploads", uploaded.Sub(began))
		keep("floor_durable_pause", quick+uploaded.Sub(began))
		for i := range objects {
			err = errors.Join(err, d.store.Delete(ctx, key(i)))
		}
		return err
	})
}

// storedSince returns the objects of captures that the store has gained.
func (d durablePauses) storedSince(ctx context.Context, before map[string]int64) (objects [][]byte, _ error) {
	after, err := d.store.Keys(ctx, storePrefix)
	if err != nil {
		return nil, err
	}
	for key := range after {
		if _, old := before[key]; !old && (filepath.Dir(key) == "captures" || filepath.Ext(key) == ".pack" || filepath.Ext(key) == ".index") {
			object, err := d.store.Get(ctx, storePrefix+"/"+key)
			if err != nil {
				return nil, err
			}
			objects = append(objects, object)
		}
	}
	if len(objects) == 0 {
		return nil, errors.New("the pause has stored nothing")
	}
	return objects, nil
}
