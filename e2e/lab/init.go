//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/internal/machine/initramfs"
)

// The program's name tells it its role.
const (
	machineInit   = "/init"
	namespaceInit = "lab-init"
	runnerName    = "lab-runner"
)

// runInit is PID 1. It starts the runner, and reaps orphans, such as VMMs that outlive hostd.
func runInit() error {
	if os.Getpid() != 1 {
		return errors.New("init must be PID 1")
	}
	dir, events := payloadDir, os.Stdout
	var err error
	if os.Args[0] == machineInit {
		events, err = startMachine()
	} else {
		dir, err = os.Args[1], mount{"proc", "/proc", "proc", 0, ""}.do()
	}
	if err != nil {
		return err
	}
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}); err != nil {
		return fmt.Errorf("bring up lo: %w", err)
	}
	p, err := readPlan(dir)
	if err == nil && p.Systemd {
		err = installSystemd()
	}
	if err != nil {
		return err
	}
	runner, err := os.StartProcess("/proc/self/exe", []string{runnerName, dir}, &os.ProcAttr{Files: []*os.File{os.Stdin, events, os.Stderr}})
	if err != nil {
		return err
	}
	if p.Systemd {
		return becomeSystemd()
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
		if pid == runner.Pid {
			return fmt.Errorf("the runner ended with wait status %#x", status)
		}
	}
}

// startMachine turns the initramfs into a working system, and returns the port to the host.
func startMachine() (*os.File, error) {
	if err := loadModules(); err != nil {
		return nil, err
	}
	if err := mountAll(mount{"dev", "/dev", "devtmpfs", 0, ""}, mount{rootDrive, "/new", "ext4", unix.MS_NOATIME, ""}); err != nil {
		return nil, err
	}
	// The jailer's pivot_root refuses to leave an initramfs.
	if err := errors.Join(unix.Chdir("/new"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), unix.Chdir("/")); err != nil {
		return nil, fmt.Errorf("switch to the root drive: %w", err)
	}
	debian := assetdir.DebianIn(assetdir.Default)
	err := mountAll(
		mount{"dev", "/dev", "devtmpfs", 0, ""},
		mount{"devpts", "/dev/pts", "devpts", 0, "gid=5,mode=620"},
		mount{"shm", "/dev/shm", "tmpfs", 0, ""},
		mount{"proc", "/proc", "proc", 0, ""},
		mount{"sys", "/sys", "sysfs", 0, ""},
		mount{"cgroup2", "/sys/fs/cgroup", "cgroup2", 0, ""},
		mount{"run", "/run", "tmpfs", 0, "mode=755"},
		mount{payloadDrive, payloadDir, "ext4", unix.MS_NOATIME, "noinit_itable"},
		mount{assetsDrive, string(debian), "ext4", unix.MS_NOATIME, "noinit_itable"},
		mount{scratchDrive, "/tmp", "ext4", unix.MS_NOATIME, "noinit_itable"},
		mount{debian.Modules(), "/lib/modules", "", unix.MS_BIND, ""},
		mount{"", "/", "", unix.MS_SHARED | unix.MS_REC, ""}, // as under systemd
	)
	if err != nil {
		return nil, err
	}
	p, err := readPlan(payloadDir)
	if err != nil {
		return nil, err
	}
	for i, path := range p.Copies {
		if err := (mount{filepath.Join(payloadDir, "copies", strconv.Itoa(i)), path, "", unix.MS_BIND, ""}).do(); err != nil {
			return nil, err
		}
	}
	// What udev and systemd would do.
	err = errors.Join(unix.Chmod("/tmp", 0o1777), unix.Chmod("/dev/fuse", 0o666), unix.Chmod("/dev/net/tun", 0o666),
		os.Symlink("/proc/self/fd", "/dev/fd"), os.Symlink("fd/0", "/dev/stdin"), os.Symlink("fd/1", "/dev/stdout"),
		os.Symlink("fd/2", "/dev/stderr"), unix.Sethostname([]byte("localhost")), swapOn(swapDrive),
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1024, Max: 524288}))
	if err != nil {
		return nil, err
	}
	return openPort()
}

func loadModules() error {
	paths, err := filepath.Glob(initramfs.ModulesDir + "/*")
	if err != nil {
		return err
	}
	for _, path := range paths {
		module, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(module, "")
		}
		if err != nil {
			return fmt.Errorf("load %s: %w", path, err)
		}
	}
	return nil
}

type mount struct {
	source, target, kind string
	flags                uintptr
	data                 string
}

// do makes the mount point if it is missing, and mounts.
func (m mount) do() error {
	var err error
	if info, statErr := os.Stat(m.source); statErr != nil || !info.Mode().IsRegular() {
		err = os.MkdirAll(m.target, 0o755)
	} else if _, statErr := os.Stat(m.target); statErr != nil {
		err = errors.Join(os.MkdirAll(filepath.Dir(m.target), 0o755), os.WriteFile(m.target, nil, 0o600))
	}
	if err == nil {
		err = unix.Mount(m.source, m.target, m.kind, m.flags, m.data)
	}
	if err != nil {
		return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
	}
	return nil
}

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := m.do(); err != nil {
			return err
		}
	}
	return nil
}

func swapOn(device string) error {
	path, err := unix.BytePtrFromString(device)
	if err != nil {
		return err
	}
	if _, _, errno := unix.Syscall(unix.SYS_SWAPON, uintptr(unsafe.Pointer(path)), 0, 0); errno != 0 {
		return os.NewSyscallError("swapon", errno)
	}
	return nil
}

// openPort waits for the virtio port, which the kernel adds in the background.
func openPort() (*os.File, error) {
	for range 3000 {
		if paths, _ := filepath.Glob("/dev/vport*p1"); len(paths) > 0 {
			return os.OpenFile(paths[0], os.O_WRONLY, 0)
		}
		time.Sleep(20 * time.Millisecond)
	}
	return nil, errors.New("the port to the host did not appear")
}
