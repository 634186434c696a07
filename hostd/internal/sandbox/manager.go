// Package sandbox does what the control plane asks of a host's VMs, remembers them across a
// restart of hostd, and passes traffic to them.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/warren-vm/warren/hostd/internal/sandbox/pressure"
	"github.com/warren-vm/warren/hostd/internal/sandbox/usage"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/lease"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/internal/trace"
)

// tombstoneLifetime is how long a Stop is remembered, in case it has overtaken its Start.
const tombstoneLifetime = time.Minute

// uploadHeadStart is the longest that the slot for a resume waits for the pause's upload.
const uploadHeadStart = 2 * time.Second

// Config is what a Manager works with.
type Config struct {
	// Dir holds the VMs' records.
	Dir    string
	Host   *microvm.Host
	MaxVMs int
	Leases lease.Table
	Gauge  *pressure.Gauge
	// Overcommit bounds the VMs' configured memory, as a multiple of the gauge's limit.
	Overcommit float64
	Metrics    prometheus.Registerer
	// Changed is called when a VM has ended or is to be paused, or memory pressure has changed.
	Changed func()
	Logger  *slog.Logger
}

// Manager implements hostrpc's methods for VMs. It is safe for concurrent use.
type Manager struct {
	cfg      Config
	records  records
	watchers sync.WaitGroup
	governor governor
	usage    *usage.Outbox
	disk     atomic.Pointer[storageapi.Disk] // nil until SetDisk

	mu         sync.Mutex
	instances  map[hostrpc.VM]*instance
	tombstones map[hostrpc.VM]time.Time
	closed     bool
	// refuseUntil is set by RefuseStartsFor.
	refuseUntil time.Time
}

var errClosed = rpc.Errorf(rpc.Unavailable, "hostd is shutting down")

// Start implements hostrpc.Start.
func (m *Manager) Start(ctx context.Context, req hostrpc.StartRequest) error {
	if err := hostrpc.CheckID("sandbox", req.Sandbox); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancel(nil)
	in := newInstance(req.VM, cancel)
	in.op.Lock()
	defer in.op.Unlock()
	if repeated, err := m.admit(in); err != nil {
		return err
	} else if repeated {
		return m.withRunning(req.VM, func(*instance, *microvm.VM) error { return nil })
	}

	vm, err := m.launch(ctx, in, req)
	if err != nil {
		m.mu.Lock()
		delete(m.instances, req.VM)
		m.mu.Unlock()
		return fmt.Errorf("start sandbox %s: %w", req.Sandbox, err)
	}
	trace.Mark(ctx, "record")
	in.env = guestEnv(req.VM, req.Settings)
	in.digest.Store(req.Digest())
	m.run(in, vm)
	if req.Entrypoint {
		in.noteCall()
	}
	return nil
}

// admit registers a new instance. It reports true instead if the VM is already known, as after a repeated Start.
func (m *Manager) admit(in *instance) (repeated bool, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, stopped := m.tombstones[in.id]
	switch {
	case m.closed:
		return false, errClosed
	case stopped:
		return false, rpc.Errorf(rpc.Conflict, "sandbox %s was stopped before it started", in.id.Sandbox)
	case m.instances[in.id] != nil:
		return true, nil
	case time.Now().Before(m.refuseUntil):
		return false, errStopping
	case len(m.instances) >= m.cfg.MaxVMs && m.countLive() >= m.cfg.MaxVMs:
		return false, rpc.Errorf(rpc.Busy, "the host already runs its limit of %d sandboxes", m.cfg.MaxVMs)
	}
	m.instances[in.id] = in
	return false, nil
}

func (m *Manager) countLive() (n int) {
	for _, in := range m.instances {
		if status, _ := in.status(); status.End == nil {
			n++
		}
	}
	return n
}

func (m *Manager) launch(ctx context.Context, in *instance, req hostrpc.StartRequest) (*microvm.VM, error) {
	if err := m.admitDisk(req); err != nil {
		return nil, err
	}
	source, err := microvm.Describe(ctx, m.cfg.Host.Storage, req.Capture)
	if err != nil {
		return nil, err
	}
	trace.Mark(ctx, "describe")
	started, err := m.admitMemory(ctx, in, req, source.Meta.Machine)
	if err != nil {
		return nil, err
	}
	source.Meta.FreshFrom = ""
	vm, err := m.cfg.Host.Start(ctx, microvm.Spec{
		Source: source, Boot: req.Boot, RunInit: true, Shared: req.Shared, Egress: req.Egress, RateLimits: req.RateLimits,
		Guest: microvm.Guest{VM: req.VM, Env: guestEnv(req.VM, req.Settings), Mounts: req.Mounts, Entrypoint: req.Entrypoint},
	})
	started(vm)
	if err != nil {
		return nil, err
	}
	in.record = record{VM: req.VM, Slot: vm.Slot(), Meta: vm.Meta, Egress: recordedEgress(req.Egress), Lease: req.Lease}
	if err := errors.Join(m.setLease(in, vm, req.Lease), m.records.put(in.record)); err != nil {
		vm.Destroy()
		return nil, err
	}
	return vm, nil
}

func guestEnv(vm hostrpc.VM, s hostrpc.Settings) map[string]string {
	env := map[string]string{}
	maps.Copy(env, s.Env)
	env["E2B_SANDBOX"] = "true"
	env["E2B_SANDBOX_ID"] = vm.Sandbox
	env["E2B_TEMPLATE_ID"] = s.TemplateID
	return env
}

// run opens an instance to traffic, and records its end if the VM exits by itself.
func (m *Manager) run(in *instance, vm *microvm.VM) {
	m.track(in, vm)
	in.setRunning(vm)
	m.watchers.Go(func() { in.sampleWhileBusy(vm) })
	m.watchers.Go(func() {
		<-vm.Life().Done()
		if _, ok := errors.AsType[*microvm.EndedError](context.Cause(vm.Life())); ok {
			in.op.Lock()
			defer in.op.Unlock()
			m.recordExit(in)
		}
	})
}

// recordExit records the end of an instance whose VM has exited by itself, if it has. The caller holds op.
func (m *Manager) recordExit(in *instance) {
	vm := in.running()
	if vm == nil {
		return // paused or stopped meanwhile
	}
	ended, ok := errors.AsType[*microvm.EndedError](context.Cause(vm.Life()))
	if !ok {
		return
	}
	m.cfg.Logger.Warn("sandbox ended", "sandbox", in.id.Sandbox, "cause", ended.End.Cause, "reason", ended.End.Reason)
	if err := m.records.put(record{VM: in.id, End: &ended.End}); err != nil {
		m.cfg.Logger.Error("cannot record a sandbox's end", "sandbox", in.id.Sandbox, "error", err)
	}
	in.setEnded(ended.End)
	vm.Destroy()
	m.cfg.Changed()
}

func (m *Manager) find(id hostrpc.VM) *instance {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.instances[id]
}

func notRunning(id hostrpc.VM) error {
	return rpc.Errorf(rpc.NotFound, "sandbox %s does not run on this host", id.Sandbox)
}

// withRunning calls f once the VM's earlier operations are over, if it still runs.
func (m *Manager) withRunning(id hostrpc.VM, f func(*instance, *microvm.VM) error) error {
	in := m.find(id)
	if in == nil {
		return notRunning(id)
	}
	if vm := in.running(); vm != nil && !in.lease.await(context.Background(), vm, thawWait) {
		return errFrozen
	}
	in.op.Lock()
	defer in.op.Unlock()
	vm := in.running()
	if vm == nil {
		return notRunning(id)
	}
	if errors.Is(context.Cause(vm.Life()), microvm.ErrDestroyed) {
		return errClosed
	}
	defer m.thawForOperation(in, vm)()
	return f(in, vm)
}

// Capture implements hostrpc.Capture.
func (m *Manager) Capture(ctx context.Context, req hostrpc.CaptureRequest) (size hostrpc.CaptureSize, err error) {
	ctx = context.WithoutCancel(ctx)
	err = m.withRunning(req.VM, func(in *instance, vm *microvm.VM) error {
		// Hold requests, so that none reaches a guest whose clock is behind, or that is about to be paused.
		defer in.holdTraffic()()
		in.awaitQuiet(req.Grace)
		trace.Mark(ctx, "hold")
		o := microvm.CaptureOptions{DiskOnly: req.DiskOnly, Hurry: req.Hurry, Size: &size}
		if req.Pause {
			defer in.usage.Load().SettleForPause()()
			o.Final = func() error {
				end := hostrpc.End{Cause: hostrpc.Paused, Capture: req.Capture, DiskOnly: req.DiskOnly, Resume: req.Resume || in.pauseWanted.Load(), Size: size}
				if err := m.records.put(record{VM: req.VM, End: &end}); err != nil {
					return err
				}
				trace.Mark(ctx, "record")
				crashpoint.Reach("capture-recorded")
				in.setEnded(end)
				vm.Destroy()
				if req.Soon && !req.DiskOnly {
					m.expectResume(ctx, vm, req)
				}
				trace.Mark(ctx, "kill")
				return nil
			}
		}
		if err := m.captureMakingRoom(ctx, vm, req.Capture, o); err != nil {
			return fmt.Errorf("capture sandbox %s: %w", req.Sandbox, err)
		}
		return nil
	})
	return size, err
}

// expectResume has a slot filled for a VM that was just paused. If the caller waits for the upload,
// that gets the cores first, since no resume comes before the answer.
func (m *Manager) expectResume(ctx context.Context, vm *microvm.VM, req hostrpc.CaptureRequest) {
	if !req.Hurry {
		vm.ExpectResume(req.Capture)
		return
	}
	m.watchers.Go(func() {
		ctx, cancel := context.WithTimeout(trace.Without(ctx), uploadHeadStart)
		defer cancel()
		_, _ = hostrpc.WaitDurable.Call(ctx, m.cfg.Host.Storage, hostrpc.CaptureRef{Capture: req.Capture}) // the caller gets the outcome
		vm.ExpectResume(req.Capture)
	})
}

// Stop implements hostrpc.Stop.
func (m *Manager) Stop(_ context.Context, id hostrpc.VM) error {
	m.mu.Lock()
	in := m.instances[id]
	m.tombstones[id] = time.Now()
	m.mu.Unlock()
	if in == nil {
		return nil
	}
	in.interrupt()
	in.op.Lock()
	defer in.op.Unlock()
	in.interrupt() // a start can have finished meanwhile
	in.setEnded(hostrpc.End{Cause: hostrpc.PlatformFault, Reason: microvm.ErrDestroyed.Error()})
	m.mu.Lock()
	delete(m.instances, id)
	m.mu.Unlock()
	return m.records.remove(id)
}

// Inspect implements hostrpc.Inspect.
func (m *Manager) Inspect(_ context.Context, id hostrpc.VM) (hostrpc.VMStatus, error) {
	if in := m.find(id); in != nil {
		in.op.Lock()
		defer in.op.Unlock()
		m.recordExit(in) // a caller whose stream the exit has cut can come before the VM's watcher
		if status, started := in.status(); started && m.find(id) == in {
			return status, nil
		}
	}
	return hostrpc.VMStatus{}, notRunning(id)
}

// Statuses describes every VM that has started. It also expires tombstones, since it is called regularly.
func (m *Manager) Statuses() []hostrpc.VMStatus {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.tombstones, func(_ hostrpc.VM, at time.Time) bool { return time.Since(at) > tombstoneLifetime })
	all := make([]hostrpc.VMStatus, 0, len(m.instances))
	for _, in := range m.instances {
		if status, started := in.status(); started {
			all = append(all, status)
		}
	}
	return all
}
