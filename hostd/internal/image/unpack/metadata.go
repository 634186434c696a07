package unpack

import (
	"archive/tar"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const xattrRecord = "SCHILY.xattr."

// setMetadata gives a file the header's owner, mode, attributes and times. The order matters: a
// change of owner clears the setuid bit and capabilities.
func setMetadata(dir int, name string, h *tar.Header) error {
	if err := unix.Fchownat(dir, name, h.Uid, h.Gid, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return fmt.Errorf("set the owner: %w", err)
	}
	if h.Typeflag != tar.TypeSymlink {
		if err := unix.Fchmodat(dir, name, uint32(h.Mode&0o7777), 0); err != nil {
			return fmt.Errorf("set the mode: %w", err)
		}
	}
	if err := setXattrs(procPath(dir, name), h); err != nil {
		return err
	}
	accessed := h.AccessTime
	if accessed.IsZero() {
		accessed = h.ModTime
	}
	return unix.UtimesNanoAt(dir, name, []unix.Timespec{timespec(accessed), timespec(h.ModTime)}, unix.AT_SYMLINK_NOFOLLOW)
}

func timespec(t time.Time) unix.Timespec {
	return unix.Timespec{Sec: t.Unix(), Nsec: int64(t.Nanosecond())}
}

// hostXattr reports whether an attribute describes the machine that built the image.
func hostXattr(name string) bool { return name == "security.selinux" || name == "system.nfs4_acl" }

// setXattrs also removes what a lower layer gave a directory, and what a new file has inherited.
func setXattrs(path string, h *tar.Header) error {
	size, err := unix.Llistxattr(path, nil)
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return fmt.Errorf("list the attributes: %w", err)
	}
	if size > 0 {
		names := make([]byte, size)
		if size, err = unix.Llistxattr(path, names); err != nil {
			return fmt.Errorf("list the attributes: %w", err)
		}
		for name := range strings.SplitSeq(string(names[:size]), "\x00") {
			if name == "" || hostXattr(name) {
				continue
			}
			if err := unix.Lremovexattr(path, name); err != nil {
				return fmt.Errorf("remove the attribute %.100q: %w", name, err)
			}
		}
	}
	for record, value := range h.PAXRecords {
		name, ok := strings.CutPrefix(record, xattrRecord)
		if !ok || hostXattr(name) {
			continue
		}
		// Linux has no room for other systems' attributes, such as com.apple.*, nor for user.* on a
		// link or a device.
		switch err := unix.Lsetxattr(path, name, []byte(value), 0); {
		case err == nil, errors.Is(err, unix.ENOTSUP), errors.Is(err, unix.EPERM) && strings.HasPrefix(name, "user."):
		case errors.Is(err, unix.ENOSPC):
			return fmt.Errorf("%w: its attributes do not fit in a block of %d bytes", ErrMalformed, blockBytes)
		default:
			return fmt.Errorf("set the attribute %.100q: %w", name, err)
		}
	}
	return nil
}
