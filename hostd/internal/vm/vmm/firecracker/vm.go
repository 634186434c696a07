package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Where a jail has its kernel, until the guest has booted.
const (
	kernelPath    = "/vmlinux"
	initramfsPath = "/initramfs"
)

// iface is the ID of the network device.
const iface = "eth0"

type vm struct {
	root       string // the jail, as the host sees it
	jail       vmm.Jail
	kernelArgs string
	process    *vmm.Process
	api        *api
	onDevices  bool   // some drives are block devices
	method     Method // that the VMM was launched for
	layout     layout
	captured   bool // since its start
}

func jailPath(name string) string { return path.Join(filesDir, name) }

func (v *vm) Boot(ctx context.Context, m hostrpc.Machine, k vmm.Kernel) error {
	files := map[string]string{k.Image: kernelPath}
	source := &models.BootSource{KernelImagePath: new(kernelPath), BootArgs: v.kernelArgs}
	if k.Initramfs != "" {
		files[k.Initramfs], source.InitrdPath = initramfsPath, initramfsPath
	}
	for from, to := range files {
		if err := copyFile(from, v.root+to); err != nil {
			return err
		}
		defer os.Remove(v.root + to)
	}
	if err := v.configure(ctx, m, source); err != nil {
		return v.failed(ctx, "configure the machine", err)
	}
	if v.jail.IsDevice(0) {
		if err := v.process.BypassPageCache(); err != nil {
			return err
		}
	}
	_, err := v.api.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).
		WithInfo(&models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}))
	return v.failed(ctx, "boot", err)
}

// configure describes the machine. Its devices and their order are frozen into every capture.
func (v *vm) configure(ctx context.Context, m hostrpc.Machine, source *models.BootSource) error {
	_, err := v.api.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).
		WithBody(&models.MachineConfiguration{VcpuCount: new(int64(m.CPUs)), MemSizeMib: new(int64(m.MemoryMiB)), TrackDirtyPages: true}))
	if err != nil {
		return err
	}
	if err := v.api.put(ctx, "/cpu-config", withoutVirtualization); err != nil {
		return err
	}
	_, err = v.api.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(source))
	if err != nil {
		return err
	}
	for i := range storageapi.Drives {
		id := storageapi.DriveFile(i)
		_, err = v.api.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(id).
			WithBody(&models.Drive{DriveID: &id, PathOnHost: new(jailPath(id)), IsReadOnly: new(v.jail.ReadOnly(i)), IsRootDevice: new(false)}))
		if err != nil {
			return err
		}
	}
	if v.jail.Tap != "" {
		_, err = v.api.PutGuestNetworkInterfaceByID(operations.NewPutGuestNetworkInterfaceByIDParamsWithContext(ctx).WithIfaceID(iface).
			WithBody(&models.NetworkInterface{IfaceID: new(iface), HostDevName: &v.jail.Tap, GuestMac: agentapi.GuestMAC}))
		if err != nil {
			return err
		}
	}
	return v.api.put(ctx, "/balloon", balloon{DeflateOnOOM: true, FreePageReporting: true})
}

// Prepare has little to do, since Firecracker learns its machine from the capture.
func (v *vm) Prepare(context.Context, hostrpc.Machine) error {
	v.onDevices = v.jail.IsDevice(0)
	return nil
}

func (v *vm) Restore(ctx context.Context) error {
	atOnce := v.method == Diff && !v.onDevices // nothing must happen between the load and the resume
	err := v.failed(ctx, "restore", v.api.put(ctx, "/snapshot/load", snapshotLoad{
		SnapshotPath: jailPath(storageapi.StateFile),
		MemBackend:   memoryBackend{Type: "File", Path: jailPath(storageapi.MemoryFile)},
		// A snapshot does not keep this setting.
		TrackDirtyPages: v.method != CopyTracked,
		ResumeVM:        atOnce,
	}))
	if err != nil || atOnce {
		return err
	}
	if err = v.noteLayout(); err == nil && v.onDevices {
		err = v.process.BypassPageCache()
	}
	if err != nil {
		return err
	}
	return v.Resume(ctx)
}

func (v *vm) Pause(ctx context.Context) error { return v.setState(ctx, models.VMStatePaused) }

func (v *vm) Resume(ctx context.Context) error { return v.setState(ctx, models.VMStateResumed) }

func (v *vm) setState(ctx context.Context, state string) error {
	defer v.process.EndIfStalled(stallLimit, "its state was set to "+state)()
	_, err := v.api.PatchVM(operations.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return v.failed(ctx, "set the state to "+state, err)
}

// failed describes an API call's error, if it had one.
func (v *vm) failed(ctx context.Context, action string, err error) error {
	if err == nil {
		return nil
	}
	_, unanswered := errors.AsType[*url.Error](err)
	err = fmt.Errorf("tell Firecracker to %s: %w", action, err)
	if unanswered {
		return v.process.Explain(ctx, err)
	}
	return err
}

func (v *vm) Process() *vmm.Process { return v.process }

func (v *vm) Close() {
	v.api.connections.CloseIdleConnections()
	v.process.Close()
}

// copyFile makes a file that any user can read. A copy, unlike a link, gives the jail no hold on
// the original.
func copyFile(from, to string) error {
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer src.Close()
	dst, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return err
	}
	_, err = io.Copy(dst, src)
	return errors.Join(err, dst.Chmod(0o444), dst.Close())
}
