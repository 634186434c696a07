package hostrpc

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// LatestSamples returns, in order, the last of the samples that Metrics would return for each VM.
const LatestSamples rpc.Method[[]VM, []LatestSample] = "/host/v1/latest-samples"

// LatestSampleWait is how long LatestSamples waits for the guests.
const LatestSampleWait = 3 * time.Second

// LatestSample has a sample, or says why there is none.
type LatestSample struct {
	Sample *Sample `json:"sample,omitempty"`
	Error  string  `json:"error,omitempty"`
}
