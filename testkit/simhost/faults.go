package simhost

import "github.com/warren-vm/warren/internal/contract/hostrpc"

// Guests returns the VMs that run.
func (h *Host) Guests() []Guest {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.guests()
}

func (h *Host) guests() []Guest {
	var guests []Guest
	for _, v := range h.vms {
		if v.end == nil {
			guests = append(guests, v.Guest)
		}
	}
	return guests
}

// Holdings counts the host's VMs, ended ones included, and the captures that it holds.
func (h *Host) Holdings() (vms, captures int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.vms), len(h.held)
}

// Evict asks for the sandbox's VMs to be paused, as a host that is short of memory does.
func (h *Host) Evict(sandbox string, kind hostrpc.Eviction) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, v := range h.vms {
		if id.Sandbox == sandbox {
			v.evict = kind
		}
	}
}

// SetMemoryShort makes the host refuse all starts but resumes, or ends that.
func (h *Host) SetMemoryShort(short bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.memoryShort = short
}

// End ends the sandbox's VMs.
func (h *Host) End(sandbox string, cause hostrpc.Cause, reason string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, v := range h.vms {
		if id.Sandbox == sandbox {
			v.end = &hostrpc.End{Cause: cause, Reason: reason}
		}
	}
}

// Wipe loses every VM, and every capture that is not in the store.
func (h *Host) Wipe() {
	h.mu.Lock()
	defer h.mu.Unlock()
	clear(h.vms)
	h.order = nil
	clear(h.held)
}

// StallUploads keeps new captures of sandboxes from the store, or lets them all through.
func (h *Host) StallUploads(stalled bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stalled = stalled
	for id, img := range h.held {
		h.hold(id, img)
	}
}

// RefuseLoads makes the host's VMM refuse the captures that refuses picks. Nil ends that.
func (h *Host) RefuseLoads(refuses func(capture string) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.refusesLoad = refuses
}

// Upgrade changes the host's class.
func (h *Host) Upgrade(cpu string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.cfg.CPU = cpu
}

// UpgradeAndKeep is Upgrade for a host that can still restore its present class.
func (h *Host) UpgradeAndKeep(cpu string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.otherClasses, h.cfg.CPU = append(h.otherClasses, h.class()), cpu
}

// GainEgressProxy upgrades a host that had NoEgressProxy. Its VMs run on.
func (h *Host) GainEgressProxy() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.cfg.NoEgressProxy = false
}
