package vmm_test

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/build"
	"github.com/warren-vm/warren/hostd/internal/setup/platform"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/testsize"
)

// upgraded stands for a later release of the VMM, which can restore nothing that this one captured.
type upgraded struct{ vmm.Driver }

func (upgraded) Open(context.Context, vmm.Jail) (vmm.VM, error) {
	return nil, errors.New("the wrong release was started")
}

// hostWith returns a second host that shares all but its driver and its class with the rig's.
func (r *rig) hostWith(t *testing.T, driver vmm.Driver, class hostrpc.Class) (*microvm.Host, *slot.Maker) {
	maker := &slot.Maker{
		Dir: r.maker.Dir, Driver: driver, Network: r.maker.Network, Cgroups: r.maker.Cgroups, Files: r.maker.Files, Logger: r.maker.Logger,
	}
	host := &microvm.Host{Slots: slot.NewPool(maker, 0, 0), Class: class, Kernel: r.host.Kernel, Storage: r.host.Storage, Logger: r.host.Logger}
	t.Cleanup(host.Slots.Close)
	return host, maker
}

func (r *rig) specOf(t *testing.T, capture string) microvm.Spec {
	spec := microvm.Spec{Source: must(microvm.Describe(t.Context(), r.host.Storage, capture))(t)}
	spec.Guest.Sandbox = "guest"
	return spec
}

func TestACaptureIsRestoredByTheReleaseThatMadeIt(t *testing.T) {
	r := newRig(t)
	made := r.maker.Driver
	later := made.Class()
	later.Version = "99"
	host, maker := r.hostWith(t, upgraded{made}, later)
	spec := r.specOf(t, template)
	if _, err := host.Start(t.Context(), spec); !errors.Is(err, rpc.Invalid) {
		t.Fatalf("without that release: %v", err)
	}

	maker.OtherDrivers = map[hostrpc.Class]vmm.Driver{made.Class(): made}
	vm := must(host.Start(t.Context(), spec))(t)
	defer vm.Destroy()
	sh(t, vm, "true")
	if got := must(microvm.Describe(t.Context(), host.Storage, capture(t, vm, microvm.CaptureOptions{})))(t).Meta.Class; got != made.Class() {
		t.Errorf("its next capture has the class %v", got)
	}
}

func TestACaptureThatIsClassedByTheProcessorsModelIsRestored(t *testing.T) {
	r := newRig(t)
	own := r.maker.Driver.Class()
	if own.VMM != "firecracker" {
		t.Skip("only Firecracker's class has a second name")
	}
	if want := must(vmm.KVMProcessor())(t); own.CPU != want {
		t.Fatalf("the host's class has the processor %q, want %q", own.CPU, want)
	}
	byModel := own
	byModel.CPU = must(vmm.CPUModel())(t)
	// This is what hostd has after it adopts a VM that the first release started.
	adopted := r.restore(t, template)
	adopted.Meta.Class = byModel
	sh(t, adopted, "echo kept > /dev/shm/mark")
	spec := r.specOf(t, capture(t, adopted, microvm.CaptureOptions{}))

	host, maker := r.hostWith(t, r.maker.Driver, own)
	maker.OtherDrivers = platform.OtherReleases(t.Context(), os.Getenv("WARREN_ASSETS_DIR"), r.maker.Driver, host.Logger)
	vm := must(host.Start(t.Context(), spec))(t)
	defer vm.Destroy()
	if got := sh(t, vm, "cat /dev/shm/mark"); got != "kept" || vm.Meta.Class != byModel {
		t.Errorf("it has the mark %q and the class %v", got, vm.Meta.Class)
	}
}

// refusing is a driver whose VMMs refuse every load, because they are asked for it twice.
type refusing struct{ vmm.Driver }

type refusingVM struct{ vmm.VM }

func (d refusing) Open(ctx context.Context, jail vmm.Jail) (vmm.VM, error) {
	vm, err := d.Driver.Open(ctx, jail)
	if err != nil {
		return nil, err
	}
	return refusingVM{vm}, nil
}

func (v refusingVM) Restore(ctx context.Context) error {
	return errors.Join(v.VM.Restore(ctx), v.VM.Restore(ctx))
}

func TestALoadThatTheVMMRefusesHasItsOwnError(t *testing.T) {
	r := newRig(t)
	host, _ := r.hostWith(t, refusing{r.maker.Driver}, r.host.Class)
	if _, err := host.Start(t.Context(), r.specOf(t, template)); !errors.Is(err, rpc.Unloadable) {
		t.Errorf("got %v, want %v", err, rpc.Unloadable)
	}
}

func TestABuildBootsItsParentIfTheVMMRefusesIt(t *testing.T) {
	testsize.OnlyFullOrLab(t, "it costs a boot")
	r := newRig(t)
	fresh := r.restore(t, template)
	fresh.Meta.FreshFrom = r.host.Kernel.ID
	req := hostrpc.BuildRequest{From: capture(t, fresh, microvm.CaptureOptions{}), Machine: machine}
	host, _ := r.hostWith(t, refusing{r.maker.Driver}, r.host.Class)
	if result, err := build.New(host, "", t.TempDir(), 1).Build(t.Context(), req, func(hostrpc.BuildOutput) {}); err != nil || result.Failure != "" {
		t.Errorf("got %+v, %v", result, err)
	}
}
