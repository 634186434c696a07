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

// discards is the governor's state for freeing the blocks of a guest's deleted files.
type discards struct {
	// coveredUntil is usually when the last discard began. Only activity after it makes another one due.
	coveredUntil time.Time
	running      atomic.Bool
	// cpu and ioBytes are what discards have cost the VMM since the last measurement. They do not count as the guest's
	// work.
	cpu, ioBytes atomic.Int64
}

// due reports whether to discard now. A deletion writes almost nothing, so any activity since the last discard counts. A
// guest that has become idle is not woken.
func (d *discards) due(now time.Time, quiet time.Duration) bool {
	since := now.Sub(d.coveredUntil)
	return quiet < since && quiet < pressure.MinIdle && (quiet >= discardAfter || since >= discardInterval) && !d.running.Load()
}

// ignoreReclaim keeps the work of a reclaim that begins now from making a discard due.
func (d *discards) ignoreReclaim(now time.Time, quiet time.Duration) {
	if quiet >= now.Sub(d.coveredUntil) {
		d.coveredUntil = now.Add(2 * workWindow)
	}
}

// discardIfDue starts a discard only at the start of a measurement window, so that its cost falls within that window.
func (m *Manager) discardIfDue(ctx context.Context, in *instance, vm *microvm.VM, now time.Time, quiet time.Duration) {
	a, d := &in.activity, &in.activity.discards
	if !a.measuredAt.Equal(now) || !d.due(now, quiet) || a.order != (pressure.Order{}) || in.freezer.inOperation() {
		return
	}
	d.coveredUntil, a.discarding = now, true
	d.running.Store(true)
	cpuBefore, ioBefore := a.cpu, a.ioBytes
	m.governor.tasks.Go(func() {
		defer d.running.Store(false)
		vm.DiscardFreeBlocks(ctx)
		if time.Since(now) >= workWindow {
			return // the window may have been judged already
		}
		if cpu, err := vm.CPUTime(); err == nil {
			d.cpu.Store(int64(cpu - cpuBefore))
		}
		if ioBytes, err := vm.IOBytes(); err == nil {
			d.ioBytes.Store(ioBytes - ioBefore)
		}
	})
}
