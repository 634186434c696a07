package capture

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// An upload mostly waits for the store. The library bounds the packs that all of them have in memory.
var (
	parallelUploads = max(16, runtime.GOMAXPROCS(0))  // captures
	parallelLayers  = max(4, runtime.GOMAXPROCS(0)/8) // of each
)

const (
	// uploadDelay leaves the CPUs and the disk to the rest of the call that made a capture, unless
	// someone waits for the upload.
	uploadDelay = 100 * time.Millisecond
	// syncAfter is when a capture that is still not in the store is synced to this host's disk.
	// Most are uploaded sooner, and their files never need to reach the disk.
	syncAfter = 5 * time.Second
)

// stall is the last failure of an upload. It counts as current until the store takes another byte.
type stall struct {
	err      error
	uploaded int64
}

func (mgr *Manager) startUpload(h *hold) {
	ctx, cancel := context.WithCancel(mgr.ctx)
	delay, hurry := context.WithTimeout(ctx, uploadDelay)
	h.cancel, h.hurry, h.done = cancel, hurry, make(chan struct{})
	mgr.work.Go(func() {
		defer cancel()
		var syncer sync.WaitGroup
		syncer.Go(func() {
			select {
			case <-time.After(syncAfter):
				mgr.sync(h)
			case <-h.done:
			}
		})
		<-delay.Done()
		h.err = mgr.upload(ctx, h)
		close(h.done)
		syncer.Wait()
		if h.err != nil {
			if ctx.Err() == nil {
				mgr.cfg.Logger.Error("A capture can never be uploaded", "capture", h.id, "error", h.err)
			}
			<-ctx.Done()
			if mgr.holds(h) { // the server is stopping, and the next one needs the files
				mgr.sync(h)
				return
			}
		}
		mgr.lib.Release(h.local...)
		h.local, h.encoded = nil, nil
	})
}

func (mgr *Manager) holds(h *hold) bool {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	return mgr.held[h.id] == h
}

// sync makes a capture that is not in the store survive a power loss.
func (mgr *Manager) sync(h *hold) {
	var err error
	for _, l := range h.local {
		err = errors.Join(err, l.Sync())
	}
	err = errors.Join(err, store.Sync(mgr.path(h.id, pendingSuffix)), store.Sync(mgr.dir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // uploaded or forgotten meanwhile
		mgr.cfg.Logger.Warn("Cannot sync a capture to this host's disk", "capture", h.id, "error", err)
	}
}

// upload tries until the capture is durable, or is found damaged, or ctx ends.
func (mgr *Manager) upload(ctx context.Context, h *hold) error {
	select {
	case mgr.uploads <- struct{}{}:
		defer func() { <-mgr.uploads }()
	case <-ctx.Done():
		return ctx.Err()
	}
	var backoff store.Backoff
	for err := mgr.uploadOnce(ctx, h); err != nil; {
		if ctx.Err() != nil || errors.Is(err, rpc.Damaged) {
			return fmt.Errorf("upload capture %s: %w", h.id, err)
		}
		now := &stall{err: err, uploaded: mgr.cfg.Store.UploadedBytes()}
		if last := mgr.stall.Swap(now); last == nil || last.uploaded != now.uploaded {
			mgr.cfg.Logger.Warn("An upload failed, and will be retried", "capture", h.id, "error", err)
		}
		if err := backoff.Wait(ctx); err != nil {
			return err
		}
		// Check with a small read that the store is back, before compressing the data again.
		if err = mgr.cfg.Store.CheckOwner(ctx, mgr.cfg.Cluster); err != nil {
			err = rpc.Errorf(rpc.Unavailable, "check the store's owner record: %v", err)
		} else {
			err = mgr.uploadOnce(ctx, h)
		}
	}
	return nil
}

func (mgr *Manager) uploadOnce(ctx context.Context, h *hold) error {
	if h.manifest == nil { // all is well if it had been uploaded
		if _, err := mgr.fetchManifest(ctx, h.id); err != nil {
			return fmt.Errorf("its manifest on this host is damaged, and: %w", err)
		}
		return mgr.markDurable(h)
	}
	if h.recovered { // a layer that is not here was either uploaded or lost
		layers, err := mgr.openLayers(ctx, h.layerIDs())
		if err != nil {
			return err
		}
		mgr.lib.Release(layers...)
	}
	g, layerCtx := errgroup.WithContext(ctx)
	g.SetLimit(parallelLayers)
	for _, l := range h.local {
		g.Go(func() error { return l.Upload(layerCtx) })
	}
	if err := g.Wait(); err != nil {
		return err
	}
	crashpoint.Reach("volumes-upload-layers")
	mgr.noteManifestUpload(h.manifest)
	if err := mgr.cfg.Store.Put(ctx, folder+h.id, h.encoded); err != nil {
		return err
	}
	crashpoint.Reach("volumes-upload-manifest")
	return mgr.markDurable(h)
}

func (mgr *Manager) markDurable(h *hold) error {
	mgr.mu.Lock()
	var err error
	if mgr.held[h.id] == h {
		err = os.Rename(mgr.path(h.id, pendingSuffix), mgr.path(h.id, durableSuffix))
		h.durable = err == nil || errors.Is(err, fs.ErrNotExist)
	}
	mgr.mu.Unlock()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	mgr.cfg.Changed()
	return nil
}

// WaitDurable returns once a capture is in the store. It returns rpc.Unavailable if uploads are
// failing when the outage limit has passed, rpc.Damaged if the capture's data is lost, and
// rpc.NotFound if it is neither held nor in the store.
func (mgr *Manager) WaitDurable(ctx context.Context, id string) error {
	mgr.mu.Lock()
	h := mgr.held[id]
	durable := h != nil && h.durable
	mgr.mu.Unlock()
	if durable {
		return nil
	}
	if h != nil {
		if err := mgr.awaitUpload(ctx, h); err == nil || ctx.Err() != nil || mgr.holds(h) {
			return err
		}
	}
	_, err := mgr.fetchManifest(ctx, id)
	if errors.Is(err, store.ErrNotFound) {
		return rpc.Errorf(rpc.NotFound, "capture %s is neither on this host nor in the store", id)
	}
	return err
}

// Hurry starts a held capture's upload now and at full speed, as if someone already waited for it.
func (mgr *Manager) Hurry(id string) {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	if h := mgr.held[id]; h != nil && !h.durable && mgr.ctx.Err() == nil {
		mgr.work.Go(func() { _ = mgr.awaitUpload(mgr.ctx, h) }) // WaitDurable gives the outcome
	}
}

func (mgr *Manager) awaitUpload(ctx context.Context, h *hold) error {
	h.hurry()
	defer mgr.cfg.Pacer.Hurry()()
	limit := mgr.cfg.Store.OutageLimit()
	tick := time.NewTicker(limit)
	defer tick.Stop()
	for before := mgr.cfg.Store.UploadedBytes(); ; before = mgr.cfg.Store.UploadedBytes() {
		select {
		case <-h.done:
			return h.err
		case <-ctx.Done():
			return ctx.Err()
		case <-tick.C:
		}
		if s := mgr.stall.Load(); s != nil && s.uploaded == before && before == mgr.cfg.Store.UploadedBytes() {
			return rpc.Errorf(rpc.Unavailable, "capture %s is only on its host, whose uploads have failed for %v: %v", h.id, limit, s.err)
		}
	}
}
