package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/dustin/go-humanize"

	"github.com/warren-vm/warren/hostd/internal/image/registry"
	"github.com/warren-vm/warren/hostd/internal/image/unpack"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/counting"
)

// addLayer commits the parent's disk with the layer applied, grown if the layer needs it.
func (c *Converter) addLayer(ctx context.Context, req hostrpc.ConvertRequest) (diskMeta, error) {
	meta, err := c.describe(ctx, req.Parent)
	if err != nil {
		return meta, err
	}
	p := new(progress)
	c.running.Store(req.Capture, p)
	defer c.running.Delete(req.Capture)

	blob, err := os.CreateTemp(c.scratchDir(), "blob-")
	if err != nil {
		return meta, err
	}
	defer blob.Close()
	if err := os.Remove(blob.Name()); err != nil {
		return meta, err
	}
	summary, err := c.download(ctx, req.LayerSource, blob, p)
	if err != nil {
		return meta, err
	}
	need, err := usage{Bytes: meta.Usage.Bytes + summary.Bytes, Files: meta.Usage.Files + summary.Files}.diskMiB()
	if err != nil {
		return meta, err
	}
	tooSmall := need > meta.Machine.DiskMiB
	meta.Machine.DiskMiB = max(need, meta.Machine.DiskMiB)

	err = c.derive(ctx, req.Parent, req.Capture, &meta, func(drive string) (err error) {
		if tooSmall {
			if err := grow(ctx, drive); err != nil {
				return fmt.Errorf("grow the file system to %d MiB: %w", need, err)
			}
		}
		*meta.Usage, err = withMount(drive, func(root *os.File) error {
			layer, err := unpack.Decompress(counting.Reader(io.NewSectionReader(blob, 0, req.Layer.Bytes), &p.unpacked))
			if err != nil {
				return err
			}
			defer layer.Close()
			return c.explain(unpack.Apply(ctx, root, layer))
		})
		return err
	})
	return meta, err
}

// download verifies a layer, and copies its blob into keep unless that is nil.
func (c *Converter) download(ctx context.Context, src hostrpc.LayerSource, keep *os.File, p *progress) (summary unpack.Summary, err error) {
	err = c.registry.Download(ctx, src, func(r io.Reader) error {
		p.downloaded.Store(0)
		r = counting.Reader(r, &p.downloaded)
		room := storageapi.FileRoom{Storage: c.storage}
		spool := &spool{file: keep, takeRoom: func(bytes int) error { return storageError(room.Take(ctx, bytes)) }}
		r = io.TeeReader(r, spool)
		layer, err := unpack.Decompress(r)
		if err == nil {
			defer layer.Close()
			summary, err = unpack.Scan(ctx, layer, unpack.Limits{Bytes: c.options.MaxLayerBytes, Files: c.options.MaxLayerFiles})
		}
		if spool.err != nil {
			return fmt.Errorf("keep the download on the host's disk: %w", spool.err)
		}
		return c.explain(err)
	})
	if err == nil && summary.DiffID != src.Layer.DiffID {
		err = fmt.Errorf("%w: blob %s unpacks to %s, and the image's configuration says %s", registry.ErrDigest, src.Layer.Digest, summary.DiffID, src.Layer.DiffID)
	}
	return summary, err
}

// explain gives package unpack's refusals their codes, and names the flags that raise its limits.
func (c *Converter) explain(err error) error {
	switch {
	case errors.Is(err, unpack.ErrTooLarge):
		return c.tooLarge()
	case errors.Is(err, unpack.ErrTooManyFiles):
		return rpc.Errorf(rpc.Invalid, "too many files: the limit is %d in a layer, which hostd's --max-layer-files raises", c.options.MaxLayerFiles)
	case errors.Is(err, unpack.ErrMalformed):
		return fmt.Errorf("%w: %.1000s", registry.ErrFormat, err.Error())
	}
	return err
}

func (c *Converter) tooLarge() error {
	return rpc.Errorf(rpc.Invalid, "too large: the limit is %s in a layer, which hostd's --max-layer-size raises", humanize.IBytes(uint64(c.options.MaxLayerBytes)))
}

// spool writes a file from its start, or discards the data if file is nil. It remembers a write error, which the
// decompressor would otherwise report as a malformed layer.
type spool struct {
	file     *os.File
	takeRoom func(bytes int) error
	offset   int64
	err      error
}

func (s *spool) Write(p []byte) (int, error) {
	if s.file != nil && s.err == nil {
		if s.err = s.takeRoom(len(p)); s.err == nil {
			_, s.err = s.file.WriteAt(p, s.offset)
		}
		s.offset += int64(len(p))
	}
	return len(p), s.err
}
