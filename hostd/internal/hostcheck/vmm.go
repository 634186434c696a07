package hostcheck

import (
	"fmt"

	"github.com/warren-vm/warren/internal/kvm"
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
// The choice does not depend on what is installed: a host with KVM but without Firecracker must
// fail to start, not fall back to emulation, which is no security boundary.
func ChooseVMM(flag string, customKernel bool) (string, error) {
	return chooseVMM(flag, customKernel, KVM())
}

func chooseVMM(flag string, customKernel bool, state KVMState) (string, error) {
	accelerated := state.Kind == Usable || (state.Kind == PVM && customKernel)
	switch flag {
	case "", "auto":
		if accelerated {
			return "firecracker", nil
		}
		return "qemu", nil
	case "qemu":
		return flag, nil
	case "firecracker":
		if accelerated {
			return flag, nil
		}
		if state.Kind == PVM {
			return "", fmt.Errorf("--vmm firecracker: %s; give one with --kernel, or use --vmm qemu", state.Reason)
		}
		return "", fmt.Errorf("--vmm firecracker needs KVM, but %s; --vmm qemu runs without it", state.Reason)
	}
	return "", fmt.Errorf("--vmm is %q, want auto, firecracker or qemu", flag)
}
