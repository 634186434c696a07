package capture

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// probeTime bounds the small read that tells whether the store is there.
const probeTime = 20 * time.Second

// ErrLost means that drives no longer hold what was written to them.
var ErrLost = errors.New("written data is lost")

// NewPin returns a pin for drives that start from no capture.
func (mgr *Manager) NewPin() *Pin {
	pin := &Pin{manager: mgr}
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	mgr.pins[pin] = true
	return pin
}

// Offload is written data on its way to the store, which no capture need refer to.
type Offload struct {
	manager *Manager
	layers  []*layer.Layer // references
}

// BeginOffload turns what has been written to drives into layers, and pins them, so that no collection deletes them
// once they are in the store. If earlier layers are still to be uploaded, it takes only those.
//
// The drives must be all that the pin is for. They must not be between the seal and the commit of a capture, which would
// then get later writes. Call Run next.
func (p *Pin) BeginOffload(drives []*layered.File) *Offload {
	o := &Offload{manager: p.manager}
	backlog := slices.ContainsFunc(drives, func(f *layered.File) bool {
		all, unfrozen := f.LocalBytes()
		return all > unfrozen
	})
	var chains []Chain
	for _, f := range drives {
		if !backlog {
			f.Seal()
		}
		stack := f.Freeze(false)
		for _, l := range stack.Layers() {
			if f.OwnsLocal(l) {
				o.manager.lib.Retain(l)
				o.layers = append(o.layers, l)
			}
		}
		chains = append(chains, Part{Stack: stack, Bytes: f.Size()}.chain())
		stack.Release()
	}
	o.manager.mu.Lock()
	defer o.manager.mu.Unlock()
	p.drives = chains
	o.manager.collection.notePin(p)
	return o
}

// Run makes one attempt to upload the layers, and returns the bytes that have left the host's disk. Only ErrLost is final.
func (o *Offload) Run(ctx context.Context) (bytes int64, _ error) {
	mgr := o.manager
	defer mgr.lib.Release(o.layers...)
	probe, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	if err := mgr.cfg.Store.CheckOwner(probe, mgr.cfg.Cluster); err != nil {
		return 0, fmt.Errorf("check the store's owner record: %w", err)
	}
	defer mgr.cfg.Pacer.Hurry()() // writers will wait if this falls behind
	for _, l := range o.layers {
		if err := l.Offload(ctx); errors.Is(err, rpc.Damaged) {
			return bytes, fmt.Errorf("%w: %w", ErrLost, err)
		} else if err != nil {
			return bytes, err
		}
		bytes += int64(l.DataBlocks()) * layer.BlockBytes
	}
	return bytes, nil
}
