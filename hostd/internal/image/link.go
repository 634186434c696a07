package image

import (
	"context"
	"errors"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Link implements hostrpc.LinkImage. The result has no usage, so the host never mounts it.
func (c *Converter) Link(ctx context.Context, req hostrpc.LinkRequest) (result hostrpc.ConvertResult, err error) {
	done, err := c.takeTurn(ctx)
	if err != nil {
		return result, err
	}
	defer done()
	// Link first, and add the metadata afterwards: it holds the disk's size, which only opening the layers reveals.
	bare := storageapi.NewScratchID()
	defer func() {
		if _, err := hostrpc.Forget.Call(context.WithoutCancel(ctx), c.storage, hostrpc.CaptureList{Captures: []string{bare}}); err != nil {
			c.logger.Warn("cannot discard a scratch capture", "capture", bare, "error", err)
		}
	}()
	if _, err := storageapi.Link.Call(ctx, c.storage, storageapi.LinkRequest{Capture: bare, Image: req.Image}); errors.As(err, new(*rpc.Error)) {
		return result, err // a verdict on the image
	} else if err != nil {
		return result, storageError(err)
	}
	disk, err := storageapi.Describe.Call(ctx, c.storage, hostrpc.CaptureRef{Capture: bare})
	if err != nil {
		return result, storageError(err)
	}
	var meta diskMeta
	meta.Machine.DiskMiB = int(disk.DiskBytes >> 20)
	meta.Defaults = agentapi.Defaults{User: req.Config.User, Workdir: req.Config.Workdir, Env: req.Config.Env, Command: req.Config.Command()}
	if _, err := storageapi.Compose.Call(ctx, c.storage, storageapi.ComposeRequest{Capture: req.Capture, From: bare, Meta: meta.encode()}); err != nil {
		return result, storageError(err)
	}
	return c.finish(ctx, req.Capture, meta)
}
