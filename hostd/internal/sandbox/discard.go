package sandbox

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/sandbox/pressure"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
)

const (
	// A guest's deleted files are discarded once it has been quiet for discardAfter, and every
	// discardInterval while it is not.
	discardAfter    = time.Second
	discardInterval = 30 * time.Second
)

// discards is what the governor remembers of taking a guest's deleted files out of its drives.
type discards struct {
	// coveredUntil is the time after which the guest's activity calls for a discard. Mostly it is when the
	// last one began.
	coveredUntil time.Time
	running      atomic.Bool
	// cpu and moved are what the VMM used during discards since it was last measured. They are not the
	// guest's own work.
	cpu, moved atomic.Int64
}

// due reports whether to discard now. A deletion writes next to nothing, so any activity since the
// last time counts. A guest that has become idle is left asleep.
func (d *discards) due(now time.Time, quiet time.Duration) bool {
	since := now.Sub(d.coveredUntil)
	return quiet < since && quiet < pressure.MinIdle && (quiet >= discardAfter || since >= discardInterval) && !d.running.Load()
}

// ignoreReclaim keeps the work of a reclaim that begins now from making a discard due.
func (d *discards) ignoreReclaim(now time.Time, quiet time.Duration) {
	if quiet >= now.Sub(d.coveredUntil) {
		d.coveredUntil = now.Add(2 * workStretch)
	}
}

// discardIfDue starts a discard only as a stretch of measurement begins, so that it ends within that stretch.
func (m *Manager) discardIfDue(ctx context.Context, in *instance, vm *microvm.VM, now time.Time, quiet time.Duration) {
	a, d := &in.appetite, &in.appetite.discards
	if !a.measuredAt.Equal(now) || !d.due(now, quiet) || a.order != (pressure.Order{}) || in.brake.released() {
		return
	}
	d.coveredUntil, a.discarding = now, true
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
