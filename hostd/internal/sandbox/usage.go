package sandbox

import (
	"context"
	"path/filepath"

	"github.com/warren-vm/warren/hostd/internal/sandbox/usage"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// openUsage opens the outbox, whose file lies beside the directory of the VMs' records.
func (m *Manager) openUsage(stillRuns func(hostrpc.VM) bool) (err error) {
	m.usage, err = usage.Open(filepath.Join(filepath.Dir(m.cfg.Dir), "activity.jsonl"), stillRuns, m.cfg.Logger)
	return err
}

// track begins to follow what a VM does and uses. It comes before the instance is opened to traffic.
func (m *Manager) track(in *instance, vm *microvm.VM) {
	run := m.usage.Track(in.id, vm)
	in.usage.Store(run)
	m.watchers.Go(func() { run.Watch(vm.Life()) })
}

// TakeActivity implements hostrpc.TakeActivity.
func (m *Manager) TakeActivity(ctx context.Context, req hostrpc.ActivityRequest) (hostrpc.ActivityReply, error) {
	return m.usage.Take(ctx, req)
}

// noteCall says that a request for the guest has begun or ended.
func (in *instance) noteCall() {
	if run := in.usage.Load(); run != nil {
		run.Called()
	}
}

// endUsage tells the control plane of all that is known of a VM that is about to be destroyed.
func (in *instance) endUsage() {
	if run := in.usage.Load(); run != nil {
		run.End()
	}
}

// endUsageAsking is endUsage for a VM that still runs. It first asks the guest, unless that cannot answer.
func (in *instance) endUsageAsking(vm *microvm.VM) {
	in.mu.Lock()
	capturing := in.held != nil
	in.mu.Unlock()
	in.freezer.mu.Lock()
	frozen := in.freezer.frozen
	in.freezer.mu.Unlock()
	if !capturing && !frozen && vm.Life().Err() == nil && in.lease.await(context.Background(), vm, 0) {
		defer in.usage.Load().Settle()()
	}
	in.endUsage()
}
