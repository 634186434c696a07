//go:build linux

// Package kvm finds out whether this host can run hardware-accelerated guests, and what it offers them.
package kvm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const (
	devicePath    = "/dev/kvm"
	pvmModulePath = "/sys/module/kvm_pvm"
)

// Kind is what stands behind /dev/kvm.
type Kind string

const (
	// Usable runs any guest kernel.
	Usable Kind = "usable"
	// PVM answers as KVM does, but a guest kernel that was not built for it dies and hangs its VMM.
	PVM Kind = "pvm"
	// Absent runs nothing.
	Absent Kind = "absent"
)

// State is the result of a probe.
type State struct {
	Kind Kind
	// Reason is a clause for people, such as "/dev/kvm does not exist".
	Reason string
}

// Probe examines this host. It leaves nothing behind.
func Probe() State {
	return probe(devicePath, pvmModulePath)
}

func probe(device, pvmModule string) State {
	const (
		getAPIVersion = 0xAE00
		createVM      = 0xAE01
		apiVersion    = 12
	)
	if _, err := os.Stat(device); os.IsNotExist(err) {
		return State{Absent, device + " does not exist"}
	}
	if _, err := os.Stat(pvmModule); err == nil {
		return State{PVM, device + " is PVM, which runs only guest kernels built for it"}
	}
	fd, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return State{Absent, fmt.Sprintf("%s cannot be opened: %v", device, err)}
	}
	defer func() { _ = unix.Close(fd) }()
	if version, err := unix.IoctlRetInt(fd, getAPIVersion); err != nil || version != apiVersion {
		return State{Absent, fmt.Sprintf("%s does not speak version %d of KVM's interface", device, apiVersion)}
	}
	// The device also opens when another hypervisor holds the processor's extensions.
	vm, err := unix.IoctlRetInt(fd, createVM)
	for errors.Is(err, unix.EINTR) {
		vm, err = unix.IoctlRetInt(fd, createVM)
	}
	if err != nil {
		return State{Absent, fmt.Sprintf("%s cannot create a VM: %v", device, err)}
	}
	_ = unix.Close(vm)
	return State{Usable, device + " can create VMs"}
}

// RunsLinux reports whether Firecracker can boot a guest here. On PVM, a kernel other than Warren's
// own is taken to be built for PVM.
func (s State) RunsLinux(customKernel bool) bool {
	return s.Kind == Usable || s.Kind == PVM && customKernel
}
