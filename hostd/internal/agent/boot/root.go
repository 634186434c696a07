package boot

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

const (
	newRoot = "/sysroot"
	// Access times would make every read a write, and so enlarge every capture.
	rootFlags = unix.MS_NOATIME

	ext4ResizeFS = 0x40086610 // EXT4_IOC_RESIZE_FS
)

func mountRoot(device string) error {
	if err := awaitDevice(device); err != nil {
		return err
	}
	have, room, err := measure(device)
	if err != nil {
		return fmt.Errorf("read the root drive %s: %w", device, err)
	}
	if err := mountAll([]mount{{device, newRoot, "ext4", rootFlags, "noinit_itable"}}); err != nil {
		return err
	}
	if room > have {
		if err := grow(room); err != nil {
			return fmt.Errorf("grow the root file system from %d to %d blocks: %w", have, room, err)
		}
	}
	return nil
}

// measure returns the blocks that the ext4 file system on device has, and how many would fit.
func measure(device string) (have, room uint64, err error) {
	f, err := os.Open(device)
	if err != nil {
		return 0, 0, err
	}
	defer f.Close()
	var super [1024]byte
	if _, err := f.ReadAt(super[:], 1024); err != nil {
		return 0, 0, err
	}
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return 0, 0, err
	}
	const (
		blocksLow, logBlockSize, magic, incompatible, blocksHigh = 0x04, 0x18, 0x38, 0x60, 0x150
		feature64Bit                                             = 0x80
	)
	le := binary.LittleEndian
	if le.Uint16(super[magic:]) != unix.EXT4_SUPER_MAGIC {
		return 0, 0, errors.New("it holds no ext4 file system")
	}
	have = uint64(le.Uint32(super[blocksLow:]))
	if le.Uint32(super[incompatible:])&feature64Bit != 0 {
		have |= uint64(le.Uint32(super[blocksHigh:])) << 32
	}
	return have, uint64(size) >> (10 + le.Uint32(super[logBlockSize:])), nil
}

func grow(blocks uint64) error {
	root, err := os.Open(newRoot)
	if err != nil {
		return err
	}
	defer root.Close()
	// Under noinit_itable a resize zeroes every new inode table at once. Under init_itable it leaves
	// that to a background thread, which the second remount stops.
	if err := unix.Mount("", newRoot, "", unix.MS_REMOUNT|rootFlags, "init_itable"); err != nil {
		return err
	}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, root.Fd(), ext4ResizeFS, uintptr(unsafe.Pointer(&blocks))); errno != 0 {
		return errno
	}
	return unix.Mount("", newRoot, "", unix.MS_REMOUNT|rootFlags, "noinit_itable")
}

// switchRoot frees the modules that are loaded, and makes the drive the root. The agent's own pages stay in
// memory, so it never waits for the disk to run its code.
func switchRoot() error {
	for _, m := range kernelMounts {
		if err := mountPoint(newRoot + m.target); err != nil {
			return err
		}
		if err := unix.Mount(m.target, newRoot+m.target, "", unix.MS_MOVE, ""); err != nil {
			return fmt.Errorf("move %s: %w", m.target, err)
		}
	}
	if err := os.RemoveAll(agentapi.ModulesDir); err != nil {
		return err
	}
	if err := unix.Chdir(newRoot); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return err
	}
	return unix.Chdir("/")
}
