package capture

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Captures stay open in memory for hotTime after their last use, and at most maxHot do.
const (
	hotTime = 10 * time.Minute
	maxHot  = 1024
)

// hot is what is in memory of a capture.
type hot struct {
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
func (k *Keeper) Describe(ctx context.Context, id string) (*Manifest, error) {
	var m *Manifest
	err := k.await(ctx, id, func(h *hot) bool {
		m = h.manifest
		return m != nil
	})
	return m, err
}

// Attach returns a reference to a capture, and a pin that keeps its layers from collection. If
// diskOnly is set, the pin covers only the drives.
func (k *Keeper) Attach(ctx context.Context, id string, diskOnly bool) (*Capture, *Pin, error) {
	pin := &Pin{keeper: k, opening: id}
	k.mu.Lock()
	k.pins[pin] = true
	k.collection.notePin(pin)
	k.mu.Unlock()
	var c *Capture
	err := k.await(ctx, id, func(h *hot) bool {
		if h.capture == nil {
			return false
		}
		c, pin.opening, pin.drives = h.capture.Retain(), "", h.manifest.Drives
		if !diskOnly {
			pin.mapped = []Chain{h.manifest.Memory, h.manifest.State}
		}
		k.collection.notePin(pin)
		return true
	})
	if diskOnly && errors.Is(err, rpc.Damaged) {
		c, err = k.attachDrives(ctx, id, pin)
	}
	if err != nil {
		pin.Close()
		return nil, nil, err
	}
	return c, pin, nil
}

// attachDrives opens the drives alone, so that a capture whose memory is damaged can boot.
func (k *Keeper) attachDrives(ctx context.Context, id string, pin *Pin) (*Capture, error) {
	m, err := k.Describe(ctx, id)
	if err != nil {
		return nil, err
	}
	c, err := k.assemble(ctx, &Manifest{ID: id, Drives: m.Drives})
	if err != nil {
		return nil, err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	pin.opening, pin.drives = "", m.Drives
	k.collection.notePin(pin)
	return c, nil
}

// await loads more of a capture until ready, which runs under mu, is satisfied.
func (k *Keeper) await(ctx context.Context, id string, ready func(*hot) bool) error {
	for {
		l, err := k.step(id, ready)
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

func (k *Keeper) step(id string, ready func(*hot) bool) (*load, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.ctx.Err(); err != nil {
		return nil, err
	}
	if k.condemned[id] {
		return nil, rpc.Errorf(rpc.Damaged, "capture %s has been deleted", id)
	}
	h := k.hot[id]
	if h == nil {
		h = &hot{}
		if held := k.held[id]; held != nil {
			h.manifest = held.manifest
		}
		k.warm(id, h)
	}
	if h.used = time.Now(); ready(h) {
		return nil, nil
	}
	if h.loading == nil {
		l, m := &load{done: make(chan struct{})}, h.manifest
		h.loading = l
		k.work.Go(func() {
			defer close(l.done)
			l.err = k.load(id, h, m)
		})
	}
	return h.loading, nil
}

// load reads the manifest if m is nil, and otherwise opens it.
func (k *Keeper) load(id string, h *hot, m *Manifest) (err error) {
	var c *Capture
	if m != nil {
		c, err = k.assemble(k.ctx, m)
	} else if m, err = k.fetchManifest(k.ctx, id); errors.Is(err, store.ErrNotFound) {
		err = rpc.Errorf(rpc.Damaged, "capture %s is neither on this host nor in the store", id)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	switch h.loading = nil; {
	case k.hot[id] != h: // forgotten, collected or committed meanwhile, so the waiters start again
		if c != nil {
			c.Release()
		}
		return nil
	case err != nil:
		k.cool(id)
	default:
		h.manifest, h.capture = m, c
	}
	return err
}

func (k *Keeper) fetchManifest(ctx context.Context, id string) (m *Manifest, err error) {
	err = k.cfg.Store.Retry(ctx, func(ctx context.Context) error {
		data, err := k.cfg.Store.Get(ctx, folder+id, maxManifestBytes)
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

// warm keeps a capture in memory. The caller holds mu.
func (k *Keeper) warm(id string, h *hot) {
	k.cool(id)
	if h.used = time.Now(); len(k.hot) >= maxHot {
		oldest, used := "", h.used
		for id, h := range k.hot {
			if h.loading == nil && h.used.Before(used) {
				oldest, used = id, h.used
			}
		}
		k.cool(oldest)
	}
	k.hot[id] = h
}

// cool drops a capture from memory. The caller holds mu.
func (k *Keeper) cool(id string) {
	if h := k.hot[id]; h != nil && h.capture != nil {
		h.capture.Release()
	}
	delete(k.hot, id)
}

// expire lets go of idle captures and of an abandoned collection, until the keeper closes.
func (k *Keeper) expire() {
	tick := time.NewTicker(time.Minute)
	defer tick.Stop()
	for {
		select {
		case <-k.ctx.Done():
			return
		case <-tick.C:
		}
		k.mu.Lock()
		for id, h := range k.hot {
			if h.loading == nil && time.Since(h.used) > hotTime {
				k.cool(id)
			}
		}
		maps.DeleteFunc(k.workingSets, func(_ layer.ID, w *WorkingSet) bool { return time.Since(w.used) > hotTime })
		if k.collection != nil && time.Since(k.collection.begun) > collectionTime {
			k.collection = nil
		}
		k.mu.Unlock()
	}
}
