package client

import (
	"context"
	"net/http"
	"time"
)

// Activity is what has happened to sandboxes in the last minutes. Only the leader's memory holds it,
// so it begins again when another node leads.
type Activity struct {
	// CountedSince is when the present leader began to count. Steps that ended before it are left out.
	CountedSince time.Time `json:"counted_since"`
	// StepSeconds is the length of a step: a sixtieth of the window.
	StepSeconds int `json:"step_seconds"`
	// Steps are oldest first. The last is not over yet.
	Steps []ActivityStep `json:"steps"`
	// Total covers all the steps.
	Total ActivityStep `json:"total"`
	// Usage is what there is now.
	Usage Resources `json:"usage"`
}

// ActivityStep covers a span of time.
type ActivityStep struct {
	// At is when the span begins.
	At time.Time `json:"at"`
	// Starts counts the sandboxes that calls have created, forked or resumed.
	Starts int `json:"starts"`
	// Latencies are those of the calls that succeeded, by operation: "create", "resume", "fork", "pause" or "snapshot".
	Latencies map[string]Latency `json:"latencies,omitempty"`
	// Failures are counted by cause. "workload" and "platform" are sandboxes that ended for that cause. "no_room", "quota" and
	// "start_failed" are starts that were refused or failed. "oom" is kills for lack of memory. Others may be added.
	Failures map[string]int `json:"failures,omitempty"`
}

// Latency sums up how long calls took on the leader. Each percentile is within a tenth of the true one.
type Latency struct {
	Count int     `json:"count"`
	P50MS float64 `json:"p50_ms"`
	P99MS float64 `json:"p99_ms"`
}

// Activity returns the activity of the caller's team. The window is "5m", "15m" or "1h", and empty means "15m".
//
// GET /warren/v1/activity?window=, 200.
func (c *Client) Activity(ctx context.Context, window string) (Activity, error) {
	return call[Activity](ctx, c, http.MethodGet, at("activity").with("window", window), nil)
}

// ClusterActivity is [Client.Activity] for all teams together.
//
// GET /warren/v1/cluster/activity?window=, 200.
func (c *Client) ClusterActivity(ctx context.Context, window string) (Activity, error) {
	return call[Activity](ctx, c, http.MethodGet, at("cluster", "activity").with("window", window), nil)
}
