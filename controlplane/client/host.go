package client

import (
	"context"
	"net/http"
	"time"
)

// Host is a machine that runs sandboxes.
type Host struct {
	ID       string    `json:"id"`
	Hostname string    `json:"hostname"`
	Address  string    `json:"address"`
	Class    HostClass `json:"class"`
	// Labels are what a pool's HostSelector is matched against.
	Labels map[string]string `json:"labels,omitempty"`
	// Ready says that the host reports on time and has no fault.
	Ready bool `json:"ready"`
	// Fault says why the host cannot start sandboxes.
	Fault string `json:"fault,omitempty"`
	// Cordoned says that the host takes no new sandboxes. A draining host is cordoned.
	Cordoned bool `json:"cordoned,omitempty"`
	// Drain is set from the start of a drain until the host is cordoned or uncordoned.
	Drain *Drain `json:"drain,omitempty"`
	// Lost says that the host has been silent for so long that its sandboxes were given up.
	Lost              bool `json:"lost,omitempty"`
	CPUCount          int  `json:"cpu_count"`
	MemoryMB          int  `json:"memory_mb"`
	MemoryAvailableMB int  `json:"memory_available_mb"`
	DiskMB            int  `json:"disk_mb"`
	DiskAvailableMB   int  `json:"disk_available_mb"`
	// ShortOf names what the host refuses new sandboxes for lack of: "memory", "disk" or both.
	ShortOf []string `json:"short_of,omitempty"`
	// Sandboxes counts the running VMs, warm ones included.
	Sandboxes    int       `json:"sandboxes"`
	MaxSandboxes int       `json:"max_sandboxes"`
	LastSeenAt   time.Time `json:"last_seen_at,omitzero"`
}

// HostClass is what two hosts must have in common for one to restore the other's memory.
type HostClass struct {
	VMM         string `json:"vmm"`         // "firecracker" or "qemu"
	Version     string `json:"version"`     // the VMM's
	Accelerator string `json:"accelerator"` // "kvm" or "tcg"
	Arch        string `json:"arch"`
	CPU         string `json:"cpu"`
}

// Drain is what is left on a draining host.
type Drain struct {
	// Done says that the host has no VM, and nothing that is not in the store.
	Done bool `json:"done"`
	// Sandboxes counts the running sandboxes that have yet to move.
	Sandboxes int `json:"sandboxes"`
	// Uploads counts the captures that have yet to reach the store.
	Uploads int `json:"uploads"`
	// Building says that a build or a conversion of an image has yet to finish.
	Building bool `json:"building,omitempty"`
	// Blocked says why a sandbox could not move. It runs on, and is tried again.
	Blocked string `json:"blocked,omitempty"`
}

// Hosts returns all hosts.
//
// GET /warren/v1/hosts, 200 with a [Page].
func (c *Client) Hosts(ctx context.Context) ([]Host, error) {
	return list[Host](ctx, c, at("hosts"))
}

// Host returns one host, by its ID or by a hostname that only it has.
//
// GET /warren/v1/hosts/{ref}, 200.
func (c *Client) Host(ctx context.Context, ref string) (Host, error) {
	return call[Host](ctx, c, http.MethodGet, at("hosts", ref), nil)
}

// CordonHost keeps new sandboxes off a host, and ends its drain if it has one.
//
// POST /warren/v1/hosts/{ref}/cordon, 200.
func (c *Client) CordonHost(ctx context.Context, ref string) (Host, error) {
	return call[Host](ctx, c, http.MethodPost, at("hosts", ref, "cordon"), struct{}{})
}

// UncordonHost puts a cordoned or draining host back into service.
//
// POST /warren/v1/hosts/{ref}/uncordon, 200.
func (c *Client) UncordonHost(ctx context.Context, ref string) (Host, error) {
	return call[Host](ctx, c, http.MethodPost, at("hosts", ref, "uncordon"), struct{}{})
}

// DrainHost cordons a host and starts to move its running sandboxes to others. [Client.Host] gives
// the progress.
//
// POST /warren/v1/hosts/{ref}/drain, 200.
func (c *Client) DrainHost(ctx context.Context, ref string) (Host, error) {
	return call[Host](ctx, c, http.MethodPost, at("hosts", ref, "drain"), struct{}{})
}

// RemoveHost takes a host out of the cluster for good, and its certificate stops working. What it
// still has is treated as lost. A host that reports and is in use is ErrConflict.
//
// DELETE /warren/v1/hosts/{ref}, 204.
func (c *Client) RemoveHost(ctx context.Context, ref string) error {
	return c.do(ctx, http.MethodDelete, at("hosts", ref), nil, nil)
}

// SandboxRestore tells of the last time that a sandbox lost its host or its VM, and was set back to
// its last durable capture.
type SandboxRestore struct {
	// Count is how often that has happened.
	Count  int       `json:"count"`
	Reason string    `json:"reason"`
	At     time.Time `json:"at"`
	// StateOf is the instant that the sandbox went back to. What it did after that is undone.
	StateOf time.Time `json:"state_of"`
}
