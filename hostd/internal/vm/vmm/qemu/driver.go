// Package qemu runs guests on QEMU's microvm machine with software emulation. It is for machines
// without KVM, and is not a security boundary.
package qemu

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/emulation"
)

// Executable is looked up on PATH.
const Executable = "qemu-system-x86_64"

// translationCacheMiB bounds the emulator's translated code, which each VM has for itself.
const translationCacheMiB = 32

// Driver implements vmm.Driver.
type Driver struct {
	path       string
	release    int // 702 for 7.2
	class      hostrpc.Class
	kernelArgs string

	// SaveUnchanged makes a capture copy every private page without looking at it, as a
	// benchmark's floor does.
	SaveUnchanged bool
}

var versionPattern = regexp.MustCompile(`version ((\d+)\.(\d+))`)

// New finds QEMU and learns its version.
func New(ctx context.Context) (*Driver, error) {
	path, err := exec.LookPath(Executable)
	if err != nil {
		return nil, fmt.Errorf("%w; install QEMU (Debian's package is qemu-system-x86)", err)
	}
	out, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("run %s --version: %w", path, err)
	}
	m := versionPattern.FindStringSubmatch(string(out))
	if m == nil {
		return nil, fmt.Errorf("%s --version printed no version: %.100q", path, out)
	}
	major, _ := strconv.Atoi(m[2])
	minor, _ := strconv.Atoi(m[3])
	d := &Driver{path: path, release: major*100 + minor}
	if d.release < 702 {
		return nil, fmt.Errorf("%s is QEMU %s, and 7.2 or later is needed", path, m[1])
	}
	// An emulated guest counts the host's TSC, so the host's processor is part of the class too.
	cpu, err := vmm.CPUModel()
	if err != nil {
		return nil, err
	}
	d.class = hostrpc.Class{VMM: "qemu", Version: m[1], Accelerator: "tcg", Arch: runtime.GOARCH, CPU: cpu}
	workarounds, err := emulation.KernelArgs()
	if err != nil {
		return nil, err
	}
	// Mitigations for speculative execution have no effect under emulation, and slow it.
	d.kernelArgs = vmm.KernelArgs("reboot=t", "mitigations=off", workarounds)
	return d, nil
}

// Class implements vmm.Driver.
func (d *Driver) Class() hostrpc.Class { return d.class }

// Traits implements vmm.Driver.
func (d *Driver) Traits() vmm.Traits {
	return vmm.Traits{OverheadMiB: 256, LenientMemory: true, Enforces: hostrpc.RateLimits{DiskMiBps: 1, DiskIOPS: 1}}
}

// Open implements vmm.Driver. QEMU needs its machine at launch, so nothing starts yet.
func (d *Driver) Open(_ context.Context, jail vmm.Jail) (vmm.VM, error) {
	return &vm{driver: d, jail: jail}, nil
}

// Adopt implements vmm.Driver.
func (d *Driver) Adopt(_ context.Context, jail vmm.Jail, p *vmm.Process) (vmm.VM, error) {
	return &vm{driver: d, jail: jail, process: p}, nil
}

// machineArgs describes the machine. Its devices and their order are frozen into every capture.
// Files are named relative to the slot's directory, since QEMU opens them again after its chroot.
func (d *Driver) machineArgs(jail vmm.Jail, m hostrpc.Machine) []string {
	accelerator := fmt.Sprintf("tcg,tb-size=%d", translationCacheMiB)
	if d.release < 801 {
		// With a thread for each vCPU, one can keep running a translation of code that another has changed.
		accelerator += ",thread=single"
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-machine", "microvm,memory-backend=mem,pit=off,pic=off,rtc=on,suppress-vmdesc=on",
		"-global", "migration.send-configuration=off", // a stream of device state alone has none
		"-accel", accelerator,
		// With ERMS a guest copies and clears memory by "rep movsb", which the emulator does a byte at a time.
		"-cpu", "max,-svm,-la57,-erms", "-smp", strconv.Itoa(m.CPUs), "-m", strconv.Itoa(m.MemoryMiB),
		"-object", fmt.Sprintf("memory-backend-file,id=mem,share=off,size=%dM,mem-path=%s", m.MemoryMiB, storageapi.MemoryFile),
		"-chardev", "socket,id=qmp,fd=3,server=on,wait=off", "-mon", "chardev=qmp,mode=control",
	}
	for i := range storageapi.Drives {
		// On an I/O error the guest is stopped before it can see it. A write to a read-only drive is
		// the guest's own error.
		writes := "discard=unmap,werror=stop"
		if jail.ReadOnly(i) {
			writes = "read-only=on,werror=report"
		}
		if jail.IsDevice(i) {
			writes += ",cache.direct=on"
		}
		args = append(args,
			"-drive", fmt.Sprintf("if=none,id=disk%d,format=raw,cache=unsafe,rerror=stop,%s,auto-read-only=off,file.locking=off,file=%s", i, writes, storageapi.DriveFile(i)),
			"-device", fmt.Sprintf("virtio-blk-device,drive=disk%d", i))
	}
	args = append(args,
		"-netdev", "tap,id=net,script=no,downscript=no,ifname="+jail.Tap,
		"-device", "virtio-net-device,netdev=net,guest_announce=off,mac="+agentapi.GuestMAC,
		"-device", "virtio-balloon-device,free-page-reporting=on,deflate-on-oom=on")

	// QEMU opens its files as root, then shuts itself into the slot's directory.
	user := fmt.Sprintf("%d:%d", jail.UID, jail.UID)
	switch {
	case d.release >= 901:
		return append(args, "-run-with", "user="+user+",chroot=.")
	case d.release >= 801:
		return append(args, "-runas", user, "-run-with", "chroot=.")
	default:
		return append(args, "-runas", user, "-chroot", ".")
	}
}
