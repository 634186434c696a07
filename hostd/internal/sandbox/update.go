package sandbox

import (
	"context"
	"maps"
	"reflect"

	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Update implements hostrpc.Update.
func (m *Manager) Update(ctx context.Context, req hostrpc.UpdateRequest) error {
	return m.withRunning(req.VM, func(in *instance, vm *microvm.VM) error {
		in.digest.Store(0) // until the VM has all of the settings
		if err := m.setLeaseAndClosed(in, vm, req); err != nil || req.Closed {
			return err
		}
		if err := m.applySettings(context.WithoutCancel(ctx), in, vm, req); err != nil {
			return err
		}
		in.digest.Store(req.Digest())
		return nil
	})
}

// applySettings begins with what the host enforces, so that this holds even if the guest does not answer.
func (m *Manager) applySettings(ctx context.Context, in *instance, vm *microvm.VM, req hostrpc.UpdateRequest) error {
	if err := m.setEgress(in, vm, req.Egress); err != nil {
		return err
	}
	if err := m.setRateLimits(ctx, in, vm, req.RateLimits); err != nil {
		return err
	}
	if !req.KeepIdle {
		in.touch()
	}
	if err := in.configureGuest(ctx, vm, req.Settings); err != nil || !req.Entrypoint {
		return err
	}
	return vm.RunEntrypoint(ctx)
}

// configureGuest gives the guest its variables, and the authority that its header rules need, unless it has them.
func (in *instance) configureGuest(ctx context.Context, vm *microvm.VM, s hostrpc.Settings) error {
	env := guestEnv(in.id, s)
	newAuthority, err := vm.Trust(ctx, s.Egress, env)
	if err != nil || !newAuthority && maps.Equal(env, in.env) {
		return err
	}
	in.env = nil // unknown if the call fails
	if err := vm.Configure(ctx, env); err != nil {
		return err
	}
	in.env = env
	return nil
}

// setEgress applies and records egress rules. Rules that need the proxy are recorded before they are applied, and others
// after, so that after a crash the next hostd never answers lookups that the proxy should judge.
func (m *Manager) setEgress(in *instance, vm *microvm.VM, e hostrpc.Egress) error {
	next := in.record
	next.Egress = recordedEgress(e)
	save := func() (err error) {
		if !reflect.DeepEqual(next.Egress, in.record.Egress) {
			if err = m.records.put(next); err == nil {
				in.record = next
			}
		}
		return err
	}
	if next.Egress != nil {
		if err := save(); err != nil {
			return err
		}
	}
	if err := vm.SetEgress(e); err != nil {
		return err
	}
	return save()
}
