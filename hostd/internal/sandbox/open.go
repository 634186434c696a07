package sandbox

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Open adopts the VMs that an earlier hostd left running, and clears away whatever else it left.
// served lists the storage server's slots.
func Open(ctx context.Context, cfg Config, maker *slot.Maker, served []storageapi.SlotStatus) (*Manager, error) {
	m := &Manager{
		cfg: cfg, records: records(cfg.Dir),
		instances: map[hostrpc.VM]*instance{}, tombstones: map[hostrpc.VM]time.Time{},
	}
	if err := m.openGovernor(); err != nil {
		return nil, err
	}
	all, err := m.records.load()
	if err != nil {
		return nil, err
	}
	faults := map[string]string{}
	for _, s := range served {
		faults[s.Name] = s.Fault
	}
	wanted := map[string]bool{}
	for _, r := range all {
		fault, isServed := faults[r.Slot]
		wanted[r.Slot] = r.End == nil && isServed && fault == ""
	}
	slots, err := maker.Recover(ctx, func(name string) bool { return wanted[name] })
	if err != nil {
		return nil, err
	}

	if err := m.openUsage(func(id hostrpc.VM) bool { return all[id].End == nil && slots[all[id].Slot] != nil }); err != nil {
		return nil, err
	}
	for id, r := range all {
		in := newInstance(id, func(error) {})
		m.instances[id] = in
		switch fault, isServed := faults[r.Slot]; {
		case r.End != nil:
			in.setEnded(*r.End)
		case slots[r.Slot] != nil:
			in.record = r
			m.adopt(ctx, in, slots[r.Slot], r.Meta)
		case !isServed:
			in.setEnded(hostrpc.End{Cause: hostrpc.PlatformFault, Reason: microvm.ReasonStorageLost + ", or the host restarted"})
		case fault != "":
			in.setEnded(hostrpc.End{Cause: hostrpc.PlatformFault, Reason: fault})
		default:
			in.setEnded(hostrpc.End{Cause: hostrpc.PlatformFault, Reason: "the VM ended while hostd was not running"})
		}
	}
	return m, nil
}

// adopt resumes a VM in the background, so that one slow or frozen guest does not hold up the host.
func (m *Manager) adopt(ctx context.Context, in *instance, s *slot.Slot, meta microvm.Meta) {
	vm := m.cfg.Host.Adopt(s, meta)
	vm.Relink(in.id)
	if err := vm.RecallEgress(in.id.Sandbox, in.record.Egress); err != nil {
		m.cfg.Logger.Error("the sandbox has no DNS until its rules are set again", "sandbox", in.id.Sandbox, "error", err)
	}
	m.recallLease(in)
	m.commitMemory(in, vm)
	m.adjustFreezer(in, vm, func(f *freezer) { f.frozen = true }) // as the last hostd may have left it
	in.closed.Store(in.record.Closed)
	ctx, in.cancelStart = context.WithCancelCause(context.WithoutCancel(ctx))
	in.op.Lock()
	release := in.holdTraffic()
	m.run(in, vm)
	m.watchers.Go(func() {
		defer in.op.Unlock()
		defer release()
		vm.AbortCapture(ctx) // the last hostd may have died in one
		if in.lease.await(ctx, vm, math.MaxInt64) {
			defer m.thawForOperation(in, vm)()
			vm.Resume(ctx)
		}
	})
}

// Close waits for the operations in flight. It then leaves the VMs running for the next hostd or,
// with stop, ends them.
func (m *Manager) Close(stop bool) {
	m.mu.Lock()
	m.closed = true
	all := slices.Collect(maps.Values(m.instances))
	m.mu.Unlock()

	var g errgroup.Group
	g.SetLimit(64)
	for _, in := range all {
		g.Go(func() error {
			in.cancelStart(errClosed)
			in.op.Lock()
			defer in.op.Unlock()
			switch vm := in.running(); {
			case vm == nil:
			case stop:
				end := hostrpc.End{Cause: hostrpc.PlatformFault, Reason: "the host was shut down"}
				in.setEnded(end)
				vm.Destroy()
				return m.records.put(record{VM: in.id, End: &end})
			default:
				vm.Abandon()
			}
			return nil
		})
	}
	if err := g.Wait(); err != nil {
		m.cfg.Logger.Error("cannot record a sandbox's end", "error", err)
	}
	m.watchers.Wait()
	m.usage.Close()
}
