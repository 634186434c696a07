// Package linked reads the disks of overlaybd images from their registries, for remote layers.
package linked

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/image/registry"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/overlaybd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// openTimeout bounds the reading of an image's indexes, and readTimeout one fetch of data.
	openTimeout = 10 * time.Minute
	readTimeout = 20 * time.Second

	kindOverlaybd = "overlaybd"

	ext4MagicOffset = 1024 + 0x38
	ext4Magic       = 0xef53
)

// origin is what the store keeps of a linked disk besides its extents.
type origin struct {
	Kind string `json:"kind"`
	hostrpc.LinkedImage
	// Indexes is overlaybd.Disk's Sum when the link was made.
	Indexes string `json:"indexes"`
	// Screened is false in a link from before --allow-registry. That flag does not bind it, since
	// sandboxes that have no other copy of their disks depend on its reads.
	Screened bool `json:"screened,omitempty"`
}

// Registries opens linked disks.
type Registries struct {
	Logins
	fetched atomic.Int64
}

// New returns Registries that have no login yet.
func New(logger *slog.Logger) *Registries {
	return &Registries{Logins: Logins{wanted: make(chan hostrpc.LoginRef), known: map[hostrpc.LoginRef]*answer{}, logger: logger}}
}

// FetchedBytes counts all that has been read of blobs.
func (r *Registries) FetchedBytes() int64 { return r.fetched.Load() }

// Open implements layer.Config's OpenRemote. The registry is first asked on a miss of the cache.
func (r *Registries) Open(stored []byte) (layer.Remote, error) {
	var o origin
	if err := json.Unmarshal(stored, &o); err != nil || o.Kind != kindOverlaybd || o.Indexes == "" {
		return nil, rpc.Errorf(rpc.Damaged, "its kind of origin is unknown to this release")
	}
	return r.newDisk(o)
}

// Link reads an image's indexes, and returns a reference to a layer of all its data, and its disk's size.
func (r *Registries) Link(ctx context.Context, lib *layer.Library, image hostrpc.LinkedImage) (_ *layer.Layer, bytes int64, _ error) {
	d, err := r.newDisk(origin{Kind: kindOverlaybd, LinkedImage: image, Screened: true})
	if err != nil {
		return nil, 0, err
	}
	var magic [2]byte
	blocks, err := d.open(ctx)
	if err == nil {
		err = blocks.Read(ctx, overlaybd.Span{Buffer: magic[:], Offset: ext4MagicOffset})
	}
	switch {
	case errors.Is(err, overlaybd.ErrMalformed) || errors.Is(err, overlaybd.ErrUnsupported):
		return nil, 0, fmt.Errorf("%w: %s", registry.ErrFormat, err.Error())
	case errors.Is(err, context.DeadlineExceeded):
		return nil, 0, fmt.Errorf("%w: the overlaybd indexes did not arrive within %v", registry.ErrUnavailable, openTimeout)
	case err != nil:
		return nil, 0, err
	case binary.LittleEndian.Uint16(magic[:]) != ext4Magic:
		return nil, 0, fmt.Errorf("%w: its overlaybd layers hold no ext4 file system", registry.ErrFormat)
	}
	d.Indexes = fmt.Sprintf("%x", blocks.Sum())
	stored, err := json.Marshal(d.origin)
	if err != nil {
		return nil, 0, err
	}
	return lib.NewRemote(stored, extentsOf(blocks), d), blocks.Bytes(), nil
}

// extentsOf returns every block that has a sector of data.
func extentsOf(d *overlaybd.Disk) (extents []layer.Extent) {
	for off, n := range d.Data {
		first, end := uint32(off/layer.BlockBytes), uint32((off+n+layer.BlockBytes-1)/layer.BlockBytes)
		if last := len(extents) - 1; last >= 0 && extents[last].End() >= first {
			extents[last].Count = end - extents[last].Block
		} else {
			extents = append(extents, layer.Extent{Block: first, Count: end - first})
		}
	}
	return extents
}

// disk implements layer.Remote.
type disk struct {
	origin
	blobs   []overlaybd.Blob
	opening chan struct{} // a lock, which guards opened
	opened  *overlaybd.Disk
}

func (r *Registries) newDisk(o origin) (*disk, error) {
	ref, err := imageref.Parse(o.Ref)
	if err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "%v", err)
	}
	repository := registry.NewRepository(o.Ref, r.access(hostrpc.LoginRef{Team: o.Team, Registry: ref.Registry}, o.Screened))
	d := &disk{origin: o, opening: make(chan struct{}, 1)}
	for _, blob := range o.Layers {
		d.blobs = append(d.blobs, overlaybd.Blob{Bytes: blob.Bytes, Read: func(ctx context.Context, p []byte, off int64) error {
			err := repository.ReadAt(ctx, blob, p, off)
			if err == nil {
				r.fetched.Add(int64(len(p)))
			}
			return err
		}})
	}
	return d, nil
}

func (d *disk) open(ctx context.Context) (*overlaybd.Disk, error) {
	select {
	case d.opening <- struct{}{}:
		defer func() { <-d.opening }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if d.opened != nil {
		return d.opened, nil
	}
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	blocks, err := overlaybd.Open(ctx, d.blobs)
	if err != nil {
		return nil, err
	}
	if d.Indexes != "" && d.Indexes != fmt.Sprintf("%x", blocks.Sum()) {
		return nil, fmt.Errorf("%w: its layers have changed since it was pulled", registry.ErrDigest)
	}
	d.opened = blocks
	return blocks, nil
}

func (d *disk) Read(ctx context.Context, pieces []layer.Piece) error {
	blocks, err := d.open(ctx)
	if err == nil {
		spans := make([]overlaybd.Span, len(pieces))
		for i, p := range pieces {
			spans[i] = overlaybd.Span(p)
		}
		ctx, cancel := context.WithTimeout(ctx, readTimeout)
		defer cancel()
		err = blocks.Read(ctx, spans...)
	}
	if err == nil {
		return nil
	}
	code := rpc.Unavailable
	for _, final := range [...]error{overlaybd.ErrMalformed, overlaybd.ErrUnsupported, rpc.NotFound, rpc.Denied, rpc.Invalid} {
		// A refused address is the host's setting, which can be mended, and no damage to the image.
		if errors.Is(err, final) && !errors.Is(err, registry.ErrAddress) {
			code = rpc.Damaged
		}
	}
	return rpc.Errorf(code, "overlaybd image %s: %v", d.Ref, err)
}
