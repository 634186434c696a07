package microvm

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// metaVersion is the version of Meta's stored form. Version 2 added Init and RateLimited.
const metaVersion = 2

// Meta is hostd's part of a capture's manifest.
type Meta struct {
	Version int `json:"version"`
	// Class and Agent describe the VMM and the agent that the memory came from.
	Class   hostrpc.Class   `json:"class"`
	Agent   int             `json:"agent"`
	Machine hostrpc.Machine `json:"machine"`
	// Defaults are the template's. A sandbox's own variables are not in them.
	Defaults agentapi.Defaults `json:"defaults"`
	// Drives are the extra drives, from drive 1 on. Their captures only tell where they came from.
	Drives []hostrpc.Drive `json:"drives,omitempty"`
	// Mounts are the persistent volumes that the guest's memory has mounted.
	Mounts []Mounted `json:"mounts,omitempty"`
	// Init is hostrpc.InitSystemd if a sandbox's boot from this disk must run systemd, and otherwise empty.
	Init string `json:"init,omitempty"`
	// RateLimited says that the VMM may have rate limiters. Firecracker keeps those in the device state.
	RateLimited bool `json:"rate_limited,omitempty"`
	// FreshFrom names the kernel and agent that the guest was booted with, if it has run nothing
	// since. Restoring it is then the same as booting them again.
	FreshFrom string `json:"fresh_from,omitempty"`
}

// Encode returns the stored form.
func (m Meta) Encode() json.RawMessage {
	if m.Version = metaVersion; m.Init == "" && !m.RateLimited {
		m.Version = 1 // which earlier releases can start
	}
	raw, _ := json.Marshal(m) // no field can fail
	return raw
}

// Source is a capture that a VM can start from.
type Source struct {
	Capture   string
	Meta      Meta
	HasMemory bool
}

// Describe looks a capture up.
func Describe(ctx context.Context, storage rpc.Client, capture string) (Source, error) {
	d, err := storageapi.Describe.Call(ctx, storage, hostrpc.CaptureRef{Capture: capture})
	if err != nil {
		return Source{}, fmt.Errorf("read capture %s: %w", capture, err)
	}
	s := Source{Capture: capture, HasMemory: d.MemoryBytes > 0}
	if err := json.Unmarshal(d.Meta, &s.Meta); err != nil {
		return Source{}, rpc.Errorf(rpc.Damaged, "read capture %s: %v", capture, err)
	}
	if s.Meta.Version > metaVersion || s.Meta.Agent > agentapi.Version {
		return Source{}, rpc.Errorf(rpc.Invalid, "capture %s was made by a later release of Warren; upgrade this host", capture)
	}
	return s, nil
}
