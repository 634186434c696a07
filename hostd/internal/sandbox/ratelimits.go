package sandbox

import (
	"context"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// setRateLimits first records that the VM may have limits, so that after a crash the next hostd can still lift them.
func (m *Manager) setRateLimits(ctx context.Context, in *instance, vm *microvm.VM, limits hostrpc.RateLimits) error {
	if !limits.IsZero() && !in.record.Meta.RateLimited {
		next := in.record
		next.Meta.RateLimited = true
		if err := m.records.put(next); err != nil {
			return err
		}
		in.record = next
	}
	return vm.SetRateLimits(context.WithoutCancel(ctx), limits)
}
