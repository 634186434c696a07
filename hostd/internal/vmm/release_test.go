package vmm_test

import (
	"context"
	"errors"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/microvm"
	"github.com/warren-vm/warren/hostd/internal/slot"
	"github.com/warren-vm/warren/hostd/internal/vmm"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

// upgraded stands for a later release of the VMM, which can restore nothing that this one captured.
type upgraded struct{ vmm.Driver }

func (upgraded) Open(context.Context, vmm.Jail) (vmm.VM, error) {
	return nil, errors.New("the wrong release was started")
}

func TestACaptureIsRestoredByTheReleaseThatMadeIt(t *testing.T) {
	r := newRig(t)
	made := r.maker.Driver
	later := made.Class()
	later.Version = "99"
	maker := &slot.Maker{
		Dir: r.maker.Dir, Driver: upgraded{made}, Network: r.maker.Network, Cgroups: r.maker.Cgroups, Volumes: r.maker.Volumes, Logger: r.maker.Logger,
	}
	host := &microvm.Host{Slots: slot.NewPool(maker, 0, 0), Class: later, Kernel: r.host.Kernel, Volumes: r.host.Volumes, Logger: r.host.Logger}
	defer host.Slots.Close()
	spec := microvm.Spec{Source: must(microvm.Describe(t.Context(), host.Volumes, template))(t), Shared: true}
	spec.Guest.Sandbox = "guest"
	if _, err := host.Start(t.Context(), spec); !errors.Is(err, rpc.Invalid) {
		t.Fatalf("without that release: %v", err)
	}

	maker.OtherDrivers = map[hostrpc.Class]vmm.Driver{made.Class(): made}
	vm := must(host.Start(t.Context(), spec))(t)
	defer vm.Destroy()
	sh(t, vm, "true")
	if got := must(microvm.Describe(t.Context(), host.Volumes, capture(t, vm, microvm.CaptureOptions{})))(t).Meta.Class; got != made.Class() {
		t.Errorf("its next capture has the class %v", got)
	}
}
