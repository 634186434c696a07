package capture

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// collectionTime is how long a collection may take from its first step to its last.
const collectionTime = 6 * time.Hour

// Pin keeps what one slot reads, and what its next capture builds on, from collection. It does not
// keep the capture that the slot started from.
type Pin struct {
	manager *Manager

	// Guarded by manager.mu:
	opening string  // the capture, until its layers are known
	mapped  []Chain // the memory and state that the VM was restored from
	drives  []Chain
	memory  Chain // as last committed
}

func (p *Pin) advance(m *Manifest) {
	if p.drives = m.Drives; m.Memory.Bytes > 0 {
		p.memory = m.Memory
	}
}

// Close ends the pin.
func (p *Pin) Close() {
	p.manager.mu.Lock()
	defer p.manager.mu.Unlock()
	delete(p.manager.pins, p)
}

// names is a set of captures and layers.
type names struct {
	captures map[string]bool
	layers   map[layer.ID]bool
}

func newNames() names { return names{captures: map[string]bool{}, layers: map[layer.ID]bool{}} }

func (n names) addLayers(chains ...Chain) {
	for _, c := range chains {
		for _, id := range c.Layers {
			n.layers[id] = true
		}
	}
}

func (n names) add(other names) {
	maps.Copy(n.captures, other.captures)
	maps.Copy(n.layers, other.layers)
}

// collection is this host's part in a collection: all that it has held since the first step.
// It is guarded by Manager.mu, and is nil between collections.
type collection struct {
	id    string
	begun time.Time
	names
	listed  bool
	listing []store.Object
}

func (c *collection) noteHold(h *hold) {
	if c == nil {
		return
	}
	if c.captures[h.id] = true; h.manifest != nil {
		c.addLayers(h.manifest.chains()...)
	}
}

func (c *collection) notePin(p *Pin) {
	if c == nil {
		return
	}
	if p.opening != "" {
		c.captures[p.opening] = true
	}
	c.addLayers(p.mapped...)
	c.addLayers(p.drives...)
	c.addLayers(p.memory)
}

// BeginCollection is the first step of a hostrpc.Collection. It ends any earlier one.
func (mgr *Manager) BeginCollection(ctx context.Context, id string, sweeper bool) error {
	c := &collection{id: id, begun: time.Now(), names: newNames()}
	mgr.mu.Lock()
	mgr.collection = c
	for _, h := range mgr.held {
		c.noteHold(h)
	}
	for p := range mgr.pins {
		c.notePin(p)
	}
	mgr.mu.Unlock()
	if !sweeper {
		return nil
	}
	if err := mgr.cfg.Store.CheckMayDelete(ctx); err != nil {
		return err
	}
	var listing []store.Object
	for _, prefix := range [...]string{folder, layer.Folder, ""} {
		objects, err := mgr.cfg.Store.List(ctx, prefix)
		if err != nil {
			return err
		}
		listing = append(listing, objects...)
	}
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	c.listed, c.listing = true, listing
	return nil
}

// current returns the collection with that ID. The caller holds mu.
func (mgr *Manager) current(id string) (*collection, error) {
	if mgr.collection == nil || mgr.collection.id != id {
		return nil, rpc.Errorf(rpc.NotFound, "collection %.80q is not under way on this host", id)
	}
	return mgr.collection, nil
}

// Pins names all that this host has held since BeginCollection.
func (mgr *Manager) Pins(id string) (hostrpc.PinList, error) {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	c, err := mgr.current(id)
	if err != nil {
		return hostrpc.PinList{}, err
	}
	list := hostrpc.PinList{Captures: slices.Collect(maps.Keys(c.captures))}
	for id := range c.layers {
		list.Layers = append(list.Layers, id.String())
	}
	return list, nil
}
