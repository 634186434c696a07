package storage

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/linux/sparse"
	"github.com/warren-vm/warren/hostd/internal/storage/capture"
	"github.com/warren-vm/warren/hostd/internal/storage/layered"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func importImage(ctx context.Context, st *storage, req storageapi.ImportRequest) error {
	if err := errors.Join(capture.CheckID(req.Capture), capture.CheckMeta(req.Meta)); err != nil {
		return err
	}
	info, err := os.Stat(req.Path)
	if err != nil {
		return rpc.Errorf(rpc.Invalid, "import an image: %v", err)
	}
	if !filepath.IsAbs(req.Path) || !info.Mode().IsRegular() {
		return rpc.Errorf(rpc.Invalid, "the image %q is not the absolute path of a regular file", req.Path)
	}
	if err := layered.CheckSize(fmt.Sprintf("the image %q", req.Path), info.Size()); err != nil {
		return err
	}
	image, err := os.Open(req.Path)
	if err != nil {
		return err
	}
	defer image.Close()
	defer uncacheLater(req.Path)
	pin := st.NewPin()
	defer pin.Close()
	stack, err := newLargeStack(ctx, st, pin, info.Size(), func(ctx context.Context, f *layered.File) error { return copySparse(ctx, f, image) })
	if err != nil {
		return fmt.Errorf("import %s: %w", req.Path, err)
	}
	defer stack.Release()
	return st.Commit(req.Capture, &capture.Capture{Drives: []capture.Part{{Stack: stack, Bytes: info.Size()}}}, req.Meta, nil)
}

// copySparse copies an image without reading its holes.
func copySparse(ctx context.Context, f *layered.File, image *os.File) error {
	buf := make([]byte, 1<<20)
	return sparse.Walk(int(image.Fd()), f.Size(), func(off, end int64, data bool) error {
		for data && off < end {
			p := buf[:min(int64(len(buf)), end-off)]
			if _, err := image.ReadAt(p, off); err != nil {
				return err
			}
			if err := errors.Join(ctx.Err(), f.WriteAt(ctx, p, off)); err != nil {
				return err
			}
			off += int64(len(p))
		}
		return nil
	})
}
