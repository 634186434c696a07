package simhost

import (
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Seed starts a VM as if the control plane had asked for it. It is for a benchmark that gives the
// control plane the sandbox's record in another way.
func (h *Host) Seed(req hostrpc.StartRequest) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	_, err := h.start(req)
	return err
}

// SetIdle makes it seem that the VM's last request ended that long ago.
func (h *Host) SetIdle(id hostrpc.VM, idle time.Duration) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	v, err := h.running(id)
	if err == nil {
		v.lastUsed = time.Now().Add(-idle)
	}
	return err
}
