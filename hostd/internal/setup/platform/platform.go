// Package platform finds what this host runs guests with: a driver, a kernel and the base image.
package platform

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/warren-vm/warren/hostd/internal/setup/assets"
	"github.com/warren-vm/warren/hostd/internal/setup/hostcheck"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/firecracker"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/qemu"
)

// Options are the flags that choose a platform.
type Options struct {
	// VMM is "auto", "firecracker" or "qemu".
	VMM string
	// Serving says that users' sandboxes will run here. Otherwise "auto" is QEMU where KVM is not usable.
	Serving bool
	// Kernel replaces the kernel that `warren setup` prepared.
	Kernel    string
	AssetsDir string
	// Agent is the warren-guest program. The default is AgentPath's.
	Agent string
}

// Platform is what was found.
type Platform struct {
	Driver    vmm.Driver
	Kernel    vmm.Kernel
	BaseImage string
}

// Load finds the platform. Its errors say what to do.
func Load(ctx context.Context, o Options) (Platform, error) {
	if os.Geteuid() != 0 {
		return Platform{}, errors.New("running sandboxes needs root, for namespaces, mounts and cgroups; use sudo")
	}
	if !o.Serving {
		o.VMM = hostcheck.OrEmulator(o.VMM, o.Kernel != "", hostcheck.KVM())
	}
	name, err := hostcheck.ChooseVMM(o.VMM, o.Kernel != "")
	if err != nil {
		return Platform{}, err
	}
	dir := cmp.Or(o.AssetsDir, assets.DefaultDir)
	set, err := assets.Load(dir, cmp.Or(o.Agent, AgentPath()))
	if err != nil {
		return Platform{}, err
	}
	p := Platform{BaseImage: set.BaseImage}
	if p.Kernel, err = loadKernel(cmp.Or(o.Kernel, set.Kernel), set.Initramfs); err != nil {
		return Platform{}, err
	}
	if name == "qemu" {
		p.Driver, err = qemu.New(ctx)
		return p, err
	}
	executable, jailer, err := assets.FindFirecracker(dir)
	if err != nil {
		return Platform{}, err
	}
	p.Driver, err = firecracker.New(ctx, executable, jailer)
	return p, err
}

func loadKernel(image, initramfs string) (vmm.Kernel, error) {
	image, err := filepath.Abs(image)
	if err != nil {
		return vmm.Kernel{}, err
	}
	info, err := os.Stat(image)
	if err != nil {
		return vmm.Kernel{}, fmt.Errorf("find the guest kernel: %w", err)
	}
	if err := hostcheck.GuestKernel(image); err != nil {
		return vmm.Kernel{}, err
	}
	// An initramfs is named after its content.
	id := sha256.Sum256(fmt.Append(nil, image, info.Size(), info.ModTime().UnixNano(), initramfs))
	return vmm.Kernel{Image: image, Initramfs: initramfs, ID: hex.EncodeToString(id[:12])}, nil
}

// AgentPath returns the warren-guest on PATH, unless there is one beside this executable.
func AgentPath() string {
	const name = "warren-guest"
	self, _ := os.Executable()
	beside := filepath.Join(filepath.Dir(self), name)
	if _, err := os.Stat(beside); err != nil {
		if found, err := exec.LookPath(name); err == nil {
			return found
		}
	}
	return beside
}

// RaiseLimits raises each of the machine's settings that is too low, and lowers none. It only warns
// of one that it cannot change, as in a container, since most sandboxes never reach it. dir is
// hostcheck.SysctlDir except in tests.
func RaiseLimits(dir string, limits []hostcheck.Limit, logger *slog.Logger) {
	for _, l := range limits {
		value, enough, err := l.Read(dir)
		if enough {
			continue
		}
		if err == nil {
			err = l.Writable(dir)
		}
		if err == nil {
			err = os.WriteFile(l.Path(dir), strconv.AppendInt(nil, l.Least, 10), 0o600)
		}
		if err != nil {
			logger.Warn("cannot raise "+l.Name+", so "+l.Harm, "error", err, "fix", l.Fix())
		} else {
			logger.Info("raised "+l.Name, "from", value, "to", l.Least)
		}
	}
}
