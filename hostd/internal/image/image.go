// Package image converts OCI images into disks, one layer at a time.
//
// A layer is downloaded and verified first. Only then is the disk below it attached to a slot of
// the storage server and mounted on the host. That disk is always the result of an earlier
// conversion: the host never mounts what a guest has written.
package image

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/image/registry"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Version is part of every converted layer's key. Raise it when a layer would give another tree
// than before, and clusters will convert their images again.
const Version = 1

// Defaults of Options' fields.
const (
	DefaultMaxLayerBytes = 64 << 30
	DefaultMaxLayerFiles = 2_000_000
)

// Options are what hostd's flags say about images. A zero field has its default.
type Options struct {
	Mirrors       []registry.Mirror
	Allowed       []registry.Allowed
	Helpers       []registry.Helper
	MaxLayerBytes int64
	MaxLayerFiles int64
}

// Converter serves hostrpc's methods for images.
type Converter struct {
	options  Options
	dataDir  string
	storage  rpc.Client
	registry *registry.Client
	logger   *slog.Logger

	turns chan struct{}
	// running maps the captures that are being made to their *progress.
	running sync.Map
}

type progress struct{ downloaded, unpacked atomic.Int64 }

// Open returns a converter, having discarded what an earlier hostd left half done. The slots are
// those that the storage server has.
func Open(ctx context.Context, o Options, dataDir string, storage rpc.Client, slots []storageapi.SlotStatus, logger *slog.Logger) (*Converter, error) {
	o.MaxLayerBytes = cmp.Or(o.MaxLayerBytes, DefaultMaxLayerBytes)
	o.MaxLayerFiles = cmp.Or(o.MaxLayerFiles, DefaultMaxLayerFiles)
	c := &Converter{
		options: o, dataDir: dataDir, storage: storage, registry: registry.New(o.Mirrors, o.Allowed, logger).WithHelpers(o.Helpers), logger: logger,
		turns: make(chan struct{}, max(4, runtime.NumCPU()/2)),
	}
	for _, s := range slots {
		if isOwnSlot(s.Name) {
			c.removeSlot(ctx, s.Slot)
		}
	}
	if err := os.RemoveAll(c.scratchDir()); err != nil {
		return nil, err
	}
	return c, os.Mkdir(c.scratchDir(), 0o700)
}

func (c *Converter) scratchDir() string { return filepath.Join(c.dataDir, "images") }

// Handle serves the methods on mux.
func (c *Converter) Handle(mux *http.ServeMux) {
	hostrpc.ResolveImage.Handle(mux, c.Resolve)
	hostrpc.ConvertLayer.Handle(mux, c.Convert)
	hostrpc.VerifyLayer.Handle(mux, c.Verify)
	hostrpc.ConfigureImage.Handle(mux, c.Configure)
	hostrpc.LinkImage.Handle(mux, c.Link)
	hostrpc.InspectConversion.Handle(mux, c.inspect)
}

// Resolve implements hostrpc.ResolveImage.
func (c *Converter) Resolve(ctx context.Context, req hostrpc.ResolveRequest) (hostrpc.Image, error) {
	if req.Ref == hostrpc.Scratch {
		return hostrpc.Image{Converter: Version}, nil
	}
	img, err := c.registry.Resolve(ctx, req.ImageSource, req.Manifests...)
	if err != nil {
		return img, err
	}
	for i, l := range img.Layers {
		if l.Bytes > c.options.MaxLayerBytes {
			return img, fmt.Errorf("layer %d: %w", i+1, c.tooLarge())
		}
	}
	img.Converter = Version
	return img, nil
}

// LoginFor returns what the storage server logs in with, given the team's stored login.
func (c *Converter) LoginFor(ctx context.Context, ref hostrpc.LoginRef, stored hostrpc.RegistryLogin) (hostrpc.RegistryLogin, error) {
	return c.registry.LoginFor(ctx, ref, stored)
}

// Verify implements hostrpc.VerifyLayer.
func (c *Converter) Verify(ctx context.Context, src hostrpc.LayerSource) (rpc.Empty, error) {
	done, err := c.takeTurn(ctx)
	if err != nil {
		return rpc.Empty{}, err
	}
	defer done()
	_, err = c.download(ctx, src, nil, new(progress))
	return rpc.Empty{}, err
}

// Convert implements hostrpc.ConvertLayer.
func (c *Converter) Convert(ctx context.Context, req hostrpc.ConvertRequest) (hostrpc.ConvertResult, error) {
	if req.Converter != Version {
		return hostrpc.ConvertResult{}, rpc.Errorf(rpc.Unavailable, "the host changed its release during the conversion")
	}
	done, err := c.takeTurn(ctx)
	if err != nil {
		return hostrpc.ConvertResult{}, err
	}
	defer done()
	var made diskMeta
	if req.Parent == "" {
		made, err = c.makeEmpty(ctx, req.Capture)
	} else {
		made, err = c.addLayer(ctx, req)
	}
	if err != nil {
		return hostrpc.ConvertResult{}, err
	}
	return c.finish(ctx, req.Capture, made)
}

// Configure implements hostrpc.ConfigureImage.
func (c *Converter) Configure(ctx context.Context, req hostrpc.ConfigureImageRequest) (hostrpc.ConvertResult, error) {
	meta, err := c.describe(ctx, req.Parent)
	if err != nil {
		return hostrpc.ConvertResult{}, err
	}
	// Dropping the usage marks the disk as one that must not be mounted for further conversion, like a guest's capture.
	meta.Usage = nil
	meta.Defaults = agentapi.Defaults{User: req.Config.User, Workdir: req.Config.Workdir, Env: req.Config.Env, Command: req.Config.Command()}
	if err := c.derive(ctx, req.Parent, req.Capture, &meta, func(string) error { return nil }); err != nil {
		return hostrpc.ConvertResult{}, err
	}
	return c.finish(ctx, req.Capture, meta)
}

func (c *Converter) finish(ctx context.Context, capture string, meta diskMeta) (hostrpc.ConvertResult, error) {
	_, err := hostrpc.WaitDurable.Call(ctx, c.storage, hostrpc.CaptureRef{Capture: capture})
	return hostrpc.ConvertResult{DiskMiB: meta.Machine.DiskMiB}, storageError(err)
}

func (c *Converter) inspect(_ context.Context, ref hostrpc.CaptureRef) (hostrpc.ConversionStatus, error) {
	found, _ := c.running.Load(ref.Capture)
	p, ok := found.(*progress)
	if !ok {
		return hostrpc.ConversionStatus{}, rpc.Errorf(rpc.NotFound, "no conversion makes capture %s", ref.Capture)
	}
	return hostrpc.ConversionStatus{Downloaded: p.downloaded.Load(), Unpacked: p.unpacked.Load()}, nil
}

func (c *Converter) takeTurn(ctx context.Context) (done func(), err error) {
	select {
	case c.turns <- struct{}{}:
		return func() { <-c.turns }, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// diskMeta is the Meta of a converted disk's capture.
type diskMeta struct {
	microvm.Meta
	// Usage is set only on the results of Convert.
	Usage *usage `json:"image_usage,omitempty"`
}

func (m diskMeta) encode() json.RawMessage {
	_ = json.Unmarshal(m.Encode(), &m.Meta) // sets the version
	raw, _ := json.Marshal(m)               // no field can fail
	return raw
}

// describe returns the Meta of a result of Convert.
func (c *Converter) describe(ctx context.Context, capture string) (meta diskMeta, err error) {
	d, err := storageapi.Describe.Call(ctx, c.storage, hostrpc.CaptureRef{Capture: capture})
	if err != nil {
		return meta, storageError(err)
	}
	if err := json.Unmarshal(d.Meta, &meta); err != nil || meta.Usage == nil {
		return meta, fmt.Errorf("capture %s is not a converted layer, so the host will not mount it", capture)
	}
	return meta, nil
}
