package hostrpc

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

// ReportInterval is the longest time between a healthy host's reports.
const ReportInterval = time.Second

// Report describes a host and what it has. It can be older than the control plane's last call, so a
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

	// Session is new at each start of hostd, and Number counts its reports from 1. A report without
	// them lists all VMs.
	Session string `json:"session,omitempty"`
	Number  uint64 `json:"number,omitempty"`
	// Since is 0 if VMs lists all. Otherwise VMs and Gone list only what has changed at any time since
	// the report with that number, and Unlisted counts the other VMs that have not ended.
	Since    uint64     `json:"since,omitempty"`
	VMs      []VMStatus `json:"vms"`
	Gone     []VM       `json:"gone,omitempty"`
	Unlisted int        `json:"unlisted,omitempty"`

	Captures []CaptureStatus `json:"captures"`
	// Waiting names the captures for which VMMs are kept waiting. The control plane calls Forget
	// for those that Raft has no record of, which frees their layers.
	Waiting []string `json:"waiting,omitempty"`
}

// LiveVMs counts the VMs that have not ended.
func (r Report) LiveVMs() int {
	n := r.Unlisted
	for _, vm := range r.VMs {
		if vm.End == nil {
			n++
		}
	}
	return n
}

// WithoutVMs returns the report with its VMs counted, and not listed.
func (r Report) WithoutVMs() Report {
	r.Unlisted = r.LiveVMs()
	r.VMs, r.Gone = nil, nil
	return r
}

// Leased reports whether the VM runs under a lease.
func (s VMStatus) Leased() bool { return s.Lease > 0 && s.End == nil }

// Same reports whether a leader that knows one status has no use for the other. IdleFor counts only
// where one of the limits lies between the two.
func (s VMStatus) Same(other VMStatus, idleLimits []time.Duration) bool {
	if slices.ContainsFunc(idleLimits, func(limit time.Duration) bool { return (s.IdleFor >= limit) != (other.IdleFor >= limit) }) {
		return false
	}
	if s.IdleFor = other.IdleFor; s.End != nil && other.End != nil && *s.End == *other.End {
		s.End = other.End
	}
	return s == other
}

// Digest is equal for equal settings, and is never 0.
func (s Settings) Digest() uint64 {
	data, _ := json.Marshal(s) // its types cannot fail
	sum := sha256.Sum256(data)
	return binary.BigEndian.Uint64(sum[:]) | 1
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
	// Trust says which nodes' certificates count, once the cluster has such a rule. A host goes by it
	// while the cluster HasSecrets, which includes registry logins, or while its own proxy wants any.
	Trust      *pki.Trust `json:"trust,omitempty"`
	HasSecrets bool       `json:"has_secrets,omitempty"`
}

// ReportReply says what the leader has made of a report, and renews leases.
//
// A VM whose Settings have a Lease may run for that long after it got the setting, and after each
// renewal. When the time is up its host freezes it, until the next renewal or Stop. The control plane
// starts the sandbox elsewhere only when it has renewed nothing for the lease and a margin. Only
// lengths of time cross the wire, so the clocks need not agree.
type ReportReply struct {
	// Taken is the report's Number if the leader now knows all the VMs that the host had. If it is
	// not, the next report must list them all.
	Taken uint64 `json:"taken,omitempty"`
	// Unwanted lists those of them that are not the host's to run, or not yet.
	Unwanted []VM `json:"unwanted,omitempty"`
	// IdleLimits are the values of IdleFor that matter to the leader. A VM that passes one, in either
	// direction, has changed.
	IdleLimits []time.Duration `json:"idle_limits,omitempty"`
	// RenewsWanted renews the leases of all the VMs that are not Unwanted.
	RenewsWanted bool `json:"renews_wanted,omitempty"`
	// Renewed lists the VMs whose leases are renewed, for a report without a Number.
	Renewed []VM `json:"renewed,omitempty"`
	// Age is how long before the host sent its report the renewals count from.
	Age time.Duration `json:"age,omitempty"`
}

// Renewals returns those of all the host's VMs that RenewsWanted renews.
func (r ReportReply) Renewals(all []VMStatus) []VM {
	if !r.RenewsWanted {
		return nil
	}
	renewed, unwanted := make([]VM, 0, len(all)), r.unwanted()
	for _, vm := range all {
		if vm.Leased() && !unwanted[vm.VM] {
			renewed = append(renewed, vm.VM)
		}
	}
	return renewed
}

func (r ReportReply) unwanted() map[VM]bool {
	set := make(map[VM]bool, len(r.Unwanted))
	for _, id := range r.Unwanted {
		set[id] = true
	}
	return set
}

// RefusalFrozen is a value of HeaderRefusal: the VM's lease has lapsed, and the guest saw nothing.
const RefusalFrozen = "frozen"

// IsRemoved reports whether a host's call was refused because the host was removed from the cluster.
func IsRemoved(err error) bool {
	refusal, ok := errors.AsType[*rpc.Error](err)
	return ok && refusal.Code == rpc.Denied && strings.HasPrefix(refusal.Message, "host ") && strings.HasSuffix(refusal.Message, " was removed from the cluster")
}
