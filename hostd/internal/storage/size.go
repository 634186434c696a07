package storage

import (
	"slices"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// sizer measures a slot's captures, each against the one before.
type sizer struct {
	// size and layers are those of the capture that the slot was attached to, or committed last.
	size   hostrpc.CaptureSize
	layers map[layer.ID]bool
}

// note measures the next capture. Shared layers are a template's, and do not count.
func (z *sizer) note(c *capture.Capture) {
	next := sizer{size: hostrpc.CaptureSize{Bytes: c.State.Bytes, AddedBytes: c.State.Bytes}, layers: map[layer.ID]bool{}}
	for _, p := range append(slices.Clip(c.Drives), c.Memory) {
		if p.Stack == nil {
			continue
		}
		for _, l := range p.Stack.Layers()[p.Stack.Shared():] {
			bytes := int64(l.DataBlocks()) * layer.BlockBytes
			if next.size.Bytes, next.layers[l.ID()] = next.size.Bytes+bytes, true; !z.layers[l.ID()] {
				next.size.AddedBytes += bytes
			}
		}
	}
	*z = next
}
