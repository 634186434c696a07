package hostrpc

import "time"

// VM names one run of a sandbox. Each start, resume and rollback has a new, higher epoch that is
// never used again, even if the attempt fails. Two epochs of one sandbox can exist on a host for
// a moment; traffic reaches only the one that it names.
type VM struct {
	Sandbox string `json:"sandbox"`
	Epoch   uint64 `json:"epoch"`
}

// Machine is a guest's size. It is fixed in a capture.
type Machine struct {
	CPUs      int `json:"cpus"`
	MemoryMiB int `json:"memory_mib"`
	DiskMiB   int `json:"disk_mib"`
}

// Settings are what a sandbox has beyond its capture.
type Settings struct {
	TemplateID string            `json:"template_id"`
	Env        map[string]string `json:"env,omitempty"`
	Egress     Egress            `json:"egress,omitzero"`
	// RateLimits are ignored by a host that lacks their labels; see RateLimits.AddLabels.
	RateLimits RateLimits `json:"rate_limits,omitzero"`
	// Mounts are set by Start. Update leaves them as they are.
	Mounts []Mount `json:"mounts,omitempty"`
	// Entrypoint starts the image's ENTRYPOINT and CMD, unless the guest has done so since it booted. If they cannot
	// start, the error is rpc.Unrunnable.
	Entrypoint bool `json:"entrypoint,omitempty"`
	// Lease, unless it is 0, is how long the VM may run without a renewal. See ReportReply.
	Lease time.Duration `json:"lease,omitempty"`
}

// StartRequest is the argument of Start.
type StartRequest struct {
	VM
	Settings
	// Capture is durable, or held by this host.
	Capture string `json:"capture"`
	// Boot ignores the capture's memory and boots from its disk. A disk-only capture always boots.
	Boot bool `json:"boot,omitempty"`
	// Shared says that more VMs will start from this capture, so the host keeps VMMs waiting for it.
	Shared bool `json:"shared,omitempty"`
	// Resume says that the sandbox is paused. A host that is short of memory then tries to make room.
	Resume bool `json:"resume,omitempty"`
}

// UpdateRequest is the argument of Update.
type UpdateRequest struct {
	VM
	Settings
	// Closed refuses the VM's traffic, as if it had ended, until an Update without it.
	Closed bool `json:"closed,omitempty"`
	// KeepIdle says that no user asked for the update, so the VM's idle time goes on.
	KeepIdle bool `json:"keep_idle,omitempty"`
}

// CaptureRequest is the argument of Capture.
type CaptureRequest struct {
	VM
	Capture string `json:"capture"`
	// DiskOnly flushes the guest's file systems and keeps no memory.
	DiskOnly bool `json:"disk_only,omitempty"`
	// Pause ends the VM at the captured instant, with the cause Paused.
	Pause bool `json:"pause,omitempty"`
	// Soon, with Pause, says that the next start may well be on this host, and soon.
	Soon bool `json:"soon,omitempty"`
	// Resume, with Pause, is repeated in the VM's End.
	Resume bool `json:"resume,omitempty"`
	// Hurry says that a caller will wait for the capture to be durable, so its upload starts at once.
	Hurry bool `json:"hurry,omitempty"`
	// Grace is how long to wait, with new requests held, for those in flight to finish.
	Grace time.Duration `json:"grace,omitempty"`
}

// VMStatus describes a VM that runs, or that has ended and was not yet stopped.
type VMStatus struct {
	VM
	// IdleFor is the time since a request for the guest was last open. It is 0 while one is.
	IdleFor time.Duration `json:"idle_for,omitempty"`
	// Lease is the one in the VM's Settings.
	Lease time.Duration `json:"lease,omitempty"`
	// Closed is as the last Update left it.
	Closed bool `json:"closed,omitempty"`
	// Digest is that of the VM's Settings. It is 0 if the host is not sure what they are.
	Digest uint64 `json:"digest,omitempty"`
	// Evict, if set, asks for the VM to be paused.
	Evict Eviction `json:"evict,omitempty"`
	// End is nil while the VM runs. A host keeps it across its own restart, until Stop.
	End *End `json:"end,omitempty"`
}

// Cause says why a VM ended.
type Cause string

// The causes.
const (
	Paused        Cause = "paused"   // by a Capture with Pause; the control plane must record it
	WorkloadFault Cause = "workload" // the guest's kernel panicked, or the guest shut down
	PlatformFault Cause = "platform" // the VMM, the storage server, the store or the host failed
)

// End is how a VM ended.
type End struct {
	Cause Cause `json:"cause"`
	// Reason is for people, and at most 4 KiB. It can hold text from the guest's console.
	Reason string `json:"reason,omitempty"`
	// Capture, DiskOnly and Size describe the capture of a paused VM.
	Capture  string      `json:"capture,omitempty"`
	DiskOnly bool        `json:"disk_only,omitempty"`
	Size     CaptureSize `json:"size,omitzero"`
	// Resume says that the host wanted the pause, so the sandbox must resume without a request.
	Resume bool `json:"resume,omitempty"`
}

// BaseDiskMiB is the size of the base image's disk.
const BaseDiskMiB = 8192
