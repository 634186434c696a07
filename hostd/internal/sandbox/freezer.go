package sandbox

import (
	"sync"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
)

// freezer stops a VMM while memory is short. The VMM is thawed during an operation, which needs it to answer.
type freezer struct {
	mu         sync.Mutex
	wanted     bool
	operations int
	frozen     bool
}

func (f *freezer) inOperation() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.operations > 0
}

// adjustFreezer calls change under the freezer's lock, and then freezes or thaws the VMM to match.
func (m *Manager) adjustFreezer(in *instance, vm *microvm.VM, change func(*freezer)) {
	f := &in.freezer
	f.mu.Lock()
	defer f.mu.Unlock()
	change(f)
	freeze := f.wanted && f.operations == 0
	if freeze == f.frozen {
		return
	}
	signal := m.cfg.Leases.Thaw
	if f.frozen = freeze; freeze {
		signal = m.cfg.Leases.Freeze
	}
	if err := signal(vm.Slot()); err != nil {
		m.cfg.Logger.Error("cannot freeze or thaw a sandbox", "sandbox", in.id.Sandbox, "error", err)
	}
}

// thawForOperation lets a VMM run until done is called.
func (m *Manager) thawForOperation(in *instance, vm *microvm.VM) (done func()) {
	m.adjustFreezer(in, vm, func(f *freezer) { f.operations++ })
	return func() { m.adjustFreezer(in, vm, func(f *freezer) { f.operations-- }) }
}
