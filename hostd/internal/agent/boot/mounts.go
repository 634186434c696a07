package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"
)

type mount struct {
	source, target, fstype string
	flags                  uintptr
	options                string
}

const (
	noDevices  = unix.MS_NOSUID | unix.MS_NODEV
	noPrograms = noDevices | unix.MS_NOEXEC
)

// kernelMounts are made in the initramfs and move to the root drive.
var kernelMounts = []mount{
	{"devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=0755"},
	{"proc", "/proc", "proc", noPrograms, ""},
	{"sysfs", "/sys", "sysfs", noPrograms, ""},
}

var systemMounts = []mount{
	{"devpts", "/dev/pts", "devpts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=0620,ptmxmode=0666"},
	{"tmpfs", "/dev/shm", "tmpfs", noDevices, "mode=1777"},
	{"cgroup2", cgroupRoot, "cgroup2", noPrograms, ""},
	{"tmpfs", RunDir, "tmpfs", noPrograms, "mode=0755,size=64k"},
}

func mountAll(mounts []mount) error {
	for _, m := range mounts {
		if err := mountPoint(m.target); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.fstype, m.flags, m.options); err != nil {
			return fmt.Errorf("mount %s (%s) on %s: %w", m.source, m.fstype, m.target, err)
		}
	}
	return nil
}

// mountPoint makes path a directory, whatever the image has there.
func mountPoint(path string) error {
	if info, err := os.Lstat(path); err == nil && !info.IsDir() {
		if err := os.Remove(path); err != nil {
			return err
		}
	}
	return os.MkdirAll(path, 0o755)
}

func mountSystem(log *slog.Logger, kernelDir int) error {
	work, workErr := openModulesWorkDir()
	if work != nil {
		defer work.Close()
	}
	if err := mountRun("/run"); err != nil {
		return err
	}
	if err := mountAll(systemMounts); err != nil {
		return err
	}
	if err := attachKernelDir(kernelDir); err != nil {
		return fmt.Errorf("mount %s: %w", KernelDir, err)
	}
	errs := []error{workErr, offerModules(work)}
	for name, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		errs = append(errs, os.Symlink("/proc/self/fd"+target, "/dev/"+name))
	}
	// The guest has no udev, which would open these to every user.
	for _, device := range []string{"/dev/fuse", "/dev/net/tun"} {
		if err := os.Chmod(device, 0o666); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	if err := errors.Join(errs...); err != nil {
		log.Warn("cannot complete the file tree", "error", err)
	}
	return nil
}

// sharedDir makes a directory that every user can write to, unless the image has something there.
func sharedDir(path string) error {
	if _, err := os.Lstat(path); err == nil {
		return nil
	}
	return errors.Join(os.Mkdir(path, 0o755), os.Chmod(path, 0o777|fs.ModeSticky))
}
