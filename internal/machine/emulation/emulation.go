// Package emulation knows what a Linux kernel needs to run reliably under QEMU's software emulator.
package emulation

import "fmt"

// KernelArgs returns the options for every kernel that runs under the emulator, directly or as a
// KVM guest of an emulated machine.
//
// clearcpuid=cx16 keeps the kernel away from cmpxchg16b, which in QEMU 7.2 can leave garbage in the
// flags register, so that an interrupt just then is a double fault. The TSC options skip clock
// calibration, which can hang under emulation.
//
// The first call takes some 50 ms to measure the clock. The last digits of the rate differ between
// processes, so the result must not be part of a cache key.
func KernelArgs() (string, error) {
	khz, err := tscKHz()
	if err != nil {
		return "", fmt.Errorf("measure the time stamp counter: %w", err)
	}
	return fmt.Sprintf("clearcpuid=cx16 tsc=reliable tsc_early_khz=%d", khz), nil
}

// Active reports whether this machine is itself emulated by QEMU, as the lab is. Its KVM guests
// then need KernelArgs too.
func Active() bool {
	return hypervisor() == "TCGTCGTCGTCG"
}
