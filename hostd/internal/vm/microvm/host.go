// Package microvm runs one guest from start to end, for a sandbox or for a build: it joins a slot, its files and the
// guest's agent.
package microvm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelink"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/trace"
)

// startTimeout bounds a start. It allows for a cold cache and for nested emulation.
const startTimeout = 5 * time.Minute

// Host starts VMs, and ends them when their storage fails.
type Host struct {
	Slots   *slot.Pool
	Class   hostrpc.Class
	Kernel  vmm.Kernel
	Storage rpc.Client
	Volumes *volumelink.Router
	Logger  *slog.Logger
	// NoAgents is for benchmarks, whose guests run no agent and are told nothing.
	NoAgents bool

	mu      sync.Mutex
	running map[string]*VM    // by slot
	faults  map[string]string // by slot
}

// Spec says what to start.
type Spec struct {
	Source
	// Boot starts from the disk alone. Only then may Meta.Machine differ from the capture's.
	Boot bool
	// RunInit makes a boot run Meta.Init. A build's steps run without it.
	RunInit bool
	// Shared is hostrpc.StartRequest's field of that name.
	Shared bool
	// Ungreeted tells a restored guest nothing, so that it keeps the clock, the identity and the connections of its capture.
	Ungreeted  bool
	Guest      Guest
	Egress     hostrpc.Egress
	RateLimits hostrpc.RateLimits
}

// Guest is what the agent is told about its sandbox.
type Guest struct {
	hostrpc.VM
	// Env is added to the template's variables.
	Env    map[string]string
	Mounts []hostrpc.Mount
	// Entrypoint is hostrpc.Settings' field of that name.
	Entrypoint bool
}

// Start returns a VM whose agent has taken its identity. The error is rpc.Unloadable if the VMM
// refuses the capture.
func (h *Host) Start(ctx context.Context, spec Spec) (*VM, error) {
	boot := spec.Boot || !spec.HasMemory
	if boot {
		spec.Meta.Class, spec.Meta.Mounts, spec.Meta.RateLimited = h.Class, nil, false
	}
	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("the guest did not start within %s", startTimeout))
	defer cancel()
	if !boot {
		done, err := restores.take(ctx, turnTime)
		if err != nil {
			return nil, err
		}
		defer done()
		trace.Mark(ctx, "turn")
	}
	s, err := h.takeSlot(ctx, spec, boot)
	if err != nil {
		return nil, err
	}
	trace.Mark(ctx, "slot")
	s.Net.SetSandbox(spec.Guest.Sandbox)
	err = s.Net.SetEgress(spec.Egress)
	trace.Mark(ctx, "egress")
	if err == nil && boot {
		err = s.VM.Boot(ctx, spec.Meta.Machine, h.Kernel)
	}
	if err != nil {
		h.Slots.Release(s)
		return nil, err
	}
	v := h.track(s, spec.Meta)
	v.authority = authorityOf(spec.Egress)
	loadFailed := false
	err = v.during(ctx, func(ctx context.Context) error {
		if !boot {
			err = s.VM.Restore(ctx)
			loadFailed = err != nil
		} else if !h.NoAgents {
			err = s.VM.Process().Console.WaitFor(ctx, agentapi.ReadyLine)
		}
		trace.Mark(ctx, "load")
		if err == nil {
			err = v.SetRateLimits(ctx, spec.RateLimits)
		}
		if err != nil || h.NoAgents || spec.Ungreeted {
			return err
		}
		v.linkRestored(spec.Guest)
		if err = v.identify(ctx, spec.Guest); err == nil && boot {
			err = v.mountDrives(ctx)
		}
		if err == nil {
			err = v.installAuthority(ctx, spec.Guest.Env)
		}
		if err != nil {
			return err
		}
		trace.Mark(ctx, "identity")
		defer trace.Mark(ctx, "mounts")
		if err := v.mountAndInit(ctx, spec, boot); err != nil || !spec.Guest.Entrypoint {
			return err
		}
		return v.runEntrypoint(ctx)
	})
	if err != nil {
		defer v.Destroy()
		if loadFailed && ctx.Err() == nil && s.Group.OOMKills() == 0 {
			// If storage was the cause, explainStart says that instead.
			err = rpc.Errorf(rpc.Unloadable, "the VMM cannot load capture %s: %v", spec.Capture, err)
		}
		return nil, h.explainStart(s.Name, err)
	}
	return v, nil
}

func (h *Host) takeSlot(ctx context.Context, spec Spec, boot bool) (*slot.Slot, error) {
	load := slot.Load{Capture: spec.Capture, Machine: spec.Meta.Machine, Boot: boot}
	if spec.Meta.Class != h.Class {
		return h.Slots.TakeOther(ctx, load, spec.Meta.Class)
	}
	return h.Slots.Take(ctx, load, spec.Shared)
}

// ExpectResume has the host get ready to restore a capture of the VM.
func (v *VM) ExpectResume(capture string) {
	if v.Meta.Class == v.host.Class {
		v.host.Slots.Expect(slot.Load{Capture: capture, Machine: v.Meta.Machine})
	}
}

// Adopt takes over the VM in a recovered slot. Call Resume next, since an earlier hostd can have
// left it stopped for a capture.
func (h *Host) Adopt(s *slot.Slot, meta Meta) *VM { return h.track(s, meta) }

// SetFaults ends the VMs of the given slots, now or as soon as they start, each for its reason.
func (h *Host) SetFaults(bySlot map[string]string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.faults = bySlot
	for name, reason := range bySlot {
		if v := h.running[name]; v != nil {
			v.process.Fail(reason)
		}
	}
}

// StorageLost ends every VM, because the storage server has died.
func (h *Host) StorageLost() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, v := range h.running {
		v.process.Fail(ReasonStorageLost)
	}
}

func (h *Host) track(s *slot.Slot, meta Meta) *VM {
	v := newVM(h, s, meta)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.running == nil {
		h.running = map[string]*VM{}
	}
	h.running[s.Name] = v
	if reason, ok := h.faults[s.Name]; ok {
		v.process.Fail(reason)
	}
	return v
}

func (h *Host) untrack(v *VM) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.running, v.slot.Name)
}

// EndedError is the error of a call on a VM that has ended by itself.
type EndedError struct{ End hostrpc.End }

func (e *EndedError) Error() string { return e.End.Reason }

// ErrDestroyed is the error of a call on a VM that was destroyed or abandoned.
var ErrDestroyed = errors.New("the VM was stopped")
