//go:build linux

package kvm

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Requests to /dev/kvm, from Linux's kvm.h.
const (
	checkExtension         = 0xAE03
	getMSRIndexList        = 0xC004AE02
	getSupportedCPUID      = 0xC008AE05
	getMSRFeatureIndexList = 0xC004AE0A
	getMSRs                = 0xC008AE88

	capTSCControl = 60
)

// ReadFeatures asks this host's KVM what it offers guests.
func ReadFeatures() (Features, error) {
	device, err := os.OpenFile(devicePath, os.O_RDWR, 0)
	if err != nil {
		return Features{}, err
	}
	defer device.Close()
	f := Features{FeatureMSRs: map[uint32]uint64{}}
	_, err = os.Stat(pvmModulePath)
	f.PVM = err == nil

	scales, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), checkExtension, capTSCControl)
	if errno != 0 {
		return Features{}, fmt.Errorf("ask KVM whether it scales the time stamp counter: %w", errno)
	}
	f.ScalesTSC = scales > 0

	var cpuid struct {
		count, _ uint32
		leaves   [256]Leaf
	}
	cpuid.count = uint32(len(cpuid.leaves))
	if _, err := ioctl(device, getSupportedCPUID, &cpuid); err != nil {
		return Features{}, fmt.Errorf("read the CPUID that KVM supports: %w", err)
	}
	f.CPUID = cpuid.leaves[:cpuid.count]

	if f.MSRs, err = listMSRs(device, getMSRIndexList); err != nil {
		return Features{}, fmt.Errorf("list KVM's MSRs: %w", err)
	}
	described, err := listMSRs(device, getMSRFeatureIndexList)
	if err != nil {
		return Features{}, fmt.Errorf("list KVM's feature MSRs: %w", err)
	}
	for _, msr := range described {
		one := struct {
			count, _, index, _ uint32
			value              uint64
		}{count: 1, index: msr}
		read, err := ioctl(device, getMSRs, &one)
		if err != nil {
			return Features{}, fmt.Errorf("read KVM's feature MSR %#x: %w", msr, err)
		}
		if read == 1 {
			f.FeatureMSRs[msr] = one.value
		}
	}
	return f, nil
}

func listMSRs(device *os.File, request uintptr) ([]uint32, error) {
	var list struct {
		count   uint32
		indexes [4096]uint32
	}
	list.count = uint32(len(list.indexes))
	if _, err := ioctl(device, request, &list); err != nil {
		return nil, err
	}
	return list.indexes[:list.count], nil
}

func ioctl[T any](device *os.File, request uintptr, argument *T) (int, error) {
	result, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), request, uintptr(unsafe.Pointer(argument)))
	if errno != 0 {
		return 0, errno
	}
	return int(result), nil
}
