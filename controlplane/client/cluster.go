package client

import (
	"context"
	"net/http"
)

// Health returns nil if the template "base" can start, and otherwise ErrUnavailable with the reason.
//
// GET /health, 200. The route needs no key.
func (c *Client) Health(ctx context.Context) error {
	return c.do(ctx, http.MethodGet, route{path: "/health"}, nil, nil)
}

// VerifyResult is the outcome of [Client.Verify]. The store is whole if there are no Problems.
type VerifyResult struct {
	Captures int             `json:"captures"`
	Layers   int             `json:"layers"`
	Bytes    int64           `json:"bytes"`
	Problems []VerifyProblem `json:"problems,omitempty"`
}

// VerifyProblem is one missing or damaged object.
type VerifyProblem struct {
	CaptureID string `json:"capture_id"`
	// UsedBy names what depends on the capture, such as "template web".
	UsedBy  []string `json:"used_by,omitempty"`
	Object  string   `json:"object"`
	Message string   `json:"message"`
}

// Verify reads every durable capture from the store, past all caches.
//
// POST /warren/v1/cluster/verify, 200.
func (c *Client) Verify(ctx context.Context) (VerifyResult, error) {
	return call[VerifyResult](ctx, c, http.MethodPost, at("cluster", "verify"), struct{}{})
}

// CollectResult says what [Client.Collect] deleted.
type CollectResult struct {
	Objects int   `json:"objects"`
	Bytes   int64 `json:"bytes"`
}

// Collect deletes from the store what nothing refers to, without waiting for the next regular pass.
//
// POST /warren/v1/cluster/collect, 200.
func (c *Client) Collect(ctx context.Context) (CollectResult, error) {
	return call[CollectResult](ctx, c, http.MethodPost, at("cluster", "collect"), struct{}{})
}

// PauseAllRequest is the argument of [Client.PauseAll].
type PauseAllRequest struct {
	// WaitDurable returns only once the captures are in the store.
	WaitDurable bool `json:"wait_durable,omitempty"`
}

// PauseAllResult is the outcome of [Client.PauseAll].
type PauseAllResult struct {
	Paused int `json:"paused"`
	// Failed gives the reason for each sandbox that still runs, by ID.
	Failed map[string]string `json:"failed,omitempty"`
}

// PauseAll pauses every running sandbox that a caller holds, as before a shutdown.
//
// POST /warren/v1/cluster/pause-all, 200.
func (c *Client) PauseAll(ctx context.Context, req PauseAllRequest) (PauseAllResult, error) {
	return call[PauseAllResult](ctx, c, http.MethodPost, at("cluster", "pause-all"), req)
}
