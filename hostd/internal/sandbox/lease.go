package sandbox

import (
	"context"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/lease"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// thawWait is how long a request or an operation waits for a frozen VM's lease to be renewed.
const thawWait = 10 * time.Second

var errFrozen = rpc.Errorf(rpc.Unavailable, "the sandbox is frozen until its host hears from the control plane")

// tenure is an instance's lease. The zero value is none.
type tenure struct {
	mu     sync.Mutex
	length time.Duration
	expiry lease.Instant
	// renewed is raised by each change.
	renewed await.Signal
}

func (t *tenure) get() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.length
}

// await reports whether the VM is free to run, or has ended, before ctx ends or limit has passed.
func (t *tenure) await(ctx context.Context, vm *microvm.VM, limit time.Duration) bool {
	for began := time.Now(); ; {
		t.mu.Lock()
		if t.length == 0 || t.expiry > lease.Now() {
			t.mu.Unlock()
			return true
		}
		renewed := t.renewed.Next()
		t.mu.Unlock()
		select {
		case <-renewed:
		case <-vm.Life().Done():
			return true
		case <-time.After(limit - time.Since(began)):
			return false
		case <-ctx.Done():
			return false
		}
	}
}

// store needs t.mu. A length of 0 releases the lease.
func (t *tenure) store(table lease.Table, slot string, length time.Duration, from lease.Instant) (thawed bool, err error) {
	if length == 0 {
		thawed, err = table.Release(slot)
	} else {
		thawed, err = table.Extend(slot, from+length)
	}
	if err != nil {
		return false, err
	}
	t.length, t.expiry = length, from+length
	t.renewed.Raise()
	return thawed, nil
}

// setLease starts or releases a VM's lease. It renews none. The caller holds op, and stores the record.
func (m *Manager) setLease(in *instance, vm *microvm.VM, length time.Duration) error {
	in.tenure.mu.Lock()
	defer in.tenure.mu.Unlock()
	if length == in.tenure.length {
		return nil
	}
	_, err := in.tenure.store(m.cfg.Leases, vm.Slot(), length, lease.Now())
	return err
}

// setFence gives a VM that has its record the lease and the state of the request.
func (m *Manager) setFence(in *instance, vm *microvm.VM, req hostrpc.UpdateRequest) error {
	if err := m.setLease(in, vm, req.Lease); err != nil || in.record.Lease == req.Lease && in.record.Closed == req.Closed {
		return err
	}
	next := in.record
	next.Lease, next.Closed = req.Lease, req.Closed
	if err := m.records.put(next); err != nil {
		return err
	}
	in.record = next
	in.closed.Store(req.Closed)
	return nil
}

// recallLease gives an adopted VM the lease that it had.
func (m *Manager) recallLease(in *instance) {
	if expiry, ok := m.cfg.Leases.Expiry(in.record.Slot); ok && in.record.Lease > 0 {
		in.tenure.length, in.tenure.expiry = in.record.Lease, expiry
		return
	}
	// hostd died in the middle of a change, which the control plane has not taken as done.
	in.record.Lease = 0
	if _, err := m.cfg.Leases.Release(in.record.Slot); err != nil {
		m.cfg.Logger.Error("cannot release a lease", "sandbox", in.id.Sandbox, "error", err)
	}
}

// Renewal is called before a report is sent. It returns the function that takes in the reply.
func (m *Manager) Renewal() func(hostrpc.ReportReply) {
	sent := lease.Now()
	return func(reply hostrpc.ReportReply) {
		for _, id := range reply.Renewed {
			if in := m.find(id); in != nil && m.renew(in, sent-reply.Age) {
				m.cfg.Logger.Info("thawed a sandbox whose lease was renewed", "sandbox", id.Sandbox)
				m.correctClock(id)
			}
		}
	}
}

// renew reports whether it has thawed the VM.
func (m *Manager) renew(in *instance, from lease.Instant) bool {
	vm, t := in.running(), &in.tenure
	t.mu.Lock()
	defer t.mu.Unlock()
	if vm == nil || t.length == 0 || from+t.length <= max(t.expiry, lease.Now()) {
		return false
	}
	thawed, err := t.store(m.cfg.Leases, vm.Slot(), t.length, from)
	if err != nil {
		m.cfg.Logger.Error("cannot renew a lease", "sandbox", in.id.Sandbox, "error", err)
	}
	return thawed
}

// correctClock follows a thaw. A guest counts the time that it was frozen by itself, unless that was long.
func (m *Manager) correctClock(id hostrpc.VM) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return
	}
	m.watchers.Go(func() {
		_ = m.withRunning(id, func(in *instance, vm *microvm.VM) error {
			defer in.holdTraffic()()
			vm.Resume(context.Background())
			return nil
		})
	})
}
