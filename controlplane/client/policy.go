package client

import (
	"context"
	"net/http"
	"time"
)

// SnapshotPolicySpec declares when a pool's sandboxes are captured, and how long the captures are
// kept. Durations are written as for [time.ParseDuration], such as "5m". A zero value turns its
// rule off.
type SnapshotPolicySpec struct {
	Name string `json:"name"`
	// Interval is the time between snapshots of a running sandbox.
	Interval string `json:"interval,omitempty"`
	// KeepLast bounds how many of the policy's snapshots each sandbox keeps.
	KeepLast int `json:"keep_last,omitempty"`
	// MaxAge is how long the policy's snapshots are kept.
	MaxAge string `json:"max_age,omitempty"`
	// PauseAfterIdle pauses a sandbox that has had no open request for this long.
	PauseAfterIdle string `json:"pause_after_idle,omitempty"`
	// WaitDurable makes every pause wait until its capture is in the store. Set to false in JSON, it
	// lets only those wait that ask to. Left out, all wait but those that ask not to.
	WaitDurable bool `json:"wait_durable,omitempty"`
	// QuickPause stands for wait_durable given as false.
	QuickPause bool `json:"-"`
	// OnHostLoss is what becomes of a sandbox whose host is lost: "end", the default, or "restore",
	// which brings it back on another host from its last durable capture.
	OnHostLoss string `json:"on_host_loss,omitempty"`
}

// SnapshotPolicy rules the captures of the pools that name it.
type SnapshotPolicy struct {
	ID string `json:"id"`
	// Spec is exactly as given.
	Spec      SnapshotPolicySpec `json:"spec"`
	CreatedAt time.Time          `json:"created_at"`
	UpdatedAt time.Time          `json:"updated_at"`
}

// CreateSnapshotPolicy records a policy. A name that is taken is ErrConflict.
//
// POST /warren/v1/snapshot-policies, 201.
func (c *Client) CreateSnapshotPolicy(ctx context.Context, spec SnapshotPolicySpec) (SnapshotPolicy, error) {
	return call[SnapshotPolicy](ctx, c, http.MethodPost, at("snapshot-policies"), spec)
}

// SnapshotPolicy returns one policy.
//
// GET /warren/v1/snapshot-policies/{ref}, 200.
func (c *Client) SnapshotPolicy(ctx context.Context, ref string) (SnapshotPolicy, error) {
	return call[SnapshotPolicy](ctx, c, http.MethodGet, at("snapshot-policies", ref), nil)
}

// SnapshotPolicies returns every policy, by name.
//
// GET /warren/v1/snapshot-policies, 200 with a [Page].
func (c *Client) SnapshotPolicies(ctx context.Context) ([]SnapshotPolicy, error) {
	return list[SnapshotPolicy](ctx, c, at("snapshot-policies"))
}

// UpdateSnapshotPolicy replaces the spec.
//
// PUT /warren/v1/snapshot-policies/{ref}, 200.
func (c *Client) UpdateSnapshotPolicy(ctx context.Context, ref string, spec SnapshotPolicySpec) (SnapshotPolicy, error) {
	return call[SnapshotPolicy](ctx, c, http.MethodPut, at("snapshot-policies", ref), spec)
}

// DeleteSnapshotPolicy deletes a policy. One that a pool uses is ErrConflict.
//
// DELETE /warren/v1/snapshot-policies/{ref}, 204.
func (c *Client) DeleteSnapshotPolicy(ctx context.Context, ref string) error {
	return c.do(ctx, http.MethodDelete, at("snapshot-policies", ref), nil, nil)
}
