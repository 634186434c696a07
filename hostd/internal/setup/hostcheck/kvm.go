package hostcheck

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// checkKVM judges the state of KVM, given the value of --vmm.
func checkKVM(state KVMState, flag string, root, customKernel bool) Result {
	const emulator = "the emulator, which is slow and not a security boundary"
	fix := "turn on virtualization in the firmware (in a VM, nested virtualization), then modprobe kvm_intel or kvm_amd"
	switch {
	case state.RunsLinux(customKernel) && flag == "qemu":
		return Result{"kvm", Warn, state.Reason + ", but --vmm qemu uses " + emulator, "use --vmm auto"}
	case state.Kind == Usable:
		return Result{"kvm", OK, state.Reason, ""}
	case state.Kind == PVM && customKernel:
		return Result{"kvm", OK, "PVM, and --kernel is taken to be a PVM guest kernel", ""}
	case state.Kind == PVM:
		fix = "give a PVM guest kernel with --kernel, or use a host with KVM"
	case !root:
		return Result{"kvm", Warn, state.Reason, "use sudo to see what hostd will find"}
	}
	switch flag {
	case "firecracker":
		return Result{"kvm", Fail, state.Reason + "; Firecracker cannot run sandboxes", fix}
	case "qemu":
		return Result{"kvm", Warn, state.Reason + "; --vmm qemu uses " + emulator, fix}
	}
	return Result{"kvm", Warn, state.Reason + "; hostd refuses to start. Only `warren dev` and --vmm qemu use " + emulator, fix}
}

// moduleParameter returns "" if the module is not loaded.
func moduleParameter(modulesDir, module, name string) string {
	text, _ := os.ReadFile(filepath.Join(modulesDir, module, "parameters", name))
	return strings.TrimSpace(string(text))
}

func checkNested(modulesDir string) Result {
	for _, module := range []string{"kvm_intel", "kvm_amd"} {
		if value := moduleParameter(modulesDir, module, "nested"); value == "1" || value == "Y" {
			return Result{"nested", Warn,
				module + " has nested=1, so a guest that an earlier release of Warren booted may run VMs of its own, which no capture saves",
				fmt.Sprintf("put `options %s nested=0` in /etc/modprobe.d/warren.conf and reboot, or rebuild the templates of earlier releases", module)}
		}
	}
	return Result{"nested", OK, "KVM offers guests no nested virtualization", ""}
}

// checkCgroupLock looks for the kernels on which each new VM waits for a lock of all cgroups. Linux
// 6.0 made that lock slow to take. Until 6.13, KVM takes it to start a VM's thread for huge pages.
func checkCgroupLock(release, mountTable, modulesDir string) Result {
	const name = "cgroup lock"
	if v, _ := findVersion(release); v.before(version{6, 0}) || !v.before(version{6, 13}) {
		return Result{name, OK, "this kernel makes VMs without a slow lock", ""}
	}
	if moduleParameter(modulesDir, "kvm", "nx_huge_pages") == "never" {
		return Result{name, OK, "kvm has nx_huge_pages=never", ""}
	}
	fix := "sudo mount -o remount,favordynmods /sys/fs/cgroup, after each boot"
	table, _ := os.ReadFile(mountTable) // the check of cgroups reports a failure
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) < 4 || !strings.HasPrefix(fields[2], "cgroup") {
			continue
		}
		if slices.Contains(strings.Split(fields[3], ","), "favordynmods") {
			return Result{name, OK, "cgroups are mounted with favordynmods", ""}
		}
		if fields[2] == "cgroup" { // v1 cannot be remounted with it
			fix = "add cgroup_favordynmods=true to the kernel's command line"
		}
	}
	return Result{name, Warn, "without favordynmods, each start can wait for a lock of all cgroups on Linux " + release, fix}
}
