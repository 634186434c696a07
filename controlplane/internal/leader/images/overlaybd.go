package images

import (
	"context"
	"errors"
	"fmt"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// An overlaybd image has no layers to convert: its disk is a link to its blobs. Nobody downloads
// those to check their digests, so a link serves only the team and the repository that it was made for.

// linkedContent tells the disk of an overlaybd image from others with the same settings.
func (p *pull) linkedContent(content string) string {
	if p.image.Overlaybd == nil {
		return content
	}
	return imageref.Hash(content, p.ref.Registry, p.ref.Repository, p.image.Overlaybd)
}

// makeDisk has the host make the capture that sandboxes and builds of the image start from.
func (p *pull) makeDisk(ctx context.Context, capture, topLayer string) (hostrpc.ConvertResult, error) {
	if p.image.Overlaybd == nil {
		req := hostrpc.ConfigureImageRequest{Capture: capture, Parent: topLayer, Config: p.image.Config}
		return fleet.Call(ctx, p.term.Fleet, p.host.ID, hostrpc.ConfigureImage, req)
	}
	defer p.work.GrantLogins(p.host.ID, p.team, p.links())()
	p.progress("reading the indexes of its overlaybd layers")
	image := hostrpc.LinkedImage{Ref: p.ref.At(p.image.Digest).String(), Team: p.team, Layers: p.image.Overlaybd}
	result, err := fleet.Call(ctx, p.term.Fleet, p.host.ID, hostrpc.LinkImage, hostrpc.LinkRequest{Capture: capture, Image: image, Config: p.image.Config})
	if errors.Is(err, rpc.Denied) {
		err = fmt.Errorf("%w; an overlaybd image is read while its sandboxes run, so it needs a login stored by `warren registry login`", err)
	}
	return result, err
}

// links returns the registry that the image's disk is read from, if any.
func (p *pull) links() state.Links {
	if p.image.Overlaybd == nil {
		return state.NoLinks
	}
	return state.Links(p.ref.Registry)
}
