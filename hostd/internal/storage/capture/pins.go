package capture

import (
	"maps"
	"slices"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// collectionTime is how long the host goes on noting what it holds, for a pass that never asks.
	collectionTime = time.Hour
	// maxWrittenNames bounds the uploads that are remembered between two passes, as a number of captures and layers.
	maxWrittenNames = 1 << 18
)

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

func (n names) addTo(list *hostrpc.PinList) {
	list.Captures = slices.AppendSeq(list.Captures, maps.Keys(n.captures))
	for id := range n.layers {
		list.Layers = append(list.Layers, id.String())
	}
}

// collection is this host's part in a pass: all that it has held since the first step.
// It is guarded by Manager.mu, and is nil between passes.
type collection struct {
	id    string
	begun time.Time
	names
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

// newCollection begins with all that the host holds now. The caller holds mu.
func (mgr *Manager) newCollection(id string) *collection {
	c := &collection{id: id, begun: time.Now(), names: newNames()}
	for _, h := range mgr.held {
		c.noteHold(h)
	}
	for p := range mgr.pins {
		c.notePin(p)
	}
	return c
}

// BeginCollection serves hostrpc.BeginCollection.
func (mgr *Manager) BeginCollection(id string) {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	mgr.collection = mgr.newCollection(id)
}

// Pins serves hostrpc.Pins. It ends the pass.
func (mgr *Manager) Pins(id string) (list hostrpc.PinList, _ error) {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	if mgr.collection == nil || mgr.collection.id != id {
		return list, rpc.Errorf(rpc.NotFound, "collection %.80q is not under way on this host", id)
	}
	mgr.collection.addTo(&list)
	list.Written, mgr.written, mgr.collection = mgr.written.Written, written{}, nil
	return list, nil
}

// written is what the host has begun to upload since it last gave its pins. It is guarded by Manager.mu.
type written struct {
	hostrpc.Written
	names int
}

// admit reports whether there is room for that many more names. An audit finds what is left out.
func (w *written) admit(names int) bool {
	if w.Layers == nil {
		w.Layers, w.Captures = map[string]int{}, map[string]hostrpc.ManifestSummary{}
	}
	if w.names+names > maxWrittenNames {
		return false
	}
	w.names += names
	return true
}

func (mgr *Manager) noteLayerUpload(id layer.ID, packs int) {
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	if mgr.written.admit(1) {
		mgr.written.Layers[id.String()] = packs
	}
}

func (mgr *Manager) noteManifestUpload(m *Manifest) {
	summary := m.summary()
	mgr.mu.Lock()
	defer mgr.mu.Unlock()
	if _, noted := mgr.written.Captures[m.ID]; !noted && mgr.written.admit(1+len(summary.Layers)/len(layer.ID{})) {
		mgr.written.Captures[m.ID] = summary
	}
}
