package quiet

import (
	"os"

	"golang.org/x/sys/unix"
)

// WarmFreePages uses some memory and frees it, which makes it the next that the kernel hands out.
//
// A machine that reports free pages to its hypervisor fills its page cache five times as slowly with
// those as with pages that were just freed. Without this, a benchmark would favour
// whichever side had freed memory last.
func WarmFreePages(bytes int) {
	memory, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return // which costs only precision
	}
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
	for i := 0; i < bytes; i += os.Getpagesize() {
		memory[i] = 1
	}
	_ = unix.Munmap(memory)
}
