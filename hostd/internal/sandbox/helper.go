package sandbox

import (
	"context"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// StartHelper starts a VM that is no sandbox, and that the caller destroys. Its memory is admitted and counted as a new
// sandbox's is, so the error is rpc.Busy if the host has no room.
func (m *Manager) StartHelper(ctx context.Context, spec microvm.Spec) (*microvm.VM, error) {
	started, err := m.admitMemory(ctx, newInstance(spec.Guest.VM, nil), hostrpc.StartRequest{}, spec.Meta.Machine)
	if err != nil {
		return nil, err
	}
	vm, err := m.cfg.Host.Start(ctx, spec)
	started(vm)
	return vm, err
}
