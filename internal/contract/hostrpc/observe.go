package hostrpc

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods that tell what a running VM does. They do not count as use of it. A guest that does not
// answer gives Unavailable.
const (
	// Metrics returns the samples of the VM's run, oldest first. The last is recent.
	Metrics rpc.Method[VM, []Sample] = "/host/v1/metrics"
	// Journal returns the guest's account of its last commands, oldest first.
	Journal rpc.Method[VM, []Event] = "/host/v1/journal"
)

// Sample is a guest's use of its resources at one time.
type Sample struct {
	At time.Time `json:"at"`
	// CPUUsedPercent, from 0 to 100 over all the guest's CPUs, covers the seconds before At.
	CPUUsedPercent   float64 `json:"cpu_used_percent"`
	MemoryTotalBytes int64   `json:"memory_total_bytes"`
	MemoryUsedBytes  int64   `json:"memory_used_bytes"`
	MemoryCacheBytes int64   `json:"memory_cache_bytes"`
	DiskTotalBytes   int64   `json:"disk_total_bytes"`
	DiskUsedBytes    int64   `json:"disk_used_bytes"`
}

// Event is the start or the end of a command, or a kill for lack of memory.
type Event struct {
	At  time.Time `json:"at"`
	PID int       `json:"pid"`
	// Command is the beginning of the command line. It is set for a start, and Exit for an end.
	Command string `json:"command,omitempty"`
	Exit    *Exit  `json:"exit,omitempty"`
	// OutOfMemory marks an event of its own, about Kills processes that the guest's kernel has killed. PID and
	// Command are those of the command that they belonged to, if that is known. Kills is 0 if an earlier event
	// has counted them, and could not name the command.
	OutOfMemory bool `json:"out_of_memory,omitempty"`
	Kills       int  `json:"kills,omitempty"`
	// Skipped marks the image's entrypoint if it was never started. Such an event has only Command.
	Skipped bool `json:"skipped,omitempty"`
}

// Exit is how a command ended.
type Exit struct {
	Code  int    `json:"code"`
	Error string `json:"error,omitempty"`
}
