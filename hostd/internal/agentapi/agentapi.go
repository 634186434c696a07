// Package agentapi is the contract between hostd and the guest agent.
//
// An agent lives on in every capture made with it, so hostd must keep speaking each released
// version of this contract. The agent is not trusted: hostd bounds every reply.
package agentapi

import (
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Version is the version of this contract. A capture records its agent's. Version 2 added the entrypoint.
const Version = 2

// Every guest has the same network, in a namespace of its own, so a restore changes nothing.
const (
	GuestIP      = "169.254.77.2"
	GuestMAC     = "02:77:00:00:00:02"
	GatewayIP    = "169.254.77.1" // also the guest's DNS server
	GatewayMAC   = "02:77:00:00:00:01"
	PrefixLength = 30
)

// Port serves both this contract and E2B's envd protocol, so that the first command reuses the
// connection that carried the identity. The agent accepts connections from GatewayIP alone.
const Port = 49983

// ControlHeader must be "1" on every call of this contract. hostd removes it from users' requests.
const ControlHeader = "Warren-Control"

// What the agent finds at boot, and what it prints on the console.
const (
	// ModulesDir, in the initramfs, holds uncompressed kernel modules, to be loaded in name order.
	// The agent itself is /init.
	ModulesDir = "/modules"
	// RootParameter, on the kernel's command line, names the ext4 root drive: warren.root=/dev/vda.
	RootParameter = "warren.root"
	// ReadyLine is printed once the agent listens.
	ReadyLine = "warren-guest: ready"
	// FatalPrefix begins the last line of an agent that cannot go on.
	FatalPrefix = "warren-guest: fatal: "
	// ShutdownLine is printed when a program in the guest has asked init to reboot or power off.
	ShutdownLine = "warren-guest: shutdown requested"
)

// The methods. Greet comes before any of them.
const (
	// SetDefaults replaces the defaults of later commands.
	SetDefaults rpc.Method[Defaults, rpc.Empty] = "/warren/v1/defaults"
	// Sync writes every file system's dirty data to its drive.
	Sync rpc.Method[rpc.Empty, rpc.Empty] = "/warren/v1/sync"
	// GetMetrics samples the guest's use of its resources. The agent takes no samples of its own.
	GetMetrics rpc.Method[rpc.Empty, Metrics] = "/warren/v1/metrics"
	// GetJournal returns the last MaxEvents starts and ends of this sandbox's commands.
	GetJournal rpc.Method[rpc.Empty, []hostrpc.Event] = "/warren/v1/journal"
)

// MaxEvents bounds the reply of GetJournal.
const MaxEvents = 1000

// DialPath takes a GET with "?port=N" and "Upgrade: tcp", answers 101 and then joins the
// connection to that port on the guest's loopback. It answers 502 if nothing listens there.
const DialPath = "/warren/v1/dial"

// Defaults apply to commands and file calls that do not choose for themselves.
type Defaults struct {
	User string `json:"user"`
	// Workdir is the user's home if empty.
	Workdir string `json:"workdir,omitempty"`
	// Env is complete: hostd has merged the template's, the sandbox's and E2B_SANDBOX_ID.
	Env map[string]string `json:"env,omitempty"`
	// Command is nil if an earlier release made the capture, and so did not record it.
	Command *hostrpc.ImageCommand `json:"command,omitempty"`
}

// Metrics is the reply of GetMetrics.
type Metrics struct {
	CPUCount         int   `json:"cpu_count"`
	MemoryTotalBytes int64 `json:"memory_total_bytes"`
	// MemoryUsedBytes leaves out what the kernel can reclaim.
	MemoryUsedBytes  int64 `json:"memory_used_bytes"`
	MemoryCacheBytes int64 `json:"memory_cache_bytes"`
	DiskTotalBytes   int64 `json:"disk_total_bytes"`
	DiskUsedBytes    int64 `json:"disk_used_bytes"`
}
