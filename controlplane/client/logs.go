package client

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"
)

// LogEntry is an event in the life of a sandbox or of one of its commands.
type LogEntry struct {
	Timestamp time.Time `json:"timestamp"`
	// Level is "info", "warn" or "error".
	Level   string `json:"level"`
	Message string `json:"message"`
	// Fields can hold text from the guest.
	Fields map[string]string `json:"fields"`
}

// SandboxLog returns the latest 1,000 entries, oldest first. It holds no command's output, and outlives the sandbox.
//
// GET /v2/sandboxes/{id}/logs, 200. The route is one of E2B's.
func (c *Client) SandboxLog(ctx context.Context, id string) ([]LogEntry, error) {
	r := at("sandboxes", id, "logs").with("direction", "backward")
	r.path = "/v2" + strings.TrimPrefix(r.path, prefix)
	reply, err := call[struct{ Logs []LogEntry }](ctx, c, http.MethodGet, r, nil)
	slices.Reverse(reply.Logs)
	return reply.Logs, err
}
