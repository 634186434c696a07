package hostcheck

import (
	"fmt"
	"slices"

	"github.com/warren-vm/warren/internal/machine/kvm"
)

// KVMState holds a Kind (Usable, PVM or Absent) and the Reason for it.
type KVMState = kvm.State

// The kinds of KVMState.
const (
	Usable = kvm.Usable
	PVM    = kvm.PVM
	Absent = kvm.Absent
)

// KVM says what stands behind this host's /dev/kvm.
func KVM() KVMState { return kvm.Probe() }

// ChooseVMM turns the value of --vmm into "firecracker" or "qemu". customKernel says whether
// --kernel was given, which on PVM is taken to name a PVM guest kernel.
//
// "auto" is never the emulator, which is no security boundary: a host that has lost its KVM, or
// lacks Firecracker, must fail to start.
func ChooseVMM(flag string, customKernel bool) (string, error) {
	return chooseVMM(flag, customKernel, KVM())
}

// OrEmulator turns "auto" into "qemu" on a machine where Firecracker cannot run sandboxes. It is for
// what does not serve users: setup, doctor and the benchmarks.
func OrEmulator(flag string, customKernel bool, state KVMState) string {
	if (flag == "" || flag == "auto") && !state.RunsLinux(customKernel) {
		return "qemu"
	}
	return flag
}

// CheckVMMFlag returns an error unless flag is a value of --vmm.
func CheckVMMFlag(flag string) error {
	if !slices.Contains([]string{"", "auto", "firecracker", "qemu"}, flag) {
		return fmt.Errorf("--vmm is %q, want auto, firecracker or qemu", flag)
	}
	return nil
}

func chooseVMM(flag string, customKernel bool, state KVMState) (string, error) {
	const emulator = "--vmm qemu (WARREN_VMM=qemu) runs on an emulator instead, which is slow and is not a security boundary"
	switch err := CheckVMMFlag(flag); {
	case err != nil:
		return "", err
	case flag == "qemu":
		return flag, nil
	case state.RunsLinux(customKernel):
		return "firecracker", nil
	case state.Kind == PVM:
		return "", fmt.Errorf("sandboxes need KVM, but %s; give one with --kernel. %s", state.Reason, emulator)
	}
	return "", fmt.Errorf("sandboxes need KVM, but %s. %s", state.Reason, emulator)
}
