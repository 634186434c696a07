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

// NewPin returns a pin for volumes that start from no capture.
func (k *Keeper) NewPin() *Pin {
	pin := &Pin{keeper: k}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.pins[pin] = true
	return pin
}

// Offload is written data on its way to the store, which no capture need refer to.
type Offload struct {
	keeper *Keeper
	layers []*layer.Layer // references
}

// BeginOffload turns what has been written to drives into layers, and pins them, so that no collection deletes them
// once they are in the store. If earlier layers are still to be uploaded, it takes only those.
//
// The drives must be all that the pin is for. They must not be between the seal and the commit of a capture, which would
// then get later writes. Call Run next.
func (p *Pin) BeginOffload(drives []*layered.Volume) *Offload {
	o := &Offload{keeper: p.keeper}
	backlog := slices.ContainsFunc(drives, func(v *layered.Volume) bool {
		all, unfrozen := v.LocalBytes()
		return all > unfrozen
	})
	var chains []Chain
	for _, v := range drives {
		if !backlog {
			v.Seal()
		}
		stack := v.Freeze(false)
		for _, l := range stack.Layers() {
			if v.OwnsLocal(l) {
				o.keeper.lib.Retain(l)
				o.layers = append(o.layers, l)
			}
		}
		chains = append(chains, Part{Stack: stack, Bytes: v.Size()}.chain())
		stack.Release()
	}
	o.keeper.mu.Lock()
	defer o.keeper.mu.Unlock()
	p.drives = chains
	o.keeper.collection.notePin(p)
	return o
}

// Run makes one attempt to upload the layers, and returns the bytes that have left the host's disk. Only ErrLost is final.
func (o *Offload) Run(ctx context.Context) (bytes int64, _ error) {
	k := o.keeper
	defer k.lib.Release(o.layers...)
	probe, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	if err := k.cfg.Store.CheckOwner(probe, k.cfg.Cluster); err != nil {
		return 0, fmt.Errorf("check the store's owner record: %w", err)
	}
	defer k.cfg.Pacer.Hurry()() // writers will wait if this falls behind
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
