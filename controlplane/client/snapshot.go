package client

import (
	"context"
	"net/http"
	"time"
)

// Snapshot is a stored capture of a sandbox. Sandboxes start from it as from a template.
type Snapshot struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	Name string `json:"name,omitempty"`
	// Metadata is that of the sandbox. Sandboxes that start from the snapshot do not get it.
	Metadata map[string]string `json:"metadata,omitempty"`
	// SandboxID is the sandbox that was captured, which may be gone.
	SandboxID string `json:"sandbox_id"`
	// TemplateID is the template at the root of the ancestry.
	TemplateID string `json:"template_id"`
	// ParentID is the snapshot that the sandbox last started from, rolled back to or took, if any.
	ParentID string `json:"parent_id,omitempty"`
	// PolicyID is set if a policy took the snapshot, and may prune it.
	PolicyID string `json:"policy_id,omitempty"`
	// ExpiresAt is set if Warren made the snapshot when it lost the sandbox, and will delete it then.
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	CaptureID string    `json:"capture_id"`
	DiskOnly  bool      `json:"disk_only,omitempty"`
	CreatedAt time.Time `json:"created_at"`
}

// CreateSnapshotRequest is the argument of [Client.CreateSnapshot].
type CreateSnapshotRequest struct {
	// Name is optional.
	Name string `json:"name,omitempty"`
	// DiskOnly keeps no memory, so that sandboxes boot from the snapshot.
	DiskOnly bool `json:"disk_only,omitempty"`
}

// CreateSnapshot captures a sandbox and leaves it running. It returns once the capture is in the
// store.
//
// POST /warren/v1/sandboxes/{id}/snapshots, 201.
func (c *Client) CreateSnapshot(ctx context.Context, sandboxID string, req CreateSnapshotRequest) (Snapshot, error) {
	return call[Snapshot](ctx, c, http.MethodPost, at("sandboxes", sandboxID, "snapshots"), req)
}

// Snapshot returns one snapshot.
//
// GET /warren/v1/snapshots/{ref}, 200.
func (c *Client) Snapshot(ctx context.Context, ref string) (Snapshot, error) {
	return call[Snapshot](ctx, c, http.MethodGet, at("snapshots", ref), nil)
}

// DeleteSnapshot deletes a snapshot. Sandboxes and snapshots that descend from it are unharmed.
//
// DELETE /warren/v1/snapshots/{ref}, 204.
func (c *Client) DeleteSnapshot(ctx context.Context, ref string) error {
	return c.do(ctx, http.MethodDelete, at("snapshots", ref), nil, nil)
}

// Ancestry returns a snapshot and then its ancestors, nearest first. Deleted ones are left out.
//
// GET /warren/v1/snapshots/{ref}/ancestry, 200 with a [Page].
func (c *Client) Ancestry(ctx context.Context, ref string) ([]Snapshot, error) {
	return list[Snapshot](ctx, c, at("snapshots", ref, "ancestry"))
}
