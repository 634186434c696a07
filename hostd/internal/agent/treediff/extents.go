package treediff

import (
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From Linux's include/uapi/linux/fiemap.h.
const (
	ioctlFiemap     = 0xc020660b // FS_IOC_FIEMAP
	extentLast      = 0x1
	extentUnwritten = 0x800

	extentsPerCall = 64
)

// extent is struct fiemap_extent: where a run of a file's bytes is on its drive.
type extent struct {
	logical, physical, length uint64
	_                         [2]uint64
	flags                     uint32
	_                         [3]uint32
}

// plain reports whether the bytes are just where the extent says, and not for one inside the inode.
func (e extent) plain() bool { return e.flags&^(extentLast|extentUnwritten) == 0 }

// extentMap is struct fiemap, with room for its extents.
type extentMap struct {
	start, length          uint64
	_, mapped, capacity, _ uint32
	extents                [extentsPerCall]extent
}

// read returns the next extents of the file from an offset on, if its file system tells them.
func (m *extentMap) read(f *os.File, from uint64) (_ []extent, ok bool) {
	m.start, m.length, m.capacity = from, math.MaxInt64, extentsPerCall
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), ioctlFiemap, uintptr(unsafe.Pointer(m))); errno != 0 {
		return nil, false
	}
	return m.extents[:m.mapped], true
}
