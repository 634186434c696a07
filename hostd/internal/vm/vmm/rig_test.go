package vmm_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/build"
	"github.com/warren-vm/warren/hostd/internal/setup/platform"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/cgroup"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
)

// The tests of this package are the drivers' conformance suite. WARREN_TEST_VMM chooses the driver.
func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

var machine = hostrpc.Machine{CPUs: 1, MemoryMiB: 256, DiskMiB: hostrpc.BaseDiskMiB}

// rig is a host without hostd's daemon: a driver, real slots and a real storage server.
type rig struct {
	maker *slot.Maker
	host  *microvm.Host

	server    *os.Process // the storage server
	baseImage string
}

const template = "template"

var (
	sharedRig *rig
	rigOnce   sync.Once
)

// newRig returns the rig that all tests share. It ends with the tests' namespaces.
func newRig(t *testing.T) *rig {
	t.Helper()
	testnet.Require(t)
	rigOnce.Do(func() { sharedRig = startRig(t) })
	if sharedRig == nil {
		t.Fatal("the rig did not start")
	}
	return sharedRig
}

func startRig(t *testing.T) *rig {
	r := emptyRig(t, "host, with a comma", storageapi.FUSE)
	built := must(build.New(r.host, r.baseImage, t.TempDir(), 1).Build(t.Context(), hostrpc.BuildRequest{Capture: template, Machine: machine}, func(hostrpc.BuildOutput) {}))(t)
	if built.Failure != "" {
		t.Fatal(built.Failure)
	}
	return r
}

// emptyRig returns a rig of its own, which has no template.
func emptyRig(t *testing.T, name string, block storageapi.Block) *rig {
	ctx, dir := t.Context(), filepath.Join(testnet.Dir(), name)
	p := must(platform.Load(ctx, platform.Options{
		VMM: harness.VMM(), AssetsDir: os.Getenv("WARREN_ASSETS_DIR"), Agent: harness.Bin(t, "warren-guest"),
	}))(t)
	if why := p.Driver.Traits().SlowCaptures; why != nil && harness.Lab() {
		t.Fatal(why) // the lab's kernel has all that is needed
	}
	server := must(os.StartProcess(harness.Bin(t, "warren-hostd"), []string{"warren-hostd", "volumes", "--data-dir", dir},
		&os.ProcAttr{Files: []*os.File{nil, nil, os.Stderr}}))(t)
	storage := storageapi.NewClient(dir)
	harness.Eventually(t, func() error {
		_, err := storageapi.Configure.Call(ctx, storage, storageapi.Config{ClusterID: "test", Store: dir + "/store", CacheBytes: 4 << 30})
		return err
	})
	r := &rig{server: server, baseImage: p.BaseImage, maker: &slot.Maker{
		Dir: dir, Driver: p.Driver, Files: slot.ServedFiles{Dir: dir, Client: storage, Block: block}, Logger: slog.Default(),
		Cgroups: must(cgroup.Open(testnet.CgroupParent()))(t),
		Network: must(network.Open(network.Config{Range: network.DefaultRange, Owner: dir, Logger: slog.Default()}))(t),
	}}
	r.host = &microvm.Host{Slots: slot.NewPool(r.maker, 0, 0), Class: p.Driver.Class(), Kernel: p.Kernel, Storage: storage, Logger: slog.Default()}
	return r
}

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

func (r *rig) restore(t *testing.T, capture string) *microvm.VM {
	t.Helper()
	return r.start(t, capture, nil)
}

func (r *rig) boot(t *testing.T, capture string, m hostrpc.Machine) *microvm.VM {
	t.Helper()
	return r.start(t, capture, &m)
}

func (r *rig) start(t *testing.T, capture string, boot *hostrpc.Machine) *microvm.VM {
	t.Helper()
	spec := microvm.Spec{Source: must(microvm.Describe(t.Context(), r.host.Storage, capture))(t), Boot: boot != nil}
	if boot != nil {
		spec.Meta.Machine = *boot
	}
	spec.Guest.Sandbox = "guest"
	vm := must(r.host.Start(t.Context(), spec))(t)
	t.Cleanup(vm.Destroy)
	return vm
}

// pid returns the process ID of the VM's VMM.
func (r *rig) pid(t *testing.T, vm *microvm.VM) int {
	t.Helper()
	text := must(os.ReadFile(filepath.Join(r.maker.Dir, "slots", vm.Slot(), "pid")))(t)
	var pid int
	must(fmt.Sscan(string(text), &pid))(t)
	return pid
}

func capture(t *testing.T, vm *microvm.VM, o microvm.CaptureOptions) string {
	t.Helper()
	id := strings.ToLower(rand.Text())
	if err := vm.Capture(t.Context(), id, o); err != nil {
		t.Fatal(err)
	}
	return id
}

// sh runs a script as root, without the cost of a login shell, and returns its trimmed output.
func sh(t *testing.T, vm *microvm.VM, script string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), harness.Scale(10*time.Minute))
	defer cancel()
	var out bytes.Buffer
	exit, err := vm.Envd().Run(ctx, envd.Command{Cmd: "/bin/sh", Args: []string{"-ec", script}, User: "root"}, &out, &out)
	if err != nil || exit.Code != 0 {
		t.Fatalf("%s\n%s: %v\n%s", script, exit.Status, vm.Explain(err), &out)
	}
	return strings.TrimSpace(out.String())
}

// ending waits for the VM to end by itself.
func ending(t *testing.T, vm *microvm.VM) hostrpc.End {
	t.Helper()
	select {
	case <-vm.Life().Done():
	case <-time.After(harness.Scale(time.Minute)):
		t.Fatal("the VM still runs")
	}
	ended, ok := errors.AsType[*microvm.EndedError](context.Cause(vm.Life()))
	if !ok {
		t.Fatal(context.Cause(vm.Life()))
	}
	return ended.End
}
