package dev

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/warren-vm/warren/internal/machine/kvm"
)

func supported() error { return nil }

func hasKVM(customKernel bool) bool { return kvm.Probe().RunsLinux(customKernel) }

// ChildAttr puts a child in its own process group, out of reach of the terminal's Ctrl-C, and has
// it sent a signal when the thread that started it ends.
func ChildAttr(onParentDeath syscall.Signal) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: onParentDeath}
}

// unmount removes what a storage server that was killed leaves behind.
func unmount(path string) error {
	for {
		err := syscall.Unmount(path, syscall.MNT_DETACH)
		switch {
		case errors.Is(err, syscall.EINVAL), errors.Is(err, syscall.ENOENT), errors.Is(err, syscall.EPERM):
			return nil // nothing is mounted there, or nothing that a child of ours could have mounted
		case err != nil:
			return fmt.Errorf("unmount %s: %w", path, err)
		}
	}
}
