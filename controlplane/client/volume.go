package client

import (
	"context"
	"net/http"
	"time"
)

// DefaultVolumeSizeMB is the size of a volume that is given none.
const DefaultVolumeSizeMB = 10 << 10

// VolumeSpec declares a persistent volume.
type VolumeSpec struct {
	Name string `json:"name"`
	// SizeMB bounds the sum of its files' sizes, and reserves nothing. Zero means DefaultVolumeSizeMB.
	SizeMB int `json:"size_mb,omitempty"`
}

// Volume is a tree of files that outlives the sandboxes that mount it.
type Volume struct {
	ID string `json:"id"`
	// Spec has its default filled in.
	Spec VolumeSpec `json:"spec"`
	// Host is the ID of the host that serves the files.
	Host string `json:"host"`
	// Token admits its holder to E2B's content API for this volume. Listings leave it out.
	Token     string    `json:"token,omitempty"`
	CreatedAt time.Time `json:"created_at"`
}

// Mount puts a volume at a path in a sandbox.
type Mount struct {
	// Volume is an ID or a name in a request, and an ID in a reply.
	Volume string `json:"volume"`
	Path   string `json:"path"`
}

// CreateVolume makes an empty volume. A name that is taken is ErrConflict.
//
// POST /warren/v1/volumes, 201.
func (c *Client) CreateVolume(ctx context.Context, spec VolumeSpec) (Volume, error) {
	return call[Volume](ctx, c, http.MethodPost, at("volumes"), spec)
}

// Volume returns one volume.
//
// GET /warren/v1/volumes/{ref}, 200.
func (c *Client) Volume(ctx context.Context, ref string) (Volume, error) {
	return call[Volume](ctx, c, http.MethodGet, at("volumes", ref), nil)
}

// Volumes returns every volume, by name.
//
// GET /warren/v1/volumes, 200 with a [Page].
func (c *Client) Volumes(ctx context.Context) ([]Volume, error) {
	return list[Volume](ctx, c, at("volumes"))
}

// UpdateVolume replaces the spec. Files and mounts stay as they are.
//
// PUT /warren/v1/volumes/{ref}, 200.
func (c *Client) UpdateVolume(ctx context.Context, ref string, spec VolumeSpec) (Volume, error) {
	return call[Volume](ctx, c, http.MethodPut, at("volumes", ref), spec)
}

// DeleteVolume deletes a volume and its files. Where it is mounted, every use of it then fails.
//
// DELETE /warren/v1/volumes/{ref}, 204.
func (c *Client) DeleteVolume(ctx context.Context, ref string) error {
	return c.do(ctx, http.MethodDelete, at("volumes", ref), nil, nil)
}
