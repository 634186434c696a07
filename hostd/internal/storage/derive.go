package storage

import (
	"context"
	"errors"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func link(ctx context.Context, st *storage, req storageapi.LinkRequest) error {
	if err := capture.CheckID(req.Capture); err != nil {
		return err
	}
	l, bytes, err := st.registries.Link(ctx, st.Library(), req.Image)
	if err != nil {
		return err
	}
	defer st.Library().Release(l)
	if err := ctx.Err(); err != nil {
		return err // nobody would forget the capture
	}
	stack := st.Pool().NewStack([]*layer.Layer{l}, 1)
	defer stack.Release()
	mib := max((bytes+1<<20-1)>>20, hostrpc.BaseDiskMiB)
	return st.Commit(req.Capture, &capture.Capture{Drives: []capture.Part{{Stack: stack, Bytes: mib << 20}}}, nil, nil)
}

func compose(ctx context.Context, st *storage, req storageapi.ComposeRequest) error {
	if err := errors.Join(capture.CheckID(req.Capture), capture.CheckID(req.From), capture.CheckMeta(req.Meta)); err != nil {
		return err
	}
	// Each source stays pinned until the result is held.
	from, pin, err := st.Attach(ctx, req.From, true)
	if err != nil {
		return err
	}
	defer pin.Close()
	defer from.Release()
	empty := st.Pool().NewStack(nil, 0)
	defer empty.Release()
	drives := append([]capture.Part(nil), from.Drives...)
	for _, d := range req.Drives {
		if d.Index < 1 || d.Index >= storageapi.Drives {
			return rpc.Errorf(rpc.Invalid, "drive %d is not one of the spare ones, 1 to %d", d.Index, storageapi.Drives-1)
		}
		if err := capture.CheckID(d.Capture); err != nil {
			return err
		}
		source, pin, err := st.Attach(ctx, d.Capture, true)
		if err != nil {
			return err
		}
		defer pin.Close()
		defer source.Release()
		for len(drives) <= d.Index {
			drives = append(drives, capture.Part{Stack: empty, Bytes: layer.BlockBytes})
		}
		drives[d.Index] = source.Drives[0]
		drives[d.Index].ReadOnly = d.ReadOnly
	}
	return st.Commit(req.Capture, &capture.Capture{Drives: drives}, req.Meta, nil)
}
