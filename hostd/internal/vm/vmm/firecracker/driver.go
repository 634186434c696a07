// Package firecracker runs guests on stock Firecracker, under its jailer.
package firecracker

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/emulation"
)

// Names inside a jail. The paths of the drives are frozen into every capture.
const (
	jailID     = "vm"
	filesDir   = "/volumes"
	socketPath = "/api.sock"
)

// listeningLine is what Firecracker logs once its socket is bound.
const listeningLine = "API server started"

// Driver implements vmm.Driver.
type Driver struct {
	// Method is the fastest that New has found to work. A slower one may be set before the first Open.
	Method Method

	firecracker, jailer string
	class               hostrpc.Class
	kernelArgs          string
	slowCaptures        error
}

var versionPattern = regexp.MustCompile(`Firecracker v((\d+)\.(\d+)\S*)`)

// New returns a driver for the two executables. It runs a tiny guest on them, to choose the Method.
func New(ctx context.Context, firecracker, jailer string) (*Driver, error) {
	// The jailer names the jail after the file that a link leads to.
	firecracker, err := filepath.EvalSymlinks(firecracker)
	if err != nil {
		return nil, err
	}
	out, err := exec.CommandContext(ctx, firecracker, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("run %s --version: %w", firecracker, err)
	}
	m := versionPattern.FindStringSubmatch(string(out))
	if m == nil {
		return nil, fmt.Errorf("%s --version printed no version: %.100q", firecracker, out)
	}
	major, _ := strconv.Atoi(m[2])
	minor, _ := strconv.Atoi(m[3])
	if major*100+minor < 116 {
		return nil, fmt.Errorf("%s is Firecracker %s, and 1.16 or later is needed; run `warren setup`", firecracker, m[1])
	}
	cpu, err := vmm.KVMProcessor()
	if err != nil {
		return nil, err
	}
	own := []string{"reboot=k"}
	if emulation.Active() {
		workarounds, err := emulation.KernelArgs()
		if err != nil {
			return nil, err
		}
		own = append(own, workarounds)
	}
	d := &Driver{
		firecracker: firecracker,
		jailer:      jailer,
		class:       hostrpc.Class{VMM: "firecracker", Version: m[1], Accelerator: "kvm", Arch: runtime.GOARCH, CPU: cpu},
		kernelArgs:  vmm.KernelArgs(own...),
	}
	d.chooseMethod(ctx)
	return d, context.Cause(ctx)
}

// OrNew is New, unless d is already the driver of that executable.
func (d *Driver) OrNew(ctx context.Context, firecracker, jailer string) (*Driver, error) {
	if path, err := filepath.EvalSymlinks(firecracker); err == nil && path == d.firecracker {
		return d, nil
	}
	return New(ctx, firecracker, jailer)
}

// Class implements vmm.Driver.
func (d *Driver) Class() hostrpc.Class { return d.class }

// Traits implements vmm.Driver.
func (d *Driver) Traits() vmm.Traits {
	return vmm.Traits{OverheadMiB: 128, SlowCaptures: d.slowCaptures, Enforces: hostrpc.RateLimits{NetworkMbps: 1, DiskMiBps: 1, DiskIOPS: 1}}
}

// Open implements vmm.Driver. It leaves a jailed Firecracker waiting on its socket.
func (d *Driver) Open(ctx context.Context, jail vmm.Jail) (vmm.VM, error) {
	v, err := d.open(ctx, jail)
	if err != nil {
		return nil, err
	}
	return v, nil
}

func (d *Driver) open(ctx context.Context, jail vmm.Jail) (*vm, error) {
	root := filepath.Join(jail.Dir, filepath.Base(d.firecracker), jailID, "root")
	if err := os.MkdirAll(root+filesDir, 0o700); err != nil {
		return nil, err
	}
	uid := strconv.Itoa(jail.UID)
	p, err := vmm.Launch(jail, vmm.Command{
		Path: d.jailer,
		Args: []string{
			"--id", jailID, "--exec-file", d.firecracker, "--uid", uid, "--gid", uid,
			"--chroot-base-dir", jail.Dir, "--", "--api-sock", socketPath,
		},
		Before:    func() error { return mountJail(root, jail.FilesDir) },
		Userfault: d.Method == CopyTracked,
	})
	if err != nil {
		return nil, err
	}
	v := d.newVM(jail, root, p)
	if err := p.Console.WaitFor(ctx, listeningLine); err != nil {
		err = p.Explain(ctx, fmt.Errorf("wait for Firecracker to start: %w", err))
		p.Kill()
		<-p.Done()
		v.Close()
		return nil, err
	}
	return v, nil
}

// mountJail binds the slot's files into the jail, in a mount namespace that only the jailer inherits. The host's mount
// table stays short, which the jailer's speed depends on, and nothing can leak.
func mountJail(root, files string) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return fmt.Errorf("detach from the host's mounts: %w", err)
	}
	// The jailer makes device nodes and runs a copy of Firecracker here, whatever the data
	// directory's file system was mounted with.
	if err := unix.Mount(root, root, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind the jail: %w", err)
	}
	if err := unix.Mount("", root, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOSUID, ""); err != nil {
		return fmt.Errorf("allow devices in the jail: %w", err)
	}
	if err := unix.Mount(files, root+filesDir, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind %s into the jail: %w", files, err)
	}
	return nil
}

// Adopt implements vmm.Driver.
func (d *Driver) Adopt(_ context.Context, jail vmm.Jail, p *vmm.Process) (vmm.VM, error) {
	// Its executable, and so its jail's name, can be older than this driver's.
	v := d.newVM(jail, fmt.Sprintf("/proc/%d/root", p.PID), p)
	if err := v.recallLayout(); err != nil {
		return nil, fmt.Errorf("read where the guest's memory is: %w", err)
	}
	return v, nil
}

func (d *Driver) newVM(jail vmm.Jail, root string, p *vmm.Process) *vm {
	return &vm{root: root, jail: jail, process: p, api: newAPI(root + socketPath), kernelArgs: d.kernelArgs, method: d.Method}
}
