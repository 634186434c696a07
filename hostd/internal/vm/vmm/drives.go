package vmm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
)

// IsDevice reports whether a drive is a block device. If the root drive is not, none is.
func (j Jail) IsDevice(drive int) bool {
	return isBlockDevice(filepath.Join(j.FilesDir, storageapi.DriveFile(drive)))
}

func isBlockDevice(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().Type() == fs.ModeDevice
}

// BypassPageCache sets O_DIRECT on the block devices that a VMM has open, for a VMM that has no such
// option. Otherwise the host would cache shared blocks once for each sandbox, and a pause would
// have to wait for all the writes that it had held back.
func (p *Process) BypassPageCache() error {
	dir := fmt.Sprintf("/proc/%d/fd", p.PID)
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	var errs []error
	for _, e := range entries {
		if fd, err := strconv.Atoi(e.Name()); err == nil && isBlockDevice(filepath.Join(dir, e.Name())) {
			errs = append(errs, p.setDirect(fd))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("make the VMM's drives bypass the page cache: %w", err)
	}
	return nil
}

func (p *Process) setDirect(theirs int) error {
	fd, err := p.copyDescriptor(theirs)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, flags|unix.O_DIRECT)
	}
	return os.NewSyscallError("fcntl", err)
}

// ReadOnly reports whether the guest must be shown a drive as read-only, which its file's mode says.
// If the file cannot be examined, the VMM fails to open it too.
func (j Jail) ReadOnly(drive int) bool {
	if drive == 0 {
		return false
	}
	info, err := os.Stat(filepath.Join(j.FilesDir, storageapi.DriveFile(drive)))
	return err == nil && info.Mode()&0o200 == 0
}
