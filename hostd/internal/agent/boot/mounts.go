package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"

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

	maxRunFileBytes = 1 << 20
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
	{"tmpfs", "/run", "tmpfs", noDevices, "mode=0755,size=20%"},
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

func mountSystem(log *slog.Logger) error {
	if err := mountPoint("/run"); err != nil {
		return err
	}
	covered, err := os.OpenRoot("/run")
	if err != nil {
		return err
	}
	defer covered.Close()
	if err := mountAll(systemMounts); err != nil {
		return err
	}
	// Images expect what they put in /run, such as a database's socket directory, to be there.
	errs := []error{copyTree(covered.FS(), "/run"), sharedDir("/run/lock"), sharedDir("/tmp")}
	for name, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		errs = append(errs, os.Symlink("/proc/self/fd"+target, "/dev/"+name))
	}
	// Elsewhere udev opens these to every user.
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

// copyTree copies directories, links and small files with their owners and modes. What dir
// already has is kept.
func copyTree(from fs.FS, dir string) error {
	return fs.WalkDir(from, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		path := filepath.Join(dir, name)
		if _, err := os.Lstat(path); err == nil {
			return nil
		}
		switch {
		case info.IsDir():
			err = os.Mkdir(path, 0o700)
		case info.Mode()&fs.ModeSymlink != 0:
			target, err := fs.ReadLink(from, name)
			if err != nil {
				return err
			}
			return os.Symlink(target, path)
		case info.Mode().IsRegular() && info.Size() <= maxRunFileBytes:
			var data []byte
			if data, err = fs.ReadFile(from, name); err == nil {
				err = os.WriteFile(path, data, 0o600)
			}
		default:
			return nil
		}
		if stat, ok := info.Sys().(*syscall.Stat_t); ok && err == nil {
			err = errors.Join(os.Chown(path, int(stat.Uid), int(stat.Gid)), os.Chmod(path, info.Mode()))
		}
		return err
	})
}
