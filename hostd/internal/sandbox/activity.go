package sandbox

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/sandbox/pressure"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	// A guest is growing for growthTime after it has taken another growthBytes.
	growthBytes = 1 << 20
	growthTime  = 2 * time.Second

	// A guest counts as working during a window in which it uses workShare of a CPU, or does workBytes of I/O.
	workWindow = 2 * time.Second
	workShare  = 0.03
	workBytes  = 256 << 10

	// reclaimAfter is how long a guest is quiet before its caches are dropped, if memory is not short.
	reclaimAfter = 30 * time.Second
	// minCacheGain is the least growth of a guest's page cache that is worth dropping it for.
	minCacheGain = 16 << 20
)

// activity is what the governor remembers of a VM's memory, CPU and I/O. All of it is measured on the host, so that an idle
// guest is not woken.
type activity struct {
	private, growthBase int64
	grewAt              time.Time

	measuredAt, workedAt time.Time
	cpu                  time.Duration
	ioBytes              int64
	ioUnknown            bool // the kernel does not count it

	order       pressure.Order
	frozenAt    time.Time
	beingPaused bool // it is being paused, as the order asks

	reclaimedAt      time.Time
	ioBytesAtReclaim int64
	reclaimedShort   bool // memory was short then
	reclaiming       atomic.Bool
	// ioBytesAtCacheDrop is the guest's total I/O when it last dropped its page cache.
	ioBytesAtCacheDrop atomic.Int64

	discards   discards
	discarding bool // a discard began with this window
}

// observe measures the VM, and returns it as the policy sees it and how long it has been quiet. A
// quiet guest can have open requests, as when a client waits for a command that sleeps.
func (a *activity) observe(in *instance, vm *microvm.VM, now time.Time) (g pressure.Guest, quiet time.Duration) {
	if private, err := vm.PrivateBytes(); err == nil {
		a.private, a.growthBase = private, min(a.growthBase, private)
	}
	if a.private-a.growthBase >= growthBytes {
		if a.growthBase, a.grewAt = a.private, now; !a.discarding {
			a.workedAt = now
		}
	}
	if elapsed := now.Sub(a.measuredAt); elapsed >= workWindow {
		cpu, _ := vm.CPUTime() // fails only if the VM has ended
		ioBytes, err := vm.IOBytes()
		ownCPU, ownIO := cpu-a.cpu-time.Duration(a.discards.cpu.Swap(0)), ioBytes-a.ioBytes-a.discards.ioBytes.Swap(0)
		if a.measuredAt.IsZero() {
			a.workedAt, a.discards.coveredUntil = now, now
		} else if float64(ownCPU) > workShare*float64(elapsed) || ownIO > workBytes {
			a.workedAt = now
		}
		a.discarding = false
		a.measuredAt, a.cpu, a.ioBytes, a.ioUnknown = now, cpu, ioBytes, err != nil
	}

	g = pressure.Guest{Private: a.private, Configured: in.configured.Load(), Growing: now.Sub(a.grewAt) < growthTime, Order: a.order}
	if a.order.Freeze {
		g.FrozenFor, a.workedAt = now.Sub(a.frozenAt), now
	}
	a.beingPaused = a.order.Evict != "" && in.freezer.inOperation()
	in.mu.Lock()
	defer in.mu.Unlock()
	quiet = min(now.Sub(a.workedAt), now.Sub(in.lastUsed))
	if g.Called = in.requests > 0; !g.Called {
		g.Idle = quiet
	}
	if a.beingPaused && a.order.Evict == hostrpc.EvictIdle {
		g.Idle = pressure.MinIdle // the capture is not its own work
	}
	return g, quiet
}

// reclaim frees a quiet guest's page cache, and the host's cached pages of its memory file. It reports whether it dropped
// the guest's cache.
//
// The page cache inherited from a template is shared, so keeping it is free and dropping it costs reads. Unless memory is
// short, the guest's cache is therefore kept while the guest's own I/O can explain little of it.
func (in *instance) reclaim(ctx context.Context, vm *microvm.VM, ioBytes int64, unknown, short bool) (dropped bool, _ error) {
	gain := ioBytes - in.activity.ioBytesAtCacheDrop.Load()
	if dropped = unknown || gain >= minCacheGain; dropped && !short {
		metrics, err := vm.Metrics(ctx)
		if err != nil {
			return false, err
		}
		dropped = unknown || gain >= metrics.MemoryCacheBytes/4
	}
	if dropped {
		if err := vm.DropGuestCache(ctx); err != nil {
			return false, err
		}
		in.activity.ioBytesAtCacheDrop.Store(ioBytes)
	}
	return dropped, vm.DropHostCache(!in.ownMemory)
}
