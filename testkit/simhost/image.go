package simhost

import (
	"net/http"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Published is an image in a simulated registry. Converting a layer appends its diff ID to the disk.
type Published struct {
	hostrpc.Image
	// Login, if set, is the only one that reaches it.
	Login hostrpc.RegistryLogin
	// Forged makes the registry claim blobs that it cannot send.
	Forged bool
	// OnResolve, if set, is shown each request for it.
	OnResolve func(hostrpc.ResolveRequest)
}

// Publish makes the full spelling of a reference resolve, for all the store's hosts.
func (s *Store) Publish(ref string, p Published) { s.registry.Store(ref, p) }

// converter is the part of a host that pulls images.
type converter struct{ host *Host }

func (c converter) lookUp(src hostrpc.ImageSource) (Published, error) {
	found, _ := c.host.cfg.Store.registry.Load(src.Ref)
	switch p, ok := found.(Published); {
	case !ok && src.Ref != hostrpc.Scratch:
		return p, rpc.Errorf(rpc.NotFound, "not found")
	case p.Login != hostrpc.RegistryLogin{} && p.Login != src.Login:
		return p, rpc.Errorf(rpc.Denied, "login refused")
	default:
		return p, nil
	}
}

func (c converter) download(src hostrpc.LayerSource) (none rpc.Empty, _ error) {
	p, err := c.lookUp(src.ImageSource)
	if err == nil && p.Forged {
		err = rpc.Errorf(rpc.Invalid, "wrong digest")
	}
	return none, err
}

func (c converter) derive(parent, capture, suffix string) (result hostrpc.ConvertResult, err error) {
	img := image{disk: "image", diskOnly: true}
	if parent != "" {
		if img, err = c.host.open(parent); err != nil {
			return result, err
		}
		img.disk += suffix
	}
	c.host.publish(capture, img)
	return hostrpc.ConvertResult{DiskMiB: hostrpc.BaseDiskMiB}, nil
}

func (c converter) handle(mux *http.ServeMux) {
	locked(c.host, mux, hostrpc.ResolveImage, func(req hostrpc.ResolveRequest) (hostrpc.Image, error) {
		p, err := c.lookUp(req.ImageSource)
		if p.OnResolve != nil {
			p.OnResolve(req)
		}
		return p.Image, err
	})
	locked(c.host, mux, hostrpc.VerifyLayer, c.download)
	locked(c.host, mux, hostrpc.ConvertLayer, func(req hostrpc.ConvertRequest) (hostrpc.ConvertResult, error) {
		if _, err := c.download(req.LayerSource); err != nil && req.Parent != "" {
			return hostrpc.ConvertResult{}, err
		}
		return c.derive(req.Parent, req.Capture, " "+req.Layer.DiffID)
	})
	locked(c.host, mux, hostrpc.LinkImage, func(req hostrpc.LinkRequest) (hostrpc.ConvertResult, error) {
		img := image{disk: "link of " + req.Image.Team + " to " + req.Image.Ref, diskOnly: true}
		c.host.publish(req.Capture, img)
		return hostrpc.ConvertResult{DiskMiB: 64 << 10}, nil
	})
	locked(c.host, mux, hostrpc.ConfigureImage, func(req hostrpc.ConfigureImageRequest) (hostrpc.ConvertResult, error) {
		return c.derive(req.Parent, req.Capture, "")
	})
}
