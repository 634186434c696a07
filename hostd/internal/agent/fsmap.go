package agent

import (
	"math"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// From linux/fsmap.h.
const (
	getFSMap     = 0xc0c0583b // FS_IOC_GETFSMAP
	specialOwner = 0x10       // FMR_OF_SPECIAL_OWNER
	lastRecord   = 0x20       // FMR_OF_LAST
	ownerFree    = 1          // FMR_OWN_FREE
)

// fsmapRecord is struct fsmap. Its positions are in bytes.
type fsmapRecord struct {
	device, flags                   uint32
	physical, owner, offset, length uint64
	_                               [3]uint64
}

// fsmapQuery is struct fsmap_head, with room for the answer.
type fsmapQuery struct {
	_, _, count, entries uint32
	_                    [6]uint64
	low, high            fsmapRecord
	records              [256]fsmapRecord
}

// freeBlocks lists up to maxRuns runs of free blocks, from a block on, of the file system that fd is in.
func freeBlocks(fd int, device uint64, from uint32, maxRuns int) (reply agentapi.FreeBlocks, _ error) {
	const unit = agentapi.FreeBlockBytes
	// The kernel's 32-bit form of a device's number is the low half of stat's.
	q := &fsmapQuery{
		low:  fsmapRecord{device: uint32(device), physical: uint64(from) * unit},
		high: fsmapRecord{device: uint32(device), flags: math.MaxUint32, physical: math.MaxUint64, owner: math.MaxUint64, offset: math.MaxUint64},
	}
	q.count = uint32(len(q.records))
	for {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), getFSMap, uintptr(unsafe.Pointer(q))); errno != 0 {
			return reply, errno
		}
		for _, r := range q.records[:q.entries] {
			// A file system's blocks can be smaller than the unit.
			first, end := max(uint64(from), (r.physical+unit-1)/unit), (r.physical+r.length)/unit
			if r.device != uint32(device) || r.flags&specialOwner == 0 || r.owner != ownerFree || first >= end {
				continue
			}
			if len(reply.Runs) == maxRuns {
				reply.Next = from
				return reply, nil
			}
			reply.Runs, from = append(reply.Runs, [2]uint32{uint32(first), uint32(end - first)}), uint32(end)
		}
		if q.entries == 0 || q.records[q.entries-1].flags&lastRecord != 0 {
			return reply, nil
		}
		q.low = q.records[q.entries-1]
	}
}
