package filecopy

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Owner is a user and a group.
type Owner struct{ UID, GID int }

// Target says where and how to unpack.
type Target struct {
	// Path is absolute. It names a single file's copy, unless it is a directory or ends in a slash.
	Path string
	// Owner and Mode replace those of every entry, if set. The owner also gets missing parents.
	Owner *Owner
	Mode  *uint32
}

type unpacker struct {
	Target
	buf []byte
	// made holds the directories that are new, whose times are set last.
	made []madeDir
}

type madeDir struct {
	path string
	at   time.Time
}

// Unpack applies a tar that Pack wrote. Directories are merged, and one that exists keeps its owner
// and mode. Links to directories are followed, since /bin is often one: use it only inside a guest.
func Unpack(r io.Reader, t Target) error {
	u := unpacker{Target: t, buf: make([]byte, 256<<10)}
	for entries := tar.NewReader(r); ; {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		dest := u.place(h.Name)
		if h.PAXRecords[soleRecord] != "" && !strings.HasSuffix(t.Path, "/") && !isDir(t.Path) {
			dest = t.Path
		}
		if err := u.entry(dest, h, entries); err != nil {
			return fmt.Errorf("write %.200q: %w", dest, err)
		}
	}
	for _, d := range slices.Backward(u.made) {
		if err := setTime(d.path, d.at); err != nil {
			return err
		}
	}
	return nil
}

func (u *unpacker) place(name string) string { return path.Join(u.Path, path.Join("/", name)) }

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func (u *unpacker) entry(dest string, h *tar.Header, content io.Reader) error {
	if h.Typeflag == tar.TypeDir && isDir(dest) {
		return nil
	}
	if err := u.makeParents(path.Dir(dest)); err != nil {
		return err
	}
	if err := unix.Unlink(dest); errors.Is(err, unix.EISDIR) {
		return errors.New("a file cannot replace a directory")
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var err error
	device := int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor)))
	switch h.Typeflag {
	case tar.TypeLink:
		return unix.Link(u.place(h.Linkname), dest)
	case tar.TypeReg:
		err = u.writeFile(dest, content)
	case tar.TypeDir:
		err = unix.Mkdir(dest, 0o700)
		u.made = append(u.made, madeDir{dest, h.ModTime})
	case tar.TypeSymlink:
		err = unix.Symlink(h.Linkname, dest)
	case tar.TypeFifo:
		err = unix.Mkfifo(dest, 0o600)
	case tar.TypeChar:
		err = unix.Mknod(dest, unix.S_IFCHR, device)
	case tar.TypeBlock:
		err = unix.Mknod(dest, unix.S_IFBLK, device)
	default:
		err = fmt.Errorf("entries of type %q are not supported", h.Typeflag)
	}
	if err != nil {
		return err
	}
	return u.describe(dest, h)
}

func (u *unpacker) writeFile(dest string, content io.Reader) error {
	f, err := os.OpenFile(dest, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{f}, content, u.buf) // hides ReadFrom, which has its own buffer
	return errors.Join(err, f.Close())
}

// describe sets a file's owner, mode and attributes. The owner comes first, since changing it clears the setuid bit and
// capabilities.
func (u *unpacker) describe(dest string, h *tar.Header) error {
	owner, mode := Owner{h.Uid, h.Gid}, uint32(h.Mode)
	if u.Owner != nil {
		owner = *u.Owner
	}
	if u.Mode != nil {
		mode = *u.Mode
	}
	if err := unix.Lchown(dest, owner.UID, owner.GID); err != nil {
		return err
	}
	if h.Typeflag != tar.TypeSymlink {
		if err := unix.Chmod(dest, mode&0o7777); err != nil {
			return err
		}
	}
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, attributePrefix); ok {
			// Archives made on macOS have attributes that Linux has no place for.
			if err := unix.Lsetxattr(dest, name, []byte(value), 0); err != nil && !errors.Is(err, unix.ENOTSUP) {
				return fmt.Errorf("set the attribute %.100q: %w", name, err)
			}
		}
	}
	return setTime(dest, h.ModTime)
}

func setTime(path string, at time.Time) error {
	t := unix.Timespec{Sec: at.Unix(), Nsec: int64(at.Nanosecond())}
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
}

func (u *unpacker) makeParents(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := u.makeParents(path.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); err != nil || u.Owner == nil {
		return err
	}
	return os.Lchown(dir, u.Owner.UID, u.Owner.GID)
}
