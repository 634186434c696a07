package hostrpc

import (
	"errors"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ReportInterval is the longest time between a healthy host's reports.
const ReportInterval = time.Second

// Report is all that a host has. It can be older than the control plane's last call, so a
// difference from Raft is a reason to Inspect, never a verdict.
type Report struct {
	// Address is where the host serves this contract, as host:port.
	Address  string `json:"address"`
	Hostname string `json:"hostname"`
	Class    Class  `json:"class"`
	Labels   Labels `json:"labels,omitempty"`
	// OtherClasses are those of the other releases of its VMM that the host has, and the host's classes
	// as Warren named them earlier. It restores their captures, and the VM stays of that class.
	OtherClasses []Class `json:"other_classes,omitempty"`
	// Fault says why the host cannot start VMs now. While it is set, Captures can be incomplete.
	Fault string `json:"fault,omitempty"`
	// Store is what the host sees of its store. If that is not the cluster's, the leader sets Fault.
	Store StoreStatus `json:"store,omitzero"`
	// EgressProxy says that the host can run VMs whose Egress needs the proxy.
	EgressProxy bool `json:"egress_proxy,omitempty"`
	// Site is the ID of the directory in which the host keeps volumes.
	Site string `json:"site,omitempty"`
	// Volumes is nil if the host cannot serve volumes from the store.
	Volumes *VolumeReport `json:"trees,omitempty"`

	CPUs               int `json:"cpus"`
	MemoryMiB          int `json:"memory_mib"`
	MemoryAvailableMiB int `json:"memory_available_mib"`
	MaxVMs             int `json:"max_vms"`
	// MemoryShort says that the host refuses new sandboxes for lack of memory.
	MemoryShort      bool `json:"memory_short,omitempty"`
	DiskMiB          int  `json:"disk_mib,omitempty"`
	DiskAvailableMiB int  `json:"disk_available_mib,omitempty"`
	// DiskShort says that the host refuses new sandboxes for lack of disk.
	DiskShort bool `json:"disk_short,omitempty"`
	// CommittedMiB is the memory that the VMs are configured with. MaxCommittedMiB bounds it, unless it is 0.
	CommittedMiB    int `json:"committed_mib,omitempty"`
	MaxCommittedMiB int `json:"max_committed_mib,omitempty"`

	VMs      []VMStatus      `json:"vms"`
	Captures []CaptureStatus `json:"captures"`
	// Waiting names the captures for which VMMs are kept waiting. The control plane calls Forget
	// for those that Raft has no record of, which frees their layers.
	Waiting []string `json:"waiting,omitempty"`
}

// LiveVMs counts the VMs that have not ended.
func (r Report) LiveVMs() (n int) {
	for _, vm := range r.VMs {
		if vm.End == nil {
			n++
		}
	}
	return n
}

// Class is what two hosts must have in common for one to restore the other's memory.
type Class struct {
	VMM         string `json:"vmm"`         // "firecracker" or "qemu"
	Version     string `json:"version"`     // the VMM's
	Accelerator string `json:"accelerator"` // "kvm" or "tcg"
	Arch        string `json:"arch"`
	CPU         string `json:"cpu"` // what KVM offers guests, or under emulation the processor's model
}

func (c Class) String() string {
	return c.VMM + " " + c.Version + " (" + c.Accelerator + ", " + c.Arch + ", " + c.CPU + ")"
}

// CaptureStatus describes a capture that a host holds.
type CaptureStatus struct {
	ID      string `json:"id"`
	Durable bool   `json:"durable"`
}

// Eviction is a host's request that the control plane pause a VM, because memory is short or its
// storage server is about to stop.
type Eviction string

// The kinds.
const (
	// EvictIdle is for a sandbox that can wait until a host has room to spare, or a request comes.
	EvictIdle Eviction = "idle"
	// EvictBusy is for one that is at work, and must be resumed as soon as a host has room.
	EvictBusy Eviction = "busy"
)

// ListNodes is served by the control plane. Hosts call it every few seconds.
const ListNodes rpc.Method[rpc.Empty, NodeList] = "/control/v1/nodes"

// NodeList describes the control plane to a host.
type NodeList struct {
	// Addresses are those of the nodes' cluster listeners. Any of them serves any call.
	Addresses []string `json:"addresses"`
	// Removed names the nodes whose certificates no longer count.
	Removed []string `json:"removed,omitempty"`
}

// ReportReply renews leases.
//
// A VM whose Settings have a Lease may run for that long after it got the setting, and after each
// renewal. When the time is up its host freezes it, until the next renewal or Stop. The control plane
// starts the sandbox elsewhere only when it has renewed nothing for the lease and a margin. Only
// lengths of time cross the wire, so the clocks need not agree.
type ReportReply struct {
	// Renewed lists the leased VMs of the report that are still the host's to run.
	Renewed []VM `json:"renewed,omitempty"`
	// Age is how long before the host sent its report the renewals count from.
	Age time.Duration `json:"age,omitempty"`
}

// RefusalFrozen is a value of HeaderRefusal: the VM's lease has lapsed, and the guest saw nothing.
const RefusalFrozen = "frozen"

// IsRemoved reports whether a host's call was refused because the host was removed from the cluster.
func IsRemoved(err error) bool {
	refusal, ok := errors.AsType[*rpc.Error](err)
	return ok && refusal.Code == rpc.Denied && strings.HasPrefix(refusal.Message, "host ") && strings.HasSuffix(refusal.Message, " was removed from the cluster")
}
