package sandbox

import (
	"sync"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
)

// brake freezes a VMM for lack of memory. It lets go during an operation, which needs the VMM or
// its guest to answer.
type brake struct {
	mu         sync.Mutex
	on         bool
	operations int
	frozen     bool
}

func (b *brake) released() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.operations > 0
}

// adjustBrake calls change under the brake's lock, and then freezes or thaws the VMM to match.
func (m *Manager) adjustBrake(in *instance, vm *microvm.VM, change func(*brake)) {
	b := &in.brake
	b.mu.Lock()
	defer b.mu.Unlock()
	change(b)
	freeze := b.on && b.operations == 0
	if freeze == b.frozen {
		return
	}
	signal := m.cfg.Leases.Thaw
	if b.frozen = freeze; freeze {
		signal = m.cfg.Leases.Freeze
	}
	if err := signal(vm.Slot()); err != nil {
		m.cfg.Logger.Error("cannot freeze or thaw a sandbox", "sandbox", in.id.Sandbox, "error", err)
	}
}

// releaseBrake lets a VMM run until done is called.
func (m *Manager) releaseBrake(in *instance, vm *microvm.VM) (done func()) {
	m.adjustBrake(in, vm, func(b *brake) { b.operations++ })
	return func() { m.adjustBrake(in, vm, func(b *brake) { b.operations-- }) }
}
