// Package ublk serves block devices from user space, through the kernel's ublk driver.
//
// The serving process must never open its own devices. If it were killed while it waited for one,
// it could not exit, because the kernel fails a device's requests only once its server has gone.
package ublk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/linux/uring"
)

const (
	controlPath = "/dev/ublk-control"
	classDir    = "/sys/class/ublk-char"
	// Warren's devices have the numbers that udevRule matches.
	firstID, countIDs = 900_000, 100_000
)

// The control commands, which are numbered as ioctls with an argument of 32 bytes.
const (
	commandGetInfo   = 0x8020_7502
	commandAdd       = 0xc020_7504
	commandStart     = 0xc020_7506
	commandStop      = 0xc020_7507
	commandSetParams = 0xc020_7508
	commandGetParams = 0x8020_7509
	commandDelete    = 0x8020_7514 // the one that does not wait for the device's users
)

// info is struct ublksrv_ctrl_dev_info.
type info struct {
	queues, depth uint16
	_             uint32
	maxBytes, id  uint32
	_             uint64
	flags, owner  uint64
	_             [3]uint64
}

// params is struct ublk_params, up to the device numbers.
type params struct {
	length, types uint32

	attributes                                              uint32
	logicalShift, physicalShift, optimalShift, minimumShift uint8
	maxSectors, _                                           uint32
	sectors, _                                              uint64

	_, discardGranularity, maxDiscardSectors, maxZeroSectors uint32
	maxDiscardSegments, _                                    uint16

	_, _, major, minor uint32
}

// Check returns why this host cannot serve devices, or nil. It changes nothing.
func Check() error {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	release := unix.ByteSliceToString(name.Release[:])
	var major, minor int
	if _, _ = fmt.Sscanf(release, "%d.%d", &major, &minor); major*1000+minor < 6012 {
		return fmt.Errorf("ublk needs Linux 6.12 or later, and this is %s", release)
	}
	switch err := control(commandGetInfo, firstID, &info{}, 0); {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s is missing: the kernel has no ublk, or it needs `modprobe ublk_drv`", controlPath)
	case err != nil && !errors.Is(err, unix.ENODEV):
		return fmt.Errorf("ublk needs root and io_uring (see the sysctl kernel.io_uring_disabled): %w", err)
	}
	return nil
}

// control sends one command. Each has a ring of its own, so that a slow one holds up no other.
func control[T any](command uint64, id uint32, buffer *T, argument uint64) error {
	f, err := os.OpenFile(controlPath, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	runtime.LockOSThread() // a command ends with the thread that sent it
	defer runtime.UnlockOSThread()
	ring, err := uring.New(1)
	if err != nil {
		return err
	}
	defer ring.Close()
	var pinner runtime.Pinner
	defer pinner.Unpin()
	var length uint64
	if buffer != nil {
		pinner.Pin(buffer)
		length = uint64(unsafe.Sizeof(*buffer))
	}
	const noQueue = 0xffff
	ring.Push(uring.Entry{
		Op: uring.OpCommand, FD: int32(f.Fd()), Offset: command,
		Command: [10]uint64{uint64(id) | noQueue<<32 | length<<48, uint64(uintptr(unsafe.Pointer(buffer))), argument},
	})
	done, err := ring.Next()
	if err != nil {
		return err
	}
	return done.Err()
}

func order(command uint64, id uint32, argument uint64) error {
	return control[byte](command, id, nil, argument)
}

// Sweep deletes the devices that were made for an owner. The kernel keeps them when their server dies.
func Sweep(owner uint64) error {
	entries, _ := os.ReadDir(classDir) // without the driver there are none
	var errs []error
	for _, e := range entries {
		var id uint32
		var about info
		if _, err := fmt.Sscanf(e.Name(), "ublkc%d", &id); err != nil || id < firstID {
			continue
		}
		err := control(commandGetInfo, id, &about, 0)
		if err == nil && about.owner == owner {
			err = order(commandDelete, id, 0)
		}
		if err != nil && !errors.Is(err, unix.ENODEV) {
			errs = append(errs, fmt.Errorf("delete %s: %w", e.Name(), err))
		}
	}
	return errors.Join(errs...)
}

// udevRule sets two flags against probing, because some rules, such as bcache's, heed only the device mapper's.
const udevRule = `# Written by Warren. Guests write these drives, so the host must not look into them.
SUBSYSTEM=="block", KERNEL=="ublkb9?????", ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", ENV{DM_UDEV_DISABLE_OTHER_RULES_FLAG}="1", ENV{SYSTEMD_READY}="0", ENV{UDISKS_IGNORE}="1", OPTIONS:="nowatch"
`

// HideFromUdev keeps udev, if it runs, from probing the devices for file systems, RAID members and
// the like. The rule lasts until the host boots again.
func HideFromUdev() error {
	const dir, path = "/run/udev/rules.d", "/run/udev/rules.d/10-warren.rules"
	if _, err := os.Stat("/run/udev/control"); err != nil {
		return nil
	}
	if have, _ := os.ReadFile(path); string(have) == udevRule {
		return nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(udevRule), 0o644)
}
