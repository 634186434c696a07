// Package guestmem finds out which pages a guest has changed, and copies them out of its VMM's process.
//
// A restored guest's memory is a private mapping of a file. A page that the guest has written is a
// private copy, in memory or in swap, and every other page is still the file's. Pages are numbered by
// their place in that file.
package guestmem

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
)

// PageBytes is the size of a page.
const PageBytes = 4096

// Run is a run of pages.
type Run = consecutive.Run

// Memory says where a process has a guest's memory.
type Memory struct {
	PID int
	// Regions are in the order of their pages.
	Regions []Region
}

// Region is a run of pages that lie side by side in the process.
type Region struct {
	Run
	Address uintptr
}

func (r Region) addressOf(page int) uintptr { return r.Address + uintptr(page-r.First)*PageBytes }

func (r Region) pageAt(address uintptr) int { return r.First + int((address-r.Address)/PageBytes) }

// FindWhole is Find for a process that must map each page of the file once.
func FindWhole(pid int, path string) (Memory, error) {
	m, err := Find(pid, path)
	if err != nil {
		return m, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return m, err
	}
	var joined []Run
	for _, r := range m.Regions {
		joined = consecutive.Append(joined, r.Run)
	}
	if !slices.Equal(joined, []Run{{Count: int(info.Size() / PageBytes)}}) {
		return m, fmt.Errorf("process %d does not map all of %s once", pid, path)
	}
	return m, nil
}

// Find returns the process's mappings of the file at path.
func Find(pid int, path string) (Memory, error) {
	m := Memory{PID: pid}
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil {
		return m, &os.PathError{Op: "stat", Path: path, Err: err}
	}
	maps, err := os.Open(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return m, err
	}
	defer maps.Close()
	file := fmt.Sprintf(" %02x:%02x %d ", unix.Major(st.Dev), unix.Minor(st.Dev), st.Ino)
	lines := bufio.NewScanner(maps)
	for lines.Scan() {
		fields, _, found := strings.Cut(lines.Text(), file)
		if !found {
			continue
		}
		var start, end, offset uintptr
		var permissions string
		if _, err := fmt.Sscanf(fields, "%x-%x %s %x", &start, &end, &permissions, &offset); err != nil {
			return m, fmt.Errorf("read the mappings of process %d: %w", pid, err)
		}
		m.Regions = append(m.Regions, Region{Run{First: int(offset / PageBytes), Count: int((end - start) / PageBytes)}, start})
	}
	slices.SortFunc(m.Regions, func(a, b Region) int { return a.First - b.First })
	return m, lines.Err()
}

// Bits of an entry in /proc/PID/pagemap.
const (
	entryPresent = 1 << 63
	entrySwapped = 1 << 62
	entryOfFile  = 1 << 61
)

// Private returns the pages that the guest has written since its restore, less those that it has since
// given back to the host.
func (m Memory) Private() ([]Run, error) {
	return m.pages(func(entry uint64) bool { return entry&(entryPresent|entrySwapped) != 0 && entry&entryOfFile == 0 })
}

func (m Memory) openPagemap() (*os.File, error) {
	return os.Open(fmt.Sprintf("/proc/%d/pagemap", m.PID))
}

// pages returns those whose entry in the process's page map matches.
func (m Memory) pages(match func(entry uint64) bool) (runs []Run, err error) {
	pagemap, err := m.openPagemap()
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	const entryBytes, step = 8, 8192
	buf := make([]byte, step*entryBytes)
	for _, r := range m.Regions {
		for first := r.First; first < r.End(); first += step {
			count := min(step, r.End()-first)
			if _, err := pagemap.ReadAt(buf[:count*entryBytes], int64(r.addressOf(first)/PageBytes*entryBytes)); err != nil {
				return nil, fmt.Errorf("read the page map of process %d: %w", m.PID, err)
			}
			for i := range count {
				if entry := binary.NativeEndian.Uint64(buf[i*entryBytes:]); entry != 0 && match(entry) {
					runs = consecutive.Append(runs, Run{First: first + i, Count: 1})
				}
			}
		}
	}
	return runs, nil
}

// addresses appends where the process has a run, which is in two places if it crosses into another region.
func (m Memory) addresses(to []unix.RemoteIovec, run Run) []unix.RemoteIovec {
	i, _ := slices.BinarySearchFunc(m.Regions, run.First, func(r Region, page int) int { return r.End() - 1 - page })
	for _, r := range m.Regions[i:] {
		first, end := max(run.First, r.First), min(run.End(), r.End())
		if first >= end {
			break
		}
		to = append(to, unix.RemoteIovec{Base: r.addressOf(first), Len: (end - first) * PageBytes})
	}
	return to
}
