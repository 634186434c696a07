package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// A guest keeps its kernel's modules in memory, where the initramfs brought them. So they stay with that kernel in every
// capture, all sandboxes of a template share their pages, and no disk has them.
const (
	// KernelDir shows the directory of the initramfs that the guest keeps.
	KernelDir = RunDir + "/kernel"
	// AgentProgram is the agent's own program.
	AgentProgram = KernelDir + "/warren-guest"

	initramfsKernelDir = "/kernel"
	imageModulesDir    = "/lib/modules"
	// modulesWorkDir is overlayfs's scratch directory. It must be on the root drive, where RunDir then hides it.
	modulesWorkDir = RunDir + "/modules-work"
	modulesSource  = "warren-modules"
)

// moduleTree returns where a KernelDir has the running kernel's modules.
func moduleTree(kernelDir string) string {
	var name unix.Utsname
	_ = unix.Uname(&name) // cannot fail
	return filepath.Join(kernelDir, "modules", unix.ByteSliceToString(name.Release[:]))
}

// HasModules reports whether modules load on demand. They do not under a kernel that the host's owner supplied.
func HasModules() bool {
	_, err := os.Stat(moduleTree(KernelDir))
	return err == nil
}

// keepKernelDir returns a mount, attached nowhere, of what the guest keeps of the initramfs.
func keepKernelDir() (int, error) {
	if _, err := os.Stat(moduleTree(initramfsKernelDir)); err != nil { // they are another kernel's
		if err := errors.Join(os.RemoveAll(initramfsKernelDir), os.Mkdir(initramfsKernelDir, 0o755)); err != nil {
			return -1, err
		}
	}
	program := filepath.Base(AgentProgram)
	err := errors.Join(os.Rename("/init", filepath.Join(initramfsKernelDir, program)),
		os.Symlink(program, filepath.Join(initramfsKernelDir, filepath.Base(modprobeProgram))))
	if err != nil {
		return -1, err
	}
	return unix.OpenTree(unix.AT_FDCWD, initramfsKernelDir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
}

// attachKernelDir mounts the result of keepKernelDir at KernelDir.
func attachKernelDir(fd int) error {
	if err := os.Mkdir(KernelDir, 0o755); err != nil {
		return err
	}
	if err := unix.MoveMount(fd, "", unix.AT_FDCWD, KernelDir, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return err
	}
	return unix.Mount("", KernelDir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|noDevices, "")
}

// openModulesWorkDir must be called before /run is mounted. It returns nil if the image has no /lib: such an image has no
// modprobe either, and a later step may want to make /lib a link.
func openModulesWorkDir() (*os.File, error) {
	if info, err := os.Stat(filepath.Dir(imageModulesDir)); err != nil || !info.IsDir() {
		return nil, nil
	}
	if err := errors.Join(mountPoint("/run"), mountPoint(RunDir), mountPoint(modulesWorkDir)); err != nil {
		return nil, err
	}
	return os.Open(modulesWorkDir)
}

// offerModules has the kernel load modules on demand, and shows them to the image's own tools if work is not nil.
func offerModules(work *os.File) error {
	if !HasModules() {
		return nil
	}
	err := errors.Join(writeSetting("/proc/sys/kernel/modprobe", modprobeProgram), makeModuleDevices())
	if work == nil {
		return err
	}
	// The image's directory is the upper layer, so what it holds stays visible, and what packages write there reaches the disk.
	options := fmt.Sprintf("lowerdir=%s/modules,upperdir=%s,workdir=/proc/self/fd/%d,uuid=off", KernelDir, imageModulesDir, work.Fd())
	return errors.Join(err, os.MkdirAll(imageModulesDir, 0o755), unix.Mount(modulesSource, imageModulesDir, "overlay", rootFlags, options))
}

// makeModuleDevices makes the devices whose first use loads a module.
func makeModuleDevices() error {
	table, err := os.ReadFile(filepath.Join(moduleTree(KernelDir), "modules.devname"))
	for i := range 8 { // as many as the module makes
		table = fmt.Appendf(table, "loop loop%d b7:%d\n", i, i)
	}
	for line := range strings.Lines(string(table)) {
		var module, name string
		var kind rune
		var major, minor uint32
		if _, err := fmt.Sscanf(line, "%s %s %c%d:%d", &module, &name, &kind, &major, &minor); err != nil {
			continue
		}
		mode, path := uint32(unix.S_IFCHR), filepath.Join("/dev", name)
		if kind == 'b' {
			mode = unix.S_IFBLK
		}
		made := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), unix.Mknod(path, mode|0o600, int(unix.Mkdev(major, minor))))
		if !errors.Is(made, fs.ErrExist) {
			err = errors.Join(err, made)
		}
	}
	return err
}
