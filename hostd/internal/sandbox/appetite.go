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

	// A guest is at work through a stretch in which it uses workShare of a CPU, or moves workBytes.
	workStretch = 2 * time.Second
	workShare   = 0.03
	workBytes   = 256 << 10

	// reclaimAfter is how long a guest is quiet before its caches are dropped, if memory is not short.
	reclaimAfter = 30 * time.Second
	// minCacheGain is the least growth of a guest's page cache that is worth dropping it for.
	minCacheGain = 16 << 20
)

// appetite is what the governor remembers of a VM. It is all measured on the host, so an idle guest
// is left asleep.
type appetite struct {
	private, mark int64
	grewAt        time.Time

	measuredAt, workedAt time.Time
	cpu                  time.Duration
	moved                int64
	movedUnknown         bool // the kernel does not count it

	order    pressure.Order
	frozenAt time.Time
	leaving  bool // it is being paused, as the order asks

	reclaimedAt    time.Time
	reclaimedMoved int64
	reclaimedShort bool // memory was short then
	reclaiming     atomic.Bool
	// droppedAt is what moved was when the guest last dropped its cache.
	droppedAt atomic.Int64

	discards   discards
	discarding bool // a discard began with this stretch
}

// observe measures the VM, and returns it as the policy sees it and how long it has been quiet. A
// quiet guest can have open requests, as when a client waits for a command that sleeps.
func (a *appetite) observe(in *instance, vm *microvm.VM, now time.Time) (g pressure.Guest, quiet time.Duration) {
	if private, err := vm.PrivateBytes(); err == nil {
		a.private, a.mark = private, min(a.mark, private)
	}
	if a.private-a.mark >= growthBytes {
		if a.mark, a.grewAt = a.private, now; !a.discarding {
			a.workedAt = now
		}
	}
	if elapsed := now.Sub(a.measuredAt); elapsed >= workStretch {
		cpu, _ := vm.CPUTime() // fails only if the VM has ended
		moved, err := vm.MovedBytes()
		ownCPU, ownMoved := cpu-a.cpu-time.Duration(a.discards.cpu.Swap(0)), moved-a.moved-a.discards.moved.Swap(0)
		if a.measuredAt.IsZero() {
			a.workedAt, a.discards.coveredUntil = now, now
		} else if float64(ownCPU) > workShare*float64(elapsed) || ownMoved > workBytes {
			a.workedAt = now
		}
		a.discarding = false
		a.measuredAt, a.cpu, a.moved, a.movedUnknown = now, cpu, moved, err != nil
	}

	g = pressure.Guest{Private: a.private, Configured: in.configured.Load(), Growing: now.Sub(a.grewAt) < growthTime, Order: a.order}
	if a.order.Freeze {
		g.FrozenFor, a.workedAt = now.Sub(a.frozenAt), now
	}
	a.leaving = a.order.Evict != "" && in.brake.released()
	in.mu.Lock()
	defer in.mu.Unlock()
	quiet = min(now.Sub(a.workedAt), now.Sub(in.lastUsed))
	if g.Called = in.requests > 0; !g.Called {
		g.Idle = quiet
	}
	if a.leaving && a.order.Evict == hostrpc.EvictIdle {
		g.Idle = pressure.MinIdle // the capture is not its own work
	}
	return g, quiet
}

// reclaim drops the caches that a quiet guest's work has left in it and on the host. It reports
// whether it dropped the guest's.
//
// A template's page cache is shared, and costs a sandbox nothing until it has to read it again. So
// unless memory is short, the cache stays while most of it can be the template's.
func (in *instance) reclaim(ctx context.Context, vm *microvm.VM, moved int64, unknown, short bool) (dropped bool, _ error) {
	gain := moved - in.appetite.droppedAt.Load()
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
		in.appetite.droppedAt.Store(moved)
	}
	return dropped, vm.DropHostCache(!in.ownMemory)
}
