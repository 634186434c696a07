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

// Collect deletes from the store what nothing refers to, without waiting for the next regular pass or
// for the grace period. It is ErrConflict in a cluster that may not delete: see [Store].
//
// POST /warren/v1/cluster/collect, 200.
func (c *Client) Collect(ctx context.Context) (CollectResult, error) {
	return call[CollectResult](ctx, c, http.MethodPost, at("cluster", "collect"), struct{}{})
}

// Store describes the store that the cluster's hosts share.
type Store struct {
	// ID is the store's identity. It is empty until the cluster has adopted a store.
	ID string `json:"id,omitempty"`
	// Locations are the directories and URLs that are known to lead to it.
	Locations []string `json:"locations,omitempty"`
	// Full says that collection keeps nothing for a grace period, for lack of room.
	Full bool `json:"full,omitempty"`
	// Unconfirmed says that the cluster was restored from a backup, and deletes nothing yet.
	Unconfirmed bool `json:"unconfirmed,omitempty"`
	// UnknownVMs and UnknownCaptures count what hosts have and the backup did not know. A
	// confirmation stops and deletes them.
	UnknownVMs      int `json:"unknown_vms,omitempty"`
	UnknownCaptures int `json:"unknown_captures,omitempty"`
	// UncountedHosts is how many hosts those counts leave out, because they have not reported what they have.
	UncountedHosts int `json:"uncounted_hosts,omitempty"`
	// Superseded says that a restored cluster was confirmed in this one's place, so this one never deletes.
	Superseded bool `json:"superseded,omitempty"`
}

// Store describes the cluster's store.
//
// GET /warren/v1/cluster/store, 200.
func (c *Client) Store(ctx context.Context) (Store, error) {
	return call[Store](ctx, c, http.MethodGet, at("cluster", "store"), nil)
}

// AdoptStoreRequest is the argument of [Client.AdoptStore].
type AdoptStoreRequest struct {
	// Host is the ID or hostname of a host that has the store.
	Host string `json:"host"`
}

// AdoptStore makes a host's store the cluster's. It is ErrConflict while a host uses the present store,
// and if the new one lacks data other than that of the template "base".
//
// POST /warren/v1/cluster/store/adopt, 200.
func (c *Client) AdoptStore(ctx context.Context, req AdoptStoreRequest) (Store, error) {
	return call[Store](ctx, c, http.MethodPost, at("cluster", "store", "adopt"), req)
}

// ConfirmRestore lets a cluster that was restored from a backup delete what the backup does not know.
// No other cluster can delete in the store afterwards.
//
// POST /warren/v1/cluster/store/confirm, 200.
func (c *Client) ConfirmRestore(ctx context.Context) (Store, error) {
	return call[Store](ctx, c, http.MethodPost, at("cluster", "store", "confirm"), struct{}{})
}

// PauseAllRequest is the argument of [Client.PauseAll].
type PauseAllRequest struct {
	// WaitDurable is as in a single pause.
	WaitDurable bool `json:"wait_durable,omitempty"`
	// Quick sends wait_durable as false.
	Quick bool `json:"-"`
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
