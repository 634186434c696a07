package qemu

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
)

// Bits of an entry in /proc/PID/pagemap.
const (
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
)

// mapping is where a process has the guest's memory.
type mapping struct {
	pid         int
	start, size uintptr
}

// findMapping finds the process's mapping of the whole file at path.
func findMapping(pid int, path string) (mapping, error) {
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil {
		return mapping{}, &os.PathError{Op: "stat", Path: path, Err: err}
	}
	maps, err := os.Open(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return mapping{}, err
	}
	defer maps.Close()
	for lines := bufio.NewScanner(maps); lines.Scan(); {
		var (
			start, end, offset uintptr
			permissions        string
			major, minor       uint32
			inode              uint64
		)
		_, err := fmt.Sscanf(lines.Text(), "%x-%x %s %x %x:%x %d", &start, &end, &permissions, &offset, &major, &minor, &inode)
		if err == nil && inode == st.Ino && unix.Mkdev(major, minor) == st.Dev && offset == 0 && int64(end-start) == st.Size {
			return mapping{pid: pid, start: start, size: end - start}, nil
		}
	}
	return mapping{}, fmt.Errorf("process %d does not map all of %s", pid, path)
}

// skipShared returns the first stripe from the given one on that can have a private page, or the
// number of stripes. It passes over memory without page tables at no cost. Before Linux 6.7 it cannot
// tell, and skips nothing.
func skipShared(m mapping, pagemap *os.File, stripe int64) int64 {
	const (
		pagemapScan                  = 0xc0606610
		isFile, isPresent, isSwapped = 1 << 2, 1 << 3, 1 << 4
	)
	var found struct{ start, end, categories uint64 }
	scan := struct {
		size, flags, start, end, walkEnd uint64
		regions                          unsafe.Pointer
		maxRegions, maxPages             uint64
		inverted, all, anyOf, returned   uint64
	}{
		start: uint64(m.start) + uint64(stripe)*stripeSize, end: uint64(m.start + m.size),
		regions: unsafe.Pointer(&found), maxRegions: 1, maxPages: 1,
		inverted: isFile, all: isFile, anyOf: isPresent | isSwapped, returned: isPresent,
	}
	scan.size = uint64(unsafe.Sizeof(scan))
	switch n, _, errno := unix.Syscall(unix.SYS_IOCTL, pagemap.Fd(), pagemapScan, uintptr(unsafe.Pointer(&scan))); {
	case errno != 0:
		return stripe
	case n == 0:
		return int64(m.size / stripeSize)
	}
	return int64(found.start-uint64(m.start)) / stripeSize
}

// privatePages returns the numbers of a stripe's private pages.
func privatePages(m mapping, pagemap *os.File, stripe int64) ([]int, error) {
	base := m.start + uintptr(stripe)*stripeSize
	var entries [stripePages * 8]byte
	if _, err := pagemap.ReadAt(entries[:], int64(base/pageSize*8)); err != nil {
		return nil, fmt.Errorf("read the page map: %w", err)
	}
	var pages []int
	for i := range stripePages {
		e := binary.NativeEndian.Uint64(entries[i*8:])
		if e&pageSwapped != 0 || e&(pagePresent|pageOfFile) == pagePresent {
			pages = append(pages, i)
		}
	}
	return pages, nil
}

// readPages copies some of a stripe's pages to their places in buf.
func readPages(m mapping, stripe int64, pages []int, buf *[stripeSize]byte) error {
	if len(pages) == 0 {
		return nil
	}
	base := m.start + uintptr(stripe)*stripeSize
	var local []unix.Iovec
	var remote []unix.RemoteIovec
	for first, n := range consecutive.Runs(pages) {
		offset, size := first*pageSize, n*pageSize
		local = append(local, unix.Iovec{Base: &buf[offset], Len: uint64(size)})
		remote = append(remote, unix.RemoteIovec{Base: base + uintptr(offset), Len: size})
	}
	n, err := unix.ProcessVMReadv(m.pid, local, remote, 0)
	if err == nil && n != len(pages)*pageSize {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return fmt.Errorf("read the memory of process %d: %w", m.pid, err)
	}
	return nil
}
