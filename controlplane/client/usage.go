package client

import (
	"context"
	"net/http"
	"time"
)

// UsageQuery is the argument of [Client.Usage].
type UsageQuery struct {
	// By is "team", which is the default, "template", or "metadata." and a key.
	By string
	// Since and Until bound the window. Each is a time in RFC 3339, or a duration before now such as "90m"
	// or "7d". The defaults are "24h" and now.
	Since, Until string
	// Team defaults to the key's own, and for a cluster admin to all teams. Only a cluster admin may name another.
	Team string
}

// UsageItem is what one group of sandboxes used inside the window.
type UsageItem struct {
	// Key is the team, the template or the metadata's value. It is empty for the sandboxes that lack the metadata.
	Key string `json:"key"`
	// SandboxSeconds is the time that they ran, without the time spent paused.
	SandboxSeconds float64 `json:"sandbox_seconds"`
	// CPUSeconds is the time that they kept their hosts' CPUs busy.
	CPUSeconds float64 `json:"cpu_seconds"`
	// MemoryMBSeconds is each one's configured memory times the time that it ran.
	MemoryMBSeconds float64 `json:"memory_mb_seconds"`
	// StoredBytes is what their pauses and snapshots hold now, whatever the window.
	StoredBytes int64 `json:"stored_bytes"`
}

// UsageReport is the answer to a [UsageQuery].
type UsageReport struct {
	By    string    `json:"by"`
	Since time.Time `json:"since"`
	Until time.Time `json:"until"`
	// Items come in falling order of their SandboxSeconds.
	Items []UsageItem `json:"items"`
	// Missing says, for people, what the figures leave out. Show it along with them.
	Missing []string `json:"missing,omitempty"`
}

// Usage adds up what running, paused and ended sandboxes used inside a window of time.
//
// GET /warren/v1/usage?by=&since=&until=&team=, 200.
func (c *Client) Usage(ctx context.Context, q UsageQuery) (UsageReport, error) {
	return call[UsageReport](ctx, c, http.MethodGet, at("usage").with("by", q.By).with("since", q.Since).with("until", q.Until).with("team", q.Team), nil)
}
