package client

import (
	"context"
	"net/http"
	"time"
)

// LiveUse is what a running sandbox uses now. Exactly one of Sample and Error is set.
type LiveUse struct {
	Sandbox Sandbox    `json:"sandbox"`
	Sample  *UseSample `json:"sample,omitempty"`
	// Error says why there is no sample.
	Error string `json:"error,omitempty"`
}

// UseSample is a sandbox's use of its resources at one time. The host measures the CPU, and the guest the rest.
type UseSample struct {
	At time.Time `json:"at"`
	// CPUPercent is from 0 to 100 over all the sandbox's CPUs, and covers the seconds before At.
	CPUPercent       float64 `json:"cpu_percent"`
	MemoryUsedBytes  int64   `json:"memory_used_bytes"`
	MemoryTotalBytes int64   `json:"memory_total_bytes"`
	DiskUsedBytes    int64   `json:"disk_used_bytes"`
	DiskTotalBytes   int64   `json:"disk_total_bytes"`
}

// LiveUse returns a page of running sandboxes, newest first, each with a sample that is at most 5 seconds old.
// It does not count as use of them, and resumes none. The filter must name no states.
//
// GET /warren/v1/live-use?template=&metadata=&older_than=&team=&all_teams=&limit=&next_token=, 200.
func (c *Client) LiveUse(ctx context.Context, f SandboxFilter) (Page[LiveUse], error) {
	return call[Page[LiveUse]](ctx, c, http.MethodGet, f.query(at("live-use")), nil)
}
