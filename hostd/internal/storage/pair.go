package storage

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// maxDifferingRuns bounds a reply of Pair. Runs that lie close together are joined until they fit.
const maxDifferingRuns = 1 << 16

func pair(ctx context.Context, st *storage, req storageapi.PairRequest) (reply storageapi.PairReply, _ error) {
	if err := errors.Join(capture.CheckID(req.Capture), capture.CheckID(req.Before.Capture), capture.CheckID(req.After.Capture), capture.CheckMeta(req.Meta)); err != nil {
		return reply, err
	}
	var drives []capture.Part
	for _, d := range []storageapi.DriveOf{{Capture: req.After.Capture, Template: true}, req.Before, req.After} {
		// Each source stays pinned until the result is held.
		source, pin, err := st.Attach(ctx, d.Capture, true)
		if err != nil {
			return reply, err
		}
		defer pin.Close()
		defer source.Release()
		if d.Index < 0 || d.Index >= len(source.Drives) {
			return reply, rpc.Errorf(rpc.Invalid, "capture %s has no drive %d", d.Capture, d.Index)
		}
		// Every drive is writable, so that the guest can replay its journal. Those writes end with the guest.
		part := capture.Part{Stack: source.Drives[d.Index].Stack, Bytes: source.Drives[d.Index].Bytes}
		if shared := part.Stack.Shared(); d.Template {
			part.Stack = st.Pool().NewStack(part.Stack.Layers()[:shared], shared)
			defer part.Stack.Release()
		}
		drives = append(drives, part)
	}
	reply.MayDiffer = joinExtents(unsharedExtents(drives[1].Stack.Layers(), drives[2].Stack.Layers()), maxDifferingRuns)
	return reply, st.Commit(req.Capture, &capture.Capture{Drives: drives}, req.Meta, nil)
}

// unsharedExtents returns the extents of the layers above those with which both chains begin.
func unsharedExtents(a, b []*layer.Layer) (extents []layer.Extent) {
	for len(a) > 0 && len(b) > 0 && a[0].ID() == b[0].ID() {
		a, b = a[1:], b[1:]
	}
	for _, l := range slices.Concat(a, b) {
		extents = append(extents, l.Extents()...)
	}
	return extents
}

// joinExtents returns at most that many runs, in order, that cover the extents.
func joinExtents(extents []layer.Extent, most int) [][2]uint32 {
	slices.SortFunc(extents, func(a, b layer.Extent) int { return cmp.Compare(a.Block, b.Block) })
	for gap := int64(0); ; gap = 4*gap + 4 {
		var runs [][2]uint32
		var end uint32
		for _, e := range extents {
			if len(runs) == 0 || int64(e.Block) > int64(end)+gap {
				runs = append(runs, [2]uint32{e.Block})
			}
			last := &runs[len(runs)-1]
			end = max(end, e.End())
			last[1] = end - last[0]
		}
		if len(runs) <= most {
			return runs
		}
	}
}
