package storage

import (
	"context"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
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
