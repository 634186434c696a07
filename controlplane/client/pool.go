package client

import (
	"context"
	"net/http"
	"time"
)

// PoolSpec declares a pool. Every sandbox that is created from the template belongs to it.
type PoolSpec struct {
	Name       string `json:"name"`
	TemplateID string `json:"template_id"`
	// Warm is how many sandboxes are kept restored and waiting.
	Warm int `json:"warm"`
	// MaxSandboxes bounds the running sandboxes. A create beyond it is ErrBusy. Zero means no bound.
	MaxSandboxes int `json:"max_sandboxes,omitempty"`
	// SnapshotPolicyID names the policy that rules the pool's sandboxes, if any.
	SnapshotPolicyID string `json:"snapshot_policy_id,omitempty"`
	// HostSelector holds the labels that a host must have to start the pool's sandboxes.
	HostSelector map[string]string `json:"host_selector,omitempty"`
	// RateLimits bind the pool's sandboxes, also those that run already.
	RateLimits
	// DenyOut closes IPv4 addresses and ranges to the pool's sandboxes, whatever their own rules say.
	DenyOut []string `json:"deny_out,omitempty"`
	// AllowOut makes exceptions to DenyOut. If that holds "0.0.0.0/0", they can also be domains, as
	// "example.com" or "*.example.com".
	AllowOut []string `json:"allow_out,omitempty"`
	// Headers are as in [Egress]. They replace those of the same name that a sandbox's own rules set.
	Headers map[string]map[string]string `json:"headers,omitempty"`
	// Proxy carries the traffic of the pool's sandboxes, which then cannot have their own.
	Proxy *EgressProxy `json:"proxy,omitempty"`
}

// PoolStatus counts a pool's sandboxes.
type PoolStatus struct {
	// Ready counts the warm sandboxes that can be claimed now.
	Ready int `json:"ready"`
	// InUse counts the running sandboxes that callers hold.
	InUse int `json:"in_use"`
}

// Pool keeps sandboxes of one template warm.
type Pool struct {
	ID string `json:"id"`
	// Spec is as given, but without the proxy's password, and with the domains of Headers in lower case.
	Spec      PoolSpec   `json:"spec"`
	Status    PoolStatus `json:"status"`
	CreatedAt time.Time  `json:"created_at"`
	UpdatedAt time.Time  `json:"updated_at"`
}

// CreatePool records a pool. It fills in the background. A name that is taken, or a template that
// has a pool already, is ErrConflict. An unknown template or policy is ErrNotFound.
//
// POST /warren/v1/pools, 201.
func (c *Client) CreatePool(ctx context.Context, spec PoolSpec) (Pool, error) {
	return call[Pool](ctx, c, http.MethodPost, at("pools"), spec)
}

// Pool returns one pool.
//
// GET /warren/v1/pools/{ref}, 200.
func (c *Client) Pool(ctx context.Context, ref string) (Pool, error) {
	return call[Pool](ctx, c, http.MethodGet, at("pools", ref), nil)
}

// Pools returns every pool, by name.
//
// GET /warren/v1/pools, 200 with a [Page].
func (c *Client) Pools(ctx context.Context) ([]Pool, error) {
	return list[Pool](ctx, c, at("pools"))
}

// UpdatePool replaces the spec.
//
// PUT /warren/v1/pools/{ref}, 200.
func (c *Client) UpdatePool(ctx context.Context, ref string, spec PoolSpec) (Pool, error) {
	return call[Pool](ctx, c, http.MethodPut, at("pools", ref), spec)
}

// DeletePool deletes a pool and its warm sandboxes. Those in use live on, under its last rules.
//
// DELETE /warren/v1/pools/{ref}, 204.
func (c *Client) DeletePool(ctx context.Context, ref string) error {
	return c.do(ctx, http.MethodDelete, at("pools", ref), nil, nil)
}
