package agentapi

import (
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// GetActivity returns the journal's events that hostd has not had yet. The agents of the first release lack it.
const GetActivity rpc.Method[ActivityRequest, Activity] = "/warren/v1/activity"

// ActivityRequest is the argument of GetActivity.
type ActivityRequest struct {
	// From is the last reply's Next. With 0, the reply begins after all that was returned before the last greeting.
	From uint64 `json:"from,omitempty"`
}

// Activity is the reply of GetActivity.
type Activity struct {
	Events []hostrpc.Event `json:"events,omitempty"`
	Next   uint64          `json:"next,omitempty"`
	// Earlier counts the first of the events, which are from before the last greeting. Omitted counts those that
	// the journal has dropped.
	Earlier int `json:"earlier,omitempty"`
	Omitted int `json:"omitted,omitempty"`
	// Running counts the commands that have not ended.
	Running int `json:"running,omitempty"`
	// PeakMemoryBytes is the larger of what the guest uses now, and of the most that any ended command had.
	PeakMemoryBytes int64 `json:"peak_memory_bytes,omitempty"`
}
