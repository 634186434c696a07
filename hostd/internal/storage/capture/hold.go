package capture

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
)

// hold is a capture that was committed here and is not forgotten.
type hold struct {
	id        string
	manifest  *Manifest // nil if a power loss has damaged it
	encoded   []byte
	recovered bool
	local     []*layer.Layer // references, which the upload gives up

	// Unset if the capture was durable at start-up:
	cancel context.CancelFunc
	hurry  context.CancelFunc // ends the upload's delay
	done   chan struct{}      // closed when the upload has ended, with err
	err    error

	durable bool // guarded by Manager.mu
}

func (h *hold) layerIDs() []layer.ID {
	if h.manifest == nil {
		return nil
	}
	return layersOf(h.manifest.chains()...)
}

// Commit records a capture so that it survives the process, and starts to upload it. It writes
// only the new layers' extents and the manifest, and syncs nothing. It takes its own references.
// If the capture comes from a slot, pin is that slot's, and moves on to the new layers.
func (mgr *Manager) Commit(id string, c *Capture, meta json.RawMessage, pin *Pin) error {
	m := &Manifest{ID: id, Memory: c.Memory.chain(), State: c.State.chain(), Meta: meta}
	for _, d := range c.Drives {
		m.Drives = append(m.Drives, d.chain())
	}
	encoded, err := m.encode()
	if err != nil {
		return err
	}
	h := &hold{id: id, manifest: m, encoded: encoded}
	for _, s := range c.stacks() {
		for _, l := range s.Layers() {
			if !l.Stored() {
				h.local = append(h.local, l)
			}
		}
	}
	if err := mgr.reserve(id); err != nil {
		return err
	}
	if err = mgr.save(h); err != nil {
		err = fmt.Errorf("commit capture %s: %w", id, err)
	}

	mgr.mu.Lock()
	delete(mgr.committing, id)
	if err == nil {
		mgr.held[id] = h
		mgr.lib.Retain(h.local...)
		mgr.collection.noteHold(h)
		if pin != nil {
			pin.advance(m)
			mgr.collection.notePin(pin)
		}
		mgr.keepLoaded(id, &loadedCapture{manifest: m, capture: c.Retain()})
		mgr.startUpload(h)
	}
	mgr.mu.Unlock()
	if err == nil {
		mgr.cfg.Changed()
	}
	return err
}

func (mgr *Manager) reserve(id string) error {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	if lc := mgr.loaded[id]; mgr.held[id] != nil || mgr.committing[id] || mgr.condemned[id] || lc != nil && lc.manifest != nil {
		return rpc.Errorf(rpc.Conflict, "capture ID %s has been used", id)
	}
	mgr.committing[id] = true
	return nil
}

func (mgr *Manager) save(h *hold) error {
	crashpoint.Reach("volumes-commit-start")
	for _, l := range h.local {
		if err := l.Save(); err != nil {
			return err
		}
	}
	crashpoint.Reach("volumes-commit-layers")
	partial := mgr.path(h.id, partialSuffix)
	err := os.WriteFile(partial, h.encoded, 0o600)
	if err == nil {
		crashpoint.Reach("volumes-commit-partial")
		err = os.Rename(partial, mgr.path(h.id, pendingSuffix))
	}
	if err != nil {
		_ = os.Remove(partial)
		return err
	}
	crashpoint.Reach("volumes-commit-done")
	return nil
}

// Forget ends the hold on a capture, if there is one. An upload that is under way is abandoned,
// and the capture is then gone, but for the layers that others use.
func (mgr *Manager) Forget(ctx context.Context, id string) error {
	mgr.mu.Lock()
	h := mgr.held[id]
	if h == nil {
		mgr.mu.Unlock()
		return nil
	}
	suffix := pendingSuffix
	if h.durable {
		suffix = durableSuffix
	}
	if err := os.Remove(mgr.path(id, suffix)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		mgr.mu.Unlock()
		return fmt.Errorf("forget capture %s: %w", id, err)
	}
	crashpoint.Reach("volumes-forget")
	delete(mgr.held, id)
	if !h.durable {
		mgr.unload(id)
	}
	mgr.mu.Unlock()
	mgr.cfg.Changed()
	if h.cancel == nil {
		return nil
	}
	h.cancel()
	select { // so that the next collection sees all that the upload wrote
	case <-h.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
