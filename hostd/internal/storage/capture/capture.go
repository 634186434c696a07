package capture

import (
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const parallelReads = 64

// Part is one drive, the memory or the device state of an open capture. The zero Part is absent.
type Part struct {
	Stack *layered.Stack
	Bytes int64
	// ReadOnly marks a drive that no VM may write.
	ReadOnly bool
}

func (p Part) chain() Chain {
	if p.Stack == nil {
		return Chain{}
	}
	c := Chain{Bytes: p.Bytes, Shared: p.Stack.Shared(), ReadOnly: p.ReadOnly, Layers: make([]layer.ID, len(p.Stack.Layers()))}
	for i, l := range p.Stack.Layers() {
		c.Layers[i] = l.ID()
	}
	return c
}

// Capture is an open capture, ready to read. It has a reference to the stack of each part.
type Capture struct {
	Drives        []Part
	Memory, State Part
}

func (c *Capture) stacks() []*layered.Stack {
	var stacks []*layered.Stack
	for _, p := range append(slices.Clip(c.Drives), c.Memory, c.State) {
		if p.Stack != nil {
			stacks = append(stacks, p.Stack)
		}
	}
	return stacks
}

// Retain adds a reference to each stack, and returns c.
func (c *Capture) Retain() *Capture {
	for _, s := range c.stacks() {
		s.Retain()
	}
	return c
}

// Release gives up a reference to each stack.
func (c *Capture) Release() {
	for _, s := range c.stacks() {
		s.Release()
	}
}

// openLayers returns a reference to each layer, or to none.
func (mgr *Manager) openLayers(ctx context.Context, ids []layer.ID) ([]*layer.Layer, error) {
	layers := make([]*layer.Layer, len(ids))
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelReads)
	for i, id := range ids {
		g.Go(func() (err error) {
			layers[i], err = mgr.lib.Open(ctx, id)
			return err
		})
	}
	if err := g.Wait(); err != nil {
		mgr.lib.Release(slices.DeleteFunc(layers, func(l *layer.Layer) bool { return l == nil })...)
		return nil, err
	}
	return layers, nil
}

// assemble opens a manifest's layers and builds their merged indexes.
func (mgr *Manager) assemble(ctx context.Context, m *Manifest) (*Capture, error) {
	layers, err := mgr.openLayers(ctx, layersOf(m.chains()...))
	if err != nil {
		return nil, fmt.Errorf("open capture %s: %w", m.ID, err)
	}
	defer mgr.lib.Release(layers...)
	parts := make([]Part, len(m.Drives)+2)
	c := &Capture{Drives: parts[:len(m.Drives)]}
	rest := layers
	for i, chain := range m.chains() {
		own := rest[:len(chain.Layers)]
		rest = rest[len(own):]
		for _, l := range own {
			if e := l.Extents(); len(e) > 0 && int64(e[len(e)-1].End()-1)*layer.BlockBytes >= chain.Bytes {
				err = rpc.Errorf(rpc.Damaged, "layer %s reaches past the end of its drive or memory in capture %s", l.ID(), m.ID)
			}
		}
		if i < len(m.Drives) || m.Memory.Bytes > 0 {
			parts[i] = Part{Stack: mgr.pool.NewStack(own, chain.Shared), Bytes: chain.Bytes, ReadOnly: chain.ReadOnly}
		}
	}
	c.Memory, c.State = parts[len(m.Drives)], parts[len(m.Drives)+1]
	if err != nil {
		c.Release()
		return nil, err
	}
	return c, nil
}
