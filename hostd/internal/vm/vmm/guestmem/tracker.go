package guestmem

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
)

// Tracker tells which pages have been written since they were last marked, by the guest or by its devices.
//
// It uses the asynchronous write protection of userfaultfd, which needs Linux 6.7. A mark is a bit in
// the VMM's page table, and the kernel clears it at the next write without stopping the writer. So
// the marks outlast hostd, follow pages into swap, and need nothing from the VMM.
type Tracker struct {
	Memory
	// Userfault is a userfaultfd of the VMM's process.
	Userfault *os.File
}

// The requests, and the categories of pages that a scan tells apart.
const (
	ioctlEnable   = 0xc018aa3f // UFFDIO_API
	ioctlRegister = 0xc020aa00 // UFFDIO_REGISTER
	ioctlScan     = 0xc0606610 // PAGEMAP_SCAN

	isRegistered = 1 << 0
	isWritten    = 1 << 1
	isOfFile     = 1 << 2
	isPresent    = 1 << 3
	isSwapped    = 1 << 4
)

// query selects pages: those that have all of some categories, none of others, and any of a third set.
type query struct {
	all, none, anyOf uint64
	mark             bool
}

var (
	// This scan reads only the page tables. Telling which pages are the file's costs many times as much.
	unmarked = query{all: isWritten, anyOf: isPresent | isSwapped}
	// A page that has never been marked counts as written, so the file's own pages are left out.
	written = query{all: isWritten, none: isOfFile, anyOf: isPresent | isSwapped}
	// A VMM frees a guest's pages by mapping new, empty memory over them, which is not registered.
	freed = query{none: isRegistered}
)

// Changes are what must be saved: first Freed as zeros, and then the content of Written.
type Changes struct{ Freed, Written []Run }

// Start begins the tracking, before the guest runs.
func (t Tracker) Start() error {
	const version, unpopulated, async = 0xaa, 1 << 13, 1 << 15
	request := [3]uint64{version, unpopulated | async}
	if _, err := ioctl(t.Userfault, ioctlEnable, unsafe.Pointer(&request)); err != nil {
		return fmt.Errorf("turn on asynchronous write protection, which needs Linux 6.7: %w", err)
	}
	return t.register()
}

func (t Tracker) register() error {
	const writeProtect = 2
	for _, r := range t.Regions {
		request := [4]uint64{uint64(r.Address), uint64(r.Count) * PageBytes, writeProtect}
		if _, err := ioctl(t.Userfault, ioctlRegister, unsafe.Pointer(&request)); err != nil {
			return fmt.Errorf("register the guest's memory for write protection: %w", err)
		}
	}
	return nil
}

// Changes returns what has changed since the last Mark, or since Start.
func (t Tracker) Changes() (Changes, error) { return t.changes(false) }

// Mark is Changes, and also marks the pages that it returns. The guest may be running.
//
// A read from a drive that is under way can still write to a marked page without clearing the mark. So
// copy the pages only once all such reads have ended.
func (t Tracker) Mark() (Changes, error) { return t.changes(true) }

func (t Tracker) changes(mark bool) (c Changes, err error) {
	if c.Freed, err = t.scan(t.Regions, freed); err == nil && mark && len(c.Freed) > 0 {
		err = t.register()
	}
	if err != nil {
		return c, err
	}
	candidates, err := t.scan(t.Regions, unmarked)
	if err != nil {
		return c, err
	}
	q := written
	q.mark = mark
	c.Written, err = t.scan(t.around(candidates), q)
	return c, err
}

// around returns regions that cover the runs and little else. Marking makes KVM forget its own mappings
// of a whole region, and the guest must then fault in again each page there that it uses.
func (t Tracker) around(runs []Run) (regions []Region) {
	const widestGap = 64 // pages
	var places []unix.RemoteIovec
	for _, run := range runs {
		places = t.addresses(places[:0], run)
		for _, at := range places {
			part := Region{Run{First: run.First, Count: at.Len / PageBytes}, at.Base}
			run.First = part.End()
			if i := len(regions) - 1; i >= 0 && part.First-regions[i].End() <= widestGap && regions[i].addressOf(part.First) == part.Address {
				regions[i].Count = part.End() - regions[i].First
			} else {
				regions = append(regions, part)
			}
		}
	}
	return regions
}

// scanRequest is the kernel's struct pm_scan_arg.
type scanRequest struct {
	size, flags, start, end, walkEnd uint64
	found                            *[512]struct{ start, end, categories uint64 }
	mostFound, mostPages             uint64
	inverted, all, anyOf, returned   uint64
}

func (t Tracker) scan(regions []Region, q query) (runs []Run, err error) {
	pagemap, err := t.openPagemap()
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	request := scanRequest{inverted: q.none, all: q.all | q.none, anyOf: q.anyOf, returned: q.all | q.none}
	request.size, request.found = uint64(unsafe.Sizeof(request)), new([512]struct{ start, end, categories uint64 })
	if request.mostFound = uint64(len(request.found)); q.mark {
		request.flags = 1 // PM_SCAN_WP_MATCHING
	}
	for _, r := range regions {
		for request.start, request.end = uint64(r.Address), uint64(r.addressOf(r.End())); request.start < request.end; request.start = request.walkEnd {
			n, err := ioctl(pagemap, ioctlScan, unsafe.Pointer(&request))
			if err != nil {
				return nil, fmt.Errorf("scan the pages of process %d: %w", t.PID, err)
			}
			for _, found := range request.found[:n] {
				runs = consecutive.Append(runs, Run{First: r.pageAt(uintptr(found.start)), Count: int(found.end-found.start) / PageBytes})
			}
		}
	}
	return runs, nil
}

func ioctl(f *os.File, request uintptr, argument unsafe.Pointer) (int, error) {
	n, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(argument))
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
