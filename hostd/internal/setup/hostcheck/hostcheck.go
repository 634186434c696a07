// Package hostcheck says what a host can run, and how to mend what it cannot. Apart from TryStore, it leaves nothing behind
// but the modules that the kernel has loaded for it.
package hostcheck

import (
	"cmp"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/setup/assets"
)

// Status is the outcome of a check.
type Status string

const (
	// OK needs no action.
	OK Status = "ok"
	// Warn means that sandboxes run, with a drawback, or that the check could not be made.
	Warn Status = "warn"
	// Fail means that sandboxes cannot run.
	Fail Status = "fail"
)

// Result is one line of `warren doctor`.
type Result struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	// Detail is what was found.
	Detail string `json:"detail"`
	// Fix is what to do about it. It is empty if the status is OK.
	Fix string `json:"fix,omitempty"`
}

// Options are those of hostd's flags that the checks depend on.
type Options struct {
	VMM, Kernel, AssetsDir, AgentPath string
	MaxSandboxes                      int
}

// Run makes every check. For "auto" without KVM, it checks what `warren dev` would use.
func Run(o Options) []Result {
	assetsDir := cmp.Or(o.AssetsDir, assets.DefaultDir)
	state, customKernel := KVM(), o.Kernel != ""
	root := os.Geteuid() == 0
	vmm, checkVMM := "firecracker", func() Result { return checkFirecracker(assetsDir) }
	if OrEmulator(o.VMM, customKernel, state) == "qemu" {
		vmm, checkVMM = "qemu", checkQEMU
	}
	assetsErr := assets.Check(assetsDir, o.AgentPath)
	results := []Result{
		checkRoot(root),
		checkArchitecture(runtime.GOARCH),
		checkKernel(kernelRelease()),
		checkKVM(state, o.VMM, root, customKernel),
		checkVMM(),
		checkDevice("fuse", "/dev/fuse"),
		checkDevice("tun", "/dev/net/tun"),
		checkLoop(),
		checkNftables(),
		checkForwarding(),
		checkCgroups("/proc/self/mounts"),
		checkNamespaces("/proc/self/ns"),
		checkAssets(assetsDir, assetsErr),
		checkSetupTools(assets.MissingPackages(), errors.Is(assetsErr, assets.ErrNotSetUp)),
		checkDiskSpace(assetsDir),
	}
	for _, limit := range Limits(vmm, o.MaxSandboxes) {
		results = append(results, checkLimit(SysctlDir, limit))
	}
	if vmm == "firecracker" {
		results = append(results, checkNested("/sys/module"), checkCgroupLock(kernelRelease(), "/proc/self/mounts", "/sys/module"))
	}
	if customKernel {
		results = append(results, checkGuestKernel(o.Kernel))
	}
	return results
}

func checkGuestKernel(path string) Result {
	if err := GuestKernel(path); err != nil {
		return Result{"guest kernel", Fail, err.Error(), "give --kernel the vmlinux of a kernel's build, not its bzImage"}
	}
	return Result{"guest kernel", OK, path, ""}
}

// GuestKernel returns an error if the file cannot be a guest's kernel.
func GuestKernel(path string) error {
	f, err := elf.Open(path)
	if err != nil {
		return fmt.Errorf("the guest kernel %s must be an uncompressed ELF vmlinux: %w", path, err)
	}
	return f.Close()
}

func checkRoot(root bool) Result {
	if !root {
		return Result{"root", Fail, "not running as root", "use sudo: hostd makes namespaces, mounts and cgroups"}
	}
	return Result{"root", OK, "running as root", ""}
}

// checkLoop checks for loop devices. It only warns, since only the conversion of images needs them.
func checkLoop() Result {
	r := checkDevice("loop", "/dev/loop-control")
	if r.Status == Fail {
		r.Status, r.Detail = Warn, r.Detail+"; OCI images cannot be converted"
	}
	return r
}

func checkArchitecture(arch string) Result {
	if arch != "amd64" {
		return Result{"architecture", Fail, arch, "use an x86-64 host"}
	}
	return Result{"architecture", OK, "x86-64", ""}
}

func checkAssets(dir string, err error) Result {
	switch {
	case err == nil:
		return Result{"assets", OK, "the guest kernel and the base image are in " + dir, ""}
	case errors.Is(err, assets.ErrNotSetUp):
		return Result{"assets", Fail, fmt.Sprintf("%v in %s", assets.ErrNotSetUp, dir), "sudo warren setup"}
	}
	return Result{"assets", Fail, err.Error(), "install warren-guest beside warren-hostd"}
}

func checkSetupTools(missing []string, needed bool) Result {
	if len(missing) == 0 {
		return Result{"setup tools", OK, "mmdebstrap, mke2fs and Debian's keyring are installed", ""}
	}
	status := Warn
	if needed {
		status = Fail
	}
	names := strings.Join(missing, " ")
	return Result{"setup tools", status, "`warren setup` needs " + names, "sudo apt-get install " + names}
}
