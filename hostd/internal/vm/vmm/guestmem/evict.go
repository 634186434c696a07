package guestmem

import (
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// EvictUnchanged frees the file's pages that this process alone has mapped. The guest reads them from the
// file again when it needs them. Private pages stay.
func (m Memory) EvictUnchanged() error {
	runs, err := m.pages(func(entry uint64) bool { return entry&entryPresent != 0 && entry&entryOfFile != 0 })
	if err != nil {
		return err
	}
	var ranges []unix.RemoteIovec
	for _, run := range runs {
		ranges = m.addresses(ranges, run)
	}
	pidfd, err := unix.PidfdOpen(m.PID, 0)
	if err != nil {
		return os.NewSyscallError("pidfd_open", err)
	}
	defer unix.Close(pidfd)
	const mostRanges = 1024 // in one call
	for part := range slices.Chunk(ranges, mostRanges) {
		_, _, errno := unix.Syscall6(unix.SYS_PROCESS_MADVISE, uintptr(pidfd), uintptr(unsafe.Pointer(&part[0])), uintptr(len(part)), unix.MADV_PAGEOUT, 0, 0)
		if errno != 0 {
			return os.NewSyscallError("process_madvise", errno)
		}
	}
	return nil
}
