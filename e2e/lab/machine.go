//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/internal/machine/emulation"
	"github.com/warren-vm/warren/internal/machine/initramfs"
)

// The machine's drives, in the order of their PCI slots.
const (
	rootDrive    = "/dev/vda"
	payloadDrive = "/dev/vdb"
	assetsDrive  = "/dev/vdc"
	scratchDrive = "/dev/vdd"
	swapDrive    = "/dev/vde"
)

// bootModules are needed before the root is mounted, or to make a device node. The kernel loads
// any other, such as veth or nftables', when it is first used.
var bootModules = []string{"virtio_blk", "kvm_amd", "tun", "loop"}

// prepareMachine makes the lab's disks in dir, and returns the command that boots it. The root is
// the base image, under an overlay that is thrown away.
func prepareMachine(ctx context.Context, o options, dir string) (*exec.Cmd, plan, error) {
	var p plan
	qemu, err := exec.LookPath("qemu-system-x86_64")
	if err != nil {
		return nil, p, fmt.Errorf("%w: run `sudo make deps`", err)
	}
	debian := assetdir.DebianIn(o.assetsDir)
	payload, assets, scratch, swap := filepath.Join(dir, "payload"), filepath.Join(dir, "assets"), filepath.Join(dir, "scratch"), filepath.Join(dir, "swap")
	archive := filepath.Join(dir, "initramfs")

	var kernelArgs string
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		kernelArgs, err = emulation.KernelArgs()
		return err
	})
	group.Go(func() (err error) {
		if p, err = stagePayload(ctx, o, payload+".d"); err != nil {
			return err
		}
		return makeDisk(ctx, payload, payload+".d")
	})
	group.Go(func() error { return makeInitramfs(ctx, debian, archive) })
	group.Go(func() error { return makeDisk(ctx, assets, string(debian)) })
	group.Go(func() error { return makeDisk(ctx, scratch, "") })
	group.Go(func() error { return makeSwap(swap) })
	if err := group.Wait(); err != nil {
		return nil, p, err
	}

	kernelArgs += " console=ttyS0 panic=-1 oops=panic mitigations=off init_on_alloc=0 no_timer_check"
	if o.systemd {
		kernelArgs += systemdKernelArgs
	}
	if !o.console {
		kernelArgs += " quiet"
	}
	// Nested guests turn XSAVE off, and a program that saw AVX in CPUID would then die of SIGILL.
	const cpu = "max,-avx,-avx2,-fma,-f16c,-vaes,-erms"
	cmd := exec.Command(qemu, "-M", "q35,sata=off,smbus=off,i8042=off", "-accel", "tcg", "-cpu", cpu,
		"-smp", strconv.Itoa(o.cpus), "-m", strconv.Itoa(o.memoryMiB),
		"-nodefaults", "-no-user-config", "-display", "none", "-nic", "none", "-no-reboot",
		"-kernel", debian.Kernel(), "-initrd", archive, "-append", kernelArgs,
		"-chardev", "file,id=console,path=/dev/stderr", "-serial", "chardev:console",
		"-chardev", "file,id=events,path=/dev/stdout", "-device", "virtio-serial-pci,max_ports=2",
		"-device", "virtserialport,chardev=events,nr=1")
	for i, disk := range []string{debian.BaseImage(), payload, assets, scratch, swap} {
		drive := fmt.Sprintf("if=none,id=d%d,format=raw,cache=unsafe,discard=unmap,file=%s", i, strings.ReplaceAll(disk, ",", ",,"))
		if i == 0 {
			drive += ",snapshot=on"
		}
		cmd.Args = append(cmd.Args, "-drive", drive, "-device", fmt.Sprintf("virtio-blk-pci,drive=d%d", i))
	}
	cmd.Env = append(os.Environ(), "TMPDIR="+dir) // for the overlay
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	return cmd, p, nil
}

// makeInitramfs makes a static build of this program the machine's init.
func makeInitramfs(ctx context.Context, debian assetdir.Debian, path string) error {
	_, err := goTool(ctx, "build", "-buildvcs=false", "-ldflags=-s -w", "-o", path, "github.com/warren-vm/warren/e2e/lab")
	if err != nil {
		return err
	}
	program, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	tree, err := debian.ModuleTree()
	if err != nil {
		return err
	}
	archive, err := initramfs.Build(program, tree, bootModules...)
	if err != nil {
		return err
	}
	return os.WriteFile(path, archive, 0o600)
}
