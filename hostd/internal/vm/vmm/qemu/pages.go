package qemu

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
)

// groupPages is how many digests are allocated together.
const groupPages = 256

// digests remembers what each private page held when it was last saved, by its group.
type digests map[int]*[groupPages]xxh3.Uint128

// copyChanged copies the private pages that differ from when they were last saved, or with all, every one.
func (d *digests) copyChanged(ctx context.Context, memory guestmem.Memory, out guestmem.Sink, all bool) error {
	private, err := memory.Private()
	if err != nil {
		return err
	}
	if all {
		return memory.Copy(ctx, private, out, nil)
	}
	if *d == nil {
		*d = digests{}
	}
	// The copy runs on several cores, so the map must be complete before it.
	for _, run := range private {
		for group := run.First / groupPages; group*groupPages < run.End(); group++ {
			if (*d)[group] == nil {
				(*d)[group] = new([groupPages]xxh3.Uint128)
			}
		}
	}
	return memory.Copy(ctx, private, out, func(page int, content []byte) (unchanged bool) {
		saved, now := &(*d)[page/groupPages][page%groupPages], xxh3.Hash128(content)
		unchanged, *saved = *saved == now, now
		return unchanged
	})
}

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
