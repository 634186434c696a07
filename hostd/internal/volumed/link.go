package volumed

import (
	"context"

	"github.com/warren-vm/warren/hostd/internal/capture"
	"github.com/warren-vm/warren/hostd/internal/layer"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
	"github.com/warren-vm/warren/internal/hostrpc"
)

func link(ctx context.Context, st *storage, req volumeapi.LinkRequest) error {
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
