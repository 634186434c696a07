package sandbox

import (
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/warren-vm/warren/hostd/internal/sandbox/pressure"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// roomWait is how long a resume waits for other sandboxes to be paused.
	roomWait     = 20 * time.Second
	freeInterval = 10 * time.Second
	// exitTime is how long a killed VMM may take to free its memory.
	exitTime = 2 * time.Second
	// longFreeze is the time after which a guest's clock is not trusted to have run on.
	longFreeze = time.Minute
)

var parallelReclaims = max(4, runtime.NumCPU()/4)

// governor keeps the sandboxes within the host's memory.
type governor struct {
	latest    atomic.Pointer[pressure.Plan]
	replanned await.Signal
	committed atomic.Int64 // bytes that the VMs are configured with
	starting  atomic.Int64
	actions   *prometheus.CounterVec

	// Only Govern's goroutine uses the rest.
	evicting map[*instance]hostrpc.Eviction
	leftAt   time.Time // when the last of them went
	freedAt  time.Time
	turns    chan struct{}
	tasks    sync.WaitGroup
}

func (m *Manager) openGovernor() error {
	reading, err := m.cfg.Gauge.Read()
	if err != nil {
		return err
	}
	g := &m.governor
	g.evicting, g.turns = map[*instance]hostrpc.Eviction{}, make(chan struct{}, parallelReclaims)
	g.latest.Store(new(pressure.Decide(reading, nil)))
	g.actions = promauto.With(m.cfg.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "warren_host_memory_actions_total", Help: "What this host has done to save memory.",
	}, []string{"action"})
	for _, action := range []string{"reclaim", "refuse", "pause_idle", "freeze", "pause_busy"} {
		g.actions.WithLabelValues(action)
	}
	return nil
}

// MemoryStatus is the state of the host's memory.
type MemoryStatus struct {
	pressure.Reading
	Level pressure.Level
	// Committed is the bytes that the VMs are configured with, and MaxCommitted its limit.
	Committed, MaxCommitted int64
}

// Memory returns the latest status.
func (m *Manager) Memory() MemoryStatus {
	plan := m.governor.latest.Load()
	return MemoryStatus{plan.Reading, plan.Level, m.governor.committed.Load(), int64(m.cfg.Overcommit * float64(plan.Limit))}
}

// admitMemory returns rpc.Busy unless the host has room for the VM. Call started when the start has ended, with the VM or
// nil.
func (m *Manager) admitMemory(ctx context.Context, in *instance, req hostrpc.StartRequest, machine hostrpc.Machine) (started func(*microvm.VM), err error) {
	g, bytes := &m.governor, int64(machine.MemoryMiB)<<20
	if most := m.Memory().MaxCommitted; g.committed.Add(bytes) > most {
		err = rpc.Errorf(rpc.Busy, "the host's sandboxes may be configured with %d MiB together, which is its --overcommit of %g", most>>20, m.cfg.Overcommit)
	} else {
		err = g.awaitRoom(ctx, req.Resume)
	}
	if err != nil {
		g.committed.Add(-bytes)
		g.actions.WithLabelValues("refuse").Inc()
		m.cfg.Logger.Info("refused a sandbox for lack of memory", "sandbox", in.id.Sandbox, "error", err)
		return nil, err
	}
	in.ownMemory = !req.Shared
	g.starting.Add(1)
	return func(vm *microvm.VM) {
		g.starting.Add(-1)
		if vm != nil {
			m.commitMemory(in, vm)
		}
		g.committed.Add(-bytes)
	}, nil
}

// commitMemory counts a VM's configured memory until it ends.
func (m *Manager) commitMemory(in *instance, vm *microvm.VM) {
	bytes := int64(vm.Meta.Machine.MemoryMiB) << 20
	in.configured.Store(bytes)
	m.governor.committed.Add(bytes)
	context.AfterFunc(vm.Life(), func() { m.governor.committed.Add(-bytes) })
}

func (g *governor) awaitRoom(ctx context.Context, resume bool) error {
	for began := time.Now(); ; {
		replanned := g.replanned.Next()
		plan := g.latest.Load()
		if plan.Admits(int(g.starting.Load()), resume) {
			return nil
		}
		if !resume || time.Since(began) > roomWait {
			return rpc.Errorf(rpc.Busy, "the host is short of memory: %d of %d MiB are available", plan.Available>>20, plan.Limit>>20)
		}
		select {
		case <-replanned:
		case <-time.After(roomWait - time.Since(began)):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Govern applies the policy of package pressure until ctx ends. What it has frozen then stays so,
// until the next hostd adopts it.
func (m *Manager) Govern(ctx context.Context) {
	defer m.governor.tasks.Wait()
	for {
		began, wait := time.Now(), time.Second
		if reading, err := m.cfg.Gauge.Read(); err != nil {
			m.cfg.Logger.Error("cannot read the host's memory", "error", err)
		} else {
			m.govern(ctx, reading, began)
			wait = min(wait, max(reading.Interval(), 4*time.Since(began)))
		}
		if !await.Sleep(ctx, wait) {
			return
		}
	}
}

func (m *Manager) govern(ctx context.Context, reading pressure.Reading, now time.Time) {
	type running struct {
		*instance
		vm    *microvm.VM
		quiet time.Duration
	}
	m.mu.Lock()
	instances := slices.Collect(maps.Values(m.instances))
	m.mu.Unlock()
	var all []running
	var guests []pressure.Guest
	for _, in := range instances {
		if vm := in.running(); vm != nil {
			guest, quiet := in.activity.observe(in, vm, now)
			all, guests = append(all, running{in, vm, quiet}), append(guests, guest)
		}
	}
	freeing := m.noteEvictions()
	plan := pressure.Decide(reading, guests)
	for i, r := range all {
		if order := plan.Orders[i]; order != r.activity.order {
			if r.activity.beingPaused || freeing && order.Evict == hostrpc.EvictBusy {
				order.Evict = r.activity.order.Evict
			}
			m.applyOrder(r.instance, r.vm, order, now)
		}
		m.discardIfDue(ctx, r.instance, r.vm, now, r.quiet)
		m.reclaimIfQuiet(ctx, r.instance, r.vm, r.quiet, plan.Level >= pressure.Reclaiming)
	}
	m.publish(ctx, plan, now)
}

// noteEvictions logs the sandboxes that have been paused for memory, and reports whether their memory is still being freed.
func (m *Manager) noteEvictions() (freeing bool) {
	g := &m.governor
	for in, kind := range g.evicting {
		if in.running() == nil {
			delete(g.evicting, in)
			g.leftAt = time.Now()
			g.actions.WithLabelValues("pause_" + string(kind)).Inc()
			m.cfg.Logger.Warn("paused a sandbox for lack of memory", "sandbox", in.id.Sandbox, "state", kind, "mib", in.activity.private>>20)
		}
	}
	return time.Since(g.leftAt) < exitTime
}

func (m *Manager) applyOrder(in *instance, vm *microvm.VM, order pressure.Order, now time.Time) {
	g, a := &m.governor, &in.activity
	if order.Freeze != a.order.Freeze {
		m.adjustFreezer(in, vm, func(f *freezer) { f.wanted = order.Freeze })
		if order.Freeze {
			a.frozenAt = now
			g.actions.WithLabelValues("freeze").Inc()
			m.cfg.Logger.Warn("froze a growing sandbox for lack of memory", "sandbox", in.id.Sandbox, "mib", a.private>>20)
		} else {
			a.grewAt = now // it will go on where it stopped
			m.cfg.Logger.Info("thawed a sandbox", "sandbox", in.id.Sandbox, "after", now.Sub(a.frozenAt))
			if now.Sub(a.frozenAt) > longFreeze {
				m.correctClock(in.id)
			}
		}
	}
	if order.Evict != a.order.Evict {
		in.mu.Lock()
		in.evict = order.Evict
		in.mu.Unlock()
		if delete(g.evicting, in); order.Evict != "" {
			g.evicting[in] = order.Evict
			m.cfg.Changed()
		}
	}
	a.order = order
}

// reclaimIfQuiet frees a guest's caches, once in each quiet period.
func (m *Manager) reclaimIfQuiet(ctx context.Context, in *instance, vm *microvm.VM, quiet time.Duration, short bool) {
	g, a := &m.governor, &in.activity
	// The activity of the reclaim itself must not count as the start of a new quiet period.
	done := time.Since(a.reclaimedAt) < quiet+2*workWindow && a.ioBytes-a.ioBytesAtReclaim < minCacheGain && (a.reclaimedShort || !short)
	if done || quiet < workWindow || quiet < reclaimAfter && !short || a.order != (pressure.Order{}) || a.reclaiming.Load() {
		return
	}
	select {
	case g.turns <- struct{}{}:
	default:
		return
	}
	a.reclaimedAt, a.ioBytesAtReclaim, a.reclaimedShort = time.Now(), a.ioBytes, short
	a.reclaiming.Store(true)
	a.discards.ignoreReclaim(a.reclaimedAt, quiet)
	ioBytes, unknown, private := a.ioBytes, a.ioUnknown, a.private
	g.tasks.Go(func() {
		defer func() { a.reclaiming.Store(false); <-g.turns }()
		dropped, err := in.reclaim(ctx, vm, ioBytes, unknown, short)
		if dropped {
			g.actions.WithLabelValues("reclaim").Inc()
			m.cfg.Logger.Info("reclaimed an idle sandbox's page cache", "sandbox", in.id.Sandbox, "mib_before", private>>20)
		}
		if err != nil && ctx.Err() == nil && vm.Life().Err() == nil {
			m.cfg.Logger.Warn("cannot reclaim an idle sandbox's page cache", "sandbox", in.id.Sandbox, "error", err)
		}
	})
}

// publish makes the plan the one that admission and reports go by.
func (m *Manager) publish(ctx context.Context, plan pressure.Plan, now time.Time) {
	g := &m.governor
	last := g.latest.Swap(&plan)
	g.replanned.Raise()
	if plan.Level != last.Level {
		m.cfg.Logger.Info("memory pressure has changed", "pressure", plan.Level, "available_mib", plan.Available>>20, "limit_mib", plan.Limit>>20)
		m.cfg.Changed()
	}
	if plan.Level >= pressure.Reclaiming && now.Sub(g.freedAt) > freeInterval {
		g.freedAt = now
		g.tasks.Go(m.cfg.Host.Slots.FreeMemory)
		g.tasks.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, freeInterval)
			defer cancel()
			_, _ = storageapi.FreeMemory.Call(ctx, m.cfg.Host.Storage, rpc.Empty{}) // a server that is down holds nothing
		})
	}
}
