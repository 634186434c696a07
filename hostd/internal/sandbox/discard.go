package sandbox

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/microvm"
	"github.com/warren-vm/warren/hostd/internal/pressure"
)

const (
	// A guest's deleted files are discarded once it has been quiet for discardAfter, and every
	// discardInterval while it is not.
	discardAfter    = time.Second
	discardInterval = 30 * time.Second
)

// discards is what the governor remembers of taking a guest's deleted files out of its drives.
type discards struct {
	// beganAt is when the last discard began, or when the governor first saw the guest.
	beganAt time.Time
	running atomic.Bool
	// cpu and moved are what the VMM used during discards since it was last measured. They are not the
	// guest's own work.
	cpu, moved atomic.Int64
}

// due reports whether to discard now. A deletion writes next to nothing, so any activity since the
// last time counts. A guest that has become idle is left asleep.
func (d *discards) due(now time.Time, quiet time.Duration) bool {
	since := now.Sub(d.beganAt)
	return quiet < since && quiet < pressure.MinIdle && (quiet >= discardAfter || since >= discardInterval) && !d.running.Load()
}

// discardIfDue starts a discard only as a stretch of measurement begins, so that it ends within that stretch.
func (m *Manager) discardIfDue(ctx context.Context, in *instance, vm *microvm.VM, now time.Time, quiet time.Duration) {
	a, d := &in.appetite, &in.appetite.discards
	if !a.measuredAt.Equal(now) || !d.due(now, quiet) || a.order != (pressure.Order{}) || in.brake.released() {
		return
	}
	d.beganAt, a.discarding = now, true
	d.running.Store(true)
	cpuBefore, movedBefore := a.cpu, a.moved
	m.governor.chores.Go(func() {
		defer d.running.Store(false)
		vm.DiscardFreeBlocks(ctx)
		if time.Since(now) >= workStretch {
			return // the stretch may have been judged already
		}
		if cpu, err := vm.CPUTime(); err == nil {
			d.cpu.Store(int64(cpu - cpuBefore))
		}
		if moved, err := vm.MovedBytes(); err == nil {
			d.moved.Store(moved - movedBefore)
		}
	})
}
