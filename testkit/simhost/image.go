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

func (h *Host) lookUp(src hostrpc.ImageSource) (Published, error) {
	found, _ := h.cfg.Store.registry.Load(src.Ref)
	switch p, ok := found.(Published); {
	case !ok && src.Ref != hostrpc.Scratch:
		return p, rpc.Errorf(rpc.NotFound, "not found")
	case p.Login != hostrpc.RegistryLogin{} && p.Login != src.Login:
		return p, rpc.Errorf(rpc.Denied, "login refused")
	default:
		return p, nil
	}
}

func (h *Host) download(src hostrpc.LayerSource) (none rpc.Empty, _ error) {
	p, err := h.lookUp(src.ImageSource)
	if err == nil && p.Forged {
		err = rpc.Errorf(rpc.Invalid, "wrong digest")
	}
	return none, err
}

func (h *Host) derive(parent, capture, suffix string) (result hostrpc.ConvertResult, err error) {
	img := image{disk: "image", diskOnly: true}
	if parent != "" {
		if img, err = h.open(parent); err != nil {
			return result, err
		}
		img.disk += suffix
	}
	h.publish(capture, img)
	return hostrpc.ConvertResult{DiskMiB: hostrpc.BaseDiskMiB}, nil
}

func (h *Host) handleImages(mux *http.ServeMux) {
	locked(h, mux, hostrpc.ResolveImage, func(req hostrpc.ResolveRequest) (hostrpc.Image, error) {
		p, err := h.lookUp(req.ImageSource)
		if p.OnResolve != nil {
			p.OnResolve(req)
		}
		return p.Image, err
	})
	locked(h, mux, hostrpc.VerifyLayer, h.download)
	locked(h, mux, hostrpc.ConvertLayer, func(req hostrpc.ConvertRequest) (hostrpc.ConvertResult, error) {
		if _, err := h.download(req.LayerSource); err != nil && req.Parent != "" {
			return hostrpc.ConvertResult{}, err
		}
		return h.derive(req.Parent, req.Capture, " "+req.Layer.DiffID)
	})
	locked(h, mux, hostrpc.LinkImage, func(req hostrpc.LinkRequest) (hostrpc.ConvertResult, error) {
		img := image{disk: "link of " + req.Image.Team + " to " + req.Image.Ref, diskOnly: true}
		h.publish(req.Capture, img)
		return hostrpc.ConvertResult{DiskMiB: 64 << 10}, nil
	})
	locked(h, mux, hostrpc.ConfigureImage, func(req hostrpc.ConfigureImageRequest) (hostrpc.ConvertResult, error) {
		return h.derive(req.Parent, req.Capture, "")
	})
}
