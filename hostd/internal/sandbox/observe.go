package sandbox

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	sampleInterval = 5 * time.Second
	maxSamples     = 720
	// busyShare is the part of one CPU above which a guest is sampled though nobody calls it.
	busyShare = 0.05
)

// meter holds a VM's samples. CPU use is measured on the host, so an idle guest is left asleep.
type meter struct {
	mu      sync.Mutex
	samples []hostrpc.Sample
	// cpu is the VMM's CPU time at since, and share is the part of one CPU that it used in the interval before.
	since time.Time
	cpu   time.Duration
	share float64
}

// measure updates share and starts a new interval, unless the last one is too short to tell anything.
func (m *meter) measure(vm *microvm.VM) {
	cpu, err := vm.CPUTime()
	if elapsed := time.Since(m.since); err == nil && elapsed >= 100*time.Millisecond {
		if !m.since.IsZero() {
			m.share = float64(cpu-m.cpu) / float64(elapsed)
		}
		m.since, m.cpu = time.Now(), cpu
	}
}

func (in *instance) sample(ctx context.Context, vm *microvm.VM) error {
	g, err := vm.Metrics(ctx)
	if err != nil {
		return err
	}
	in.usage.Load().NoteMemory(g.MemoryUsedBytes)
	m := &in.meter
	if len(m.samples) == maxSamples {
		m.samples = slices.Delete(m.samples, 0, 1)
	}
	m.samples = append(m.samples, hostrpc.Sample{
		At: time.Now().UTC(), CPUUsedPercent: min(100, 100*m.share/float64(max(g.CPUCount, 1))),
		MemoryTotalBytes: g.MemoryTotalBytes, MemoryUsedBytes: g.MemoryUsedBytes, MemoryCacheBytes: g.MemoryCacheBytes,
		DiskTotalBytes: g.DiskTotalBytes, DiskUsedBytes: g.DiskUsedBytes,
	})
	return nil
}

func (m *meter) age() time.Duration {
	if len(m.samples) == 0 {
		return sampleInterval
	}
	return time.Since(m.samples[len(m.samples)-1].At)
}

// sampleWhileBusy samples a guest after each interval in which it got a request or used the CPU.
// It returns when the VM ends.
func (in *instance) sampleWhileBusy(vm *microvm.VM) {
	ticker := time.NewTicker(sampleInterval)
	defer ticker.Stop()
	for first := true; ; first = false {
		in.meter.mu.Lock()
		in.meter.measure(vm)
		if called := in.called.Swap(false); !first && (called || in.meter.share > busyShare) && in.meter.age() > sampleInterval/2 {
			_ = in.sample(vm.Life(), vm) // leaves a gap; a caller of Metrics is told the cause
		}
		in.meter.mu.Unlock()
		select {
		case <-ticker.C:
		case <-vm.Life().Done():
			return
		}
	}
}

// observed returns a running VM, once the operations on it so far are over.
func (m *Manager) observed(id hostrpc.VM) (in *instance, vm *microvm.VM, err error) {
	err = m.withRunning(id, func(i *instance, v *microvm.VM) error {
		in, vm = i, v
		return nil
	})
	return in, vm, err
}

// Metrics implements hostrpc.Metrics.
func (m *Manager) Metrics(ctx context.Context, id hostrpc.VM) ([]hostrpc.Sample, error) {
	in, vm, err := m.observed(id)
	if err != nil {
		return nil, err
	}
	in.meter.mu.Lock()
	defer in.meter.mu.Unlock()
	if in.meter.age() >= sampleInterval {
		in.meter.measure(vm)
		if err := in.sample(ctx, vm); err != nil {
			return nil, err
		}
	}
	return slices.Clone(in.meter.samples), nil
}

// Journal implements hostrpc.Journal.
func (m *Manager) Journal(ctx context.Context, id hostrpc.VM) ([]hostrpc.Event, error) {
	_, vm, err := m.observed(id)
	if err != nil {
		return nil, err
	}
	return vm.Journal(ctx)
}
