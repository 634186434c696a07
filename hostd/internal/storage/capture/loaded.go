package capture

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// A capture stays loaded for keepLoadedFor after its last use, and at most maxLoaded do.
const (
	keepLoadedFor = 10 * time.Minute
	maxLoaded     = 1024
)

// loadedCapture is what is in memory of a capture.
type loadedCapture struct {
	manifest *Manifest // nil until it is read
	capture  *Capture  // nil until it is opened
	loading  *load
	used     time.Time
}

// load is one step of opening a capture, which all who want the capture wait for.
type load struct {
	done chan struct{}
	err  error
}

// Describe returns a capture's manifest, which the caller must not change.
func (mgr *Manager) Describe(ctx context.Context, id string) (*Manifest, error) {
	var m *Manifest
	err := mgr.await(ctx, id, func(lc *loadedCapture) bool {
		m = lc.manifest
		return m != nil
	})
	return m, err
}

// Attach returns a reference to a capture, and a pin that keeps its layers from collection. If
// diskOnly is set, the pin covers only the drives.
func (mgr *Manager) Attach(ctx context.Context, id string, diskOnly bool) (*Capture, *Pin, error) {
	pin := &Pin{manager: mgr, opening: id}
	mgr.mu.Lock()
	mgr.pins[pin] = true
	mgr.collection.notePin(pin)
	mgr.mu.Unlock()
	var c *Capture
	err := mgr.await(ctx, id, func(lc *loadedCapture) bool {
		if lc.capture == nil {
			return false
		}
		c, pin.opening, pin.drives = lc.capture.Retain(), "", lc.manifest.Drives
		if !diskOnly {
			pin.mapped = []Chain{lc.manifest.Memory, lc.manifest.State}
		}
		mgr.collection.notePin(pin)
		return true
	})
	if diskOnly && errors.Is(err, rpc.Damaged) {
		c, err = mgr.attachDrives(ctx, id, pin)
	}
	if err != nil {
		pin.Close()
		return nil, nil, err
	}
	return c, pin, nil
}

// attachDrives opens the drives alone, so that a capture whose memory is damaged can boot.
func (mgr *Manager) attachDrives(ctx context.Context, id string, pin *Pin) (*Capture, error) {
	m, err := mgr.Describe(ctx, id)
	if err != nil {
		return nil, err
	}
	c, err := mgr.assemble(ctx, &Manifest{ID: id, Drives: m.Drives})
	if err != nil {
		return nil, err
	}
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	pin.opening, pin.drives = "", m.Drives
	mgr.collection.notePin(pin)
	return c, nil
}

// await loads the manifest and then the layers, until ready returns true. ready runs under mu.
func (mgr *Manager) await(ctx context.Context, id string, ready func(*loadedCapture) bool) error {
	for {
		l, err := mgr.step(id, ready)
		if l == nil {
			return err
		}
		select {
		case <-l.done:
			if l.err != nil {
				return l.err
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (mgr *Manager) step(id string, ready func(*loadedCapture) bool) (*load, error) {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	if err := mgr.ctx.Err(); err != nil {
		return nil, err
	}
	if mgr.condemned[id] {
		return nil, rpc.Errorf(rpc.Damaged, "capture %s has been deleted", id)
	}
	lc := mgr.loaded[id]
	if lc == nil {
		lc = &loadedCapture{}
		if held := mgr.held[id]; held != nil {
			lc.manifest = held.manifest
		}
		mgr.keepLoaded(id, lc)
	}
	if lc.used = time.Now(); ready(lc) {
		return nil, nil
	}
	if lc.loading == nil {
		l, m := &load{done: make(chan struct{})}, lc.manifest
		lc.loading = l
		mgr.work.Go(func() {
			defer close(l.done)
			l.err = mgr.load(id, lc, m)
		})
	}
	return lc.loading, nil
}

// load reads the manifest if m is nil, and otherwise opens it.
func (mgr *Manager) load(id string, lc *loadedCapture, m *Manifest) (err error) {
	var c *Capture
	if m != nil {
		c, err = mgr.assemble(mgr.ctx, m)
	} else if m, err = mgr.fetchManifest(mgr.ctx, id); errors.Is(err, store.ErrNotFound) {
		err = rpc.Errorf(rpc.Damaged, "capture %s is neither on this host nor in the store", id)
	}
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	switch lc.loading = nil; {
	case mgr.loaded[id] != lc: // forgotten, collected or committed meanwhile, so the waiters start again
		if c != nil {
			c.Release()
		}
		return nil
	case err != nil:
		mgr.unload(id)
	default:
		lc.manifest, lc.capture = m, c
	}
	return err
}

func (mgr *Manager) fetchManifest(ctx context.Context, id string) (m *Manifest, err error) {
	err = mgr.cfg.Store.Retry(ctx, func(ctx context.Context) error {
		data, err := mgr.cfg.Store.Get(ctx, folder+id, maxManifestBytes)
		if err == nil {
			m, err = decodeManifest(id, data)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("capture %s: %w", id, err)
	}
	return m, nil
}

// keepLoaded keeps a capture in memory, and unloads the least recently used if there are too many. The caller holds mu.
func (mgr *Manager) keepLoaded(id string, lc *loadedCapture) {
	mgr.unload(id)
	if lc.used = time.Now(); len(mgr.loaded) >= maxLoaded {
		oldest, used := "", lc.used
		for id, lc := range mgr.loaded {
			if lc.loading == nil && lc.used.Before(used) {
				oldest, used = id, lc.used
			}
		}
		mgr.unload(oldest)
	}
	mgr.loaded[id] = lc
}

// unload drops a capture from memory. The caller holds mu.
func (mgr *Manager) unload(id string) {
	if lc := mgr.loaded[id]; lc != nil && lc.capture != nil {
		lc.capture.Release()
	}
	delete(mgr.loaded, id)
}

// expire unloads idle captures and drops an abandoned collection or ledger, until Close.
func (mgr *Manager) expire() {
	for await.Sleep(mgr.ctx, time.Minute) {
		mgr.mu.Lock()
		for id, lc := range mgr.loaded {
			if lc.loading == nil && time.Since(lc.used) > keepLoadedFor {
				mgr.unload(id)
			}
		}
		maps.DeleteFunc(mgr.workingSets, func(_ layer.ID, w *WorkingSet) bool { return time.Since(w.used) > keepLoadedFor })
		if mgr.collection != nil && time.Since(mgr.collection.begun) > collectionTime {
			mgr.collection = nil
		}
		mgr.mu.Unlock()
		mgr.Sweeper.CloseIfIdle(keepLedgerFor)
	}
}
