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

	mode "github.com/tonistiigi/dchapes-mode"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Owner is a user and a group.
type Owner struct{ UID, GID int }

// Target says where and how to unpack.
type Target struct {
	// Path is absolute. It names a single file's copy, unless it is a directory or ends in a slash.
	Path string
	// Owner replaces that of every entry, if set, and also gets the destination's missing parents.
	Owner *Owner
	// Mode replaces the mode of every entry but an archive's, if set. ModeChange, which is symbolic, changes it instead.
	Mode       *uint32
	ModeChange string
	Rules      hostrpc.CopyRules
}

// isKernelDir reports whether a directory keeps its owner and mode, since a change would not reach the disk.
func isKernelDir(dir string) bool {
	return slices.Contains(kernelDirs, dir) || strings.HasPrefix(dir, "/dev/")
}

type unpacker struct {
	Target
	// dest is Path without its slash, and with its links resolved if the rules follow them.
	dest string
	// intoDir says that dest is known to be meant as a directory.
	intoDir bool
	change  *mode.Set
	buf     []byte
	// dirs holds the directories that were written, whose times are set last.
	dirs []writtenDir
}

type writtenDir struct {
	path string
	at   time.Time
}

// Unpack applies a tar that Pack wrote. Directories are merged. Where the rules do not replace a link to a directory it
// is followed, since /bin is often one: use Unpack only inside a guest.
func Unpack(r io.Reader, t Target) (err error) {
	u := unpacker{Target: t, dest: path.Clean(t.Path), intoDir: strings.HasSuffix(t.Path, "/"), buf: make([]byte, 256<<10)}
	if t.Rules == hostrpc.DockerfileRules {
		if u.dest, err = followLinks("/", u.dest); err != nil {
			return fmt.Errorf("write %.200q: %w", t.Path, err)
		}
	}
	if t.ModeChange != "" {
		change, err := mode.ParseWithUmask(t.ModeChange, 0)
		if err != nil {
			return err
		}
		u.change = &change
	}
	for entries := tar.NewReader(r); ; {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		dest, err := u.place(h.Name, h)
		if err == nil {
			err = u.entry(dest, h, entries)
		}
		if err != nil {
			return fmt.Errorf("write %.200q: %w", dest, err)
		}
	}
	for _, d := range slices.Backward(u.dirs) {
		// A later entry of an archive may have replaced the directory's parent.
		if err := setTime(d.path, d.at); err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
			return err
		}
	}
	return nil
}

// place returns where a name of the entry goes: its own, or that of the file that it is a hard link to.
func (u *unpacker) place(name string, h *tar.Header) (string, error) {
	name = path.Join("/", name)
	switch h.PAXRecords[roleRecord] {
	case sourceRole:
		if !u.intoDir && (u.Rules == hostrpc.LinkRules || !isDir(u.dest)) {
			return u.dest, nil
		}
	case extractedRole: // an archive's links lead nowhere outside the destination
		dir, err := followLinks(u.dest, path.Dir(name))
		return path.Join(dir, path.Base(name)), err
	}
	return u.within(name), nil
}

// within returns where a name is below the destination.
func (u *unpacker) within(name string) string { return path.Join(u.dest, path.Join("/", name)) }

func (u *unpacker) entry(dest string, h *tar.Header, content io.Reader) error {
	role := h.PAXRecords[roleRecord]
	var err error
	switch {
	case role == archiveRole:
		u.intoDir = true
		return u.makeDest(dest, usualDirMode)
	case role == extractedRole && dest == u.dest:
		return nil
	case role == extractedRole:
		err = makeDirs(path.Dir(dest), usualDirMode, nil)
	case role == sourceRole && h.Typeflag == tar.TypeDir && u.Rules != hostrpc.PlainRules:
		u.intoDir, u.dirs = true, append(u.dirs, writtenDir{dest, h.ModTime})
		return u.makeDest(dest, u.destMode())
	case role == sourceRole:
		err = u.makeDest(path.Dir(dest), u.destMode())
	}
	if err != nil {
		return err
	}
	// Otherwise a link stands for the directory that it leads to, and no directory is removed.
	replace := role == extractedRole || u.Rules == hostrpc.LinkRules
	old, err := os.Lstat(dest)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = nil
	case err != nil:
	case h.Typeflag == tar.TypeDir && old.IsDir():
		return u.mergeDir(dest, h)
	case replace:
		err = os.RemoveAll(dest)
	case h.Typeflag == tar.TypeDir && isDir(dest):
		return nil
	case old.IsDir():
		err = errors.New("a file cannot replace a directory")
	default:
		err = unix.Unlink(dest)
	}
	if err != nil {
		return err
	}
	return u.create(dest, h, content)
}

// mergeDir applies an entry to the directory that is there already.
func (u *unpacker) mergeDir(dest string, h *tar.Header) error {
	switch {
	case u.Rules == hostrpc.PlainRules || isKernelDir(dest):
		return nil
	case u.Rules == hostrpc.DockerfileRules && h.PAXRecords[roleRecord] == parentRole:
		return unix.Chmod(dest, uint32(h.Mode)&0o7777) // BuildKit gives it no owner, and no --chmod
	}
	return u.describe(dest, h)
}

func (u *unpacker) create(dest string, h *tar.Header, content io.Reader) (err error) {
	device := int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor)))
	switch h.Typeflag {
	case tar.TypeLink:
		first, err := u.place(h.Linkname, h)
		if err != nil {
			return err
		}
		return unix.Link(first, dest)
	case tar.TypeReg:
		err = u.writeFile(dest, content)
	case tar.TypeDir:
		err = unix.Mkdir(dest, 0o700)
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
	owner := Owner{h.Uid, h.Gid}
	if u.Owner != nil {
		owner = *u.Owner
	}
	if err := unix.Lchown(dest, owner.UID, owner.GID); err != nil {
		return err
	}
	if h.Typeflag != tar.TypeSymlink {
		if err := u.setMode(dest, h); err != nil {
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
	if h.Typeflag == tar.TypeDir {
		u.dirs = append(u.dirs, writtenDir{dest, h.ModTime})
	}
	return setTime(dest, h.ModTime)
}

func (u *unpacker) setMode(dest string, h *tar.Header) error {
	switch {
	case h.PAXRecords[roleRecord] == extractedRole:
	case u.change != nil:
		return os.Chmod(dest, u.change.Apply(h.FileInfo().Mode()))
	case u.Mode != nil:
		return unix.Chmod(dest, *u.Mode&0o7777)
	}
	return unix.Chmod(dest, uint32(h.Mode)&0o7777)
}

func setTime(path string, at time.Time) error {
	t := unix.Timespec{Sec: at.Unix(), Nsec: int64(at.Nanosecond())}
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{t, t}, unix.AT_SYMLINK_NOFOLLOW)
}
