package qemu

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// refuseHugePages makes MADV_HUGEPAGE fail for the calling thread and all that it starts.
//
// QEMU gives that advice for a guest's memory and has no option against it. On a file, each page
// fault then reads 4 MiB, even where transparent huge pages are disabled.
func refuseHugePages() error {
	const (
		load, equal, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
		// Offsets in struct seccomp_data.
		call, thirdArgument = 0, 32
	)
	filter := []unix.SockFilter{
		{Code: load, K: call},
		{Code: equal, K: unix.SYS_MADVISE, Jf: 3},
		{Code: load, K: thirdArgument},
		{Code: equal, K: unix.MADV_HUGEPAGE, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EINVAL)},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW, uintptr(unsafe.Pointer(&program)))
	if errno != 0 && errno != unix.ENOSYS && errno != unix.EINVAL { // a kernel without filters is only slower
		return fmt.Errorf("keep QEMU from huge pages: %w", errno)
	}
	return nil
}
