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

// vmLease is an instance's lease. The zero value means that it needs none.
type vmLease struct {
	mu     sync.Mutex
	length time.Duration
	expiry lease.Instant
	// renewed is raised by each change.
	renewed await.Signal
}

func (l *vmLease) get() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.length
}

// await waits until the lease is valid or the VM has ended. It reports false if ctx ends or limit passes first.
func (l *vmLease) await(ctx context.Context, vm *microvm.VM, limit time.Duration) bool {
	for began := time.Now(); ; {
		l.mu.Lock()
		if l.length == 0 || l.expiry > lease.Now() {
			l.mu.Unlock()
			return true
		}
		renewed := l.renewed.Next()
		l.mu.Unlock()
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

// store writes the lease to the table. A length of 0 releases it. The caller holds mu.
func (l *vmLease) store(table lease.Table, slot string, length time.Duration, from lease.Instant) (thawed bool, err error) {
	if length == 0 {
		thawed, err = table.Release(slot)
	} else {
		thawed, err = table.Extend(slot, from+length)
	}
	if err != nil {
		return false, err
	}
	l.length, l.expiry = length, from+length
	l.renewed.Raise()
	return thawed, nil
}

// setLease starts or releases a VM's lease. It renews none. The caller holds op, and stores the record.
func (m *Manager) setLease(in *instance, vm *microvm.VM, length time.Duration) error {
	in.lease.mu.Lock()
	defer in.lease.mu.Unlock()
	if length == in.lease.length {
		return nil
	}
	_, err := in.lease.store(m.cfg.Leases, vm.Slot(), length, lease.Now())
	return err
}

// setLeaseAndClosed applies the request's Lease and Closed to a VM, and stores them in its record.
func (m *Manager) setLeaseAndClosed(in *instance, vm *microvm.VM, req hostrpc.UpdateRequest) error {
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
		in.lease.length, in.lease.expiry = in.record.Lease, expiry
		return
	}
	// hostd died while it changed the lease. The control plane got no reply, so it relies on no lease.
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

// renew extends the VM's lease, counting from the given instant, and reports whether that thawed the VM.
func (m *Manager) renew(in *instance, from lease.Instant) bool {
	vm, l := in.running(), &in.lease
	l.mu.Lock()
	defer l.mu.Unlock()
	if vm == nil || l.length == 0 || from+l.length <= max(l.expiry, lease.Now()) {
		return false
	}
	thawed, err := l.store(m.cfg.Leases, vm.Slot(), l.length, from)
	if err != nil {
		m.cfg.Logger.Error("cannot renew a lease", "sandbox", in.id.Sandbox, "error", err)
	}
	return thawed
}

// correctClock sets a guest's clock after a thaw. The clock catches up by itself only after a short freeze.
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
