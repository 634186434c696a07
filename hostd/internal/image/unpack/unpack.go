// Package unpack applies an OCI layer to a directory.
//
// A layer is hostile. The kernel resolves every directory as if the root were "/", and the last
// part of a name is never followed, so nothing outside the root is read or changed.
package unpack

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// applier is the state of one layer. Its memory grows by a few words for each entry.
type applier struct {
	root int
	buf  []byte
	// own holds the names that this layer has made, and their ancestors. Whiteouts spare them.
	own map[entryKey]struct{}
	// dir is the directory of the last entry.
	dir *directory
}

// Apply adds, replaces and removes what the tar says, under root. It needs the powers of the root
// user, and nothing else may change the tree meanwhile. Call Scan first to bound the work.
func Apply(ctx context.Context, root *os.File, r io.Reader) (err error) {
	a := &applier{root: int(root.Fd()), buf: make([]byte, bufferBytes), own: map[entryKey]struct{}{}}
	defer func() { err = errors.Join(err, a.leave()) }()
	entries := tar.NewReader(contextReader{ctx, r})
	for {
		h, err := next(entries)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			if err = a.apply(h, entries); err != nil {
				err = fmt.Errorf("%.200q: %w", h.Name, blame(err))
			}
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			return err
		}
	}
}

// blame wraps in ErrMalformed the errors that the layer caused, and leaves those of the disk as they are.
func blame(err error) error {
	errno, _ := errors.AsType[unix.Errno](err)
	if slices.Contains([]unix.Errno{
		unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.ENAMETOOLONG, unix.EMLINK, unix.EPERM, unix.EINVAL, unix.E2BIG, unix.ERANGE, unix.EFBIG,
	}, errno) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return err
}

func (a *applier) apply(h *tar.Header, content io.Reader) error {
	if h.Name == "/" {
		if h.Typeflag != tar.TypeDir {
			return fmt.Errorf("%w: the root is not a directory", ErrMalformed)
		}
		if err := a.leave(); err != nil {
			return err
		}
		return setMetadata(a.root, ".", h)
	}
	parent, name := path.Dir(h.Name), path.Base(h.Name)
	// Layers from the aufs driver keep its own bookkeeping under such names.
	if strings.HasPrefix(h.Name, "/.wh..wh.") && name != opaqueMarker {
		return nil
	}
	if hidden, ok := strings.CutPrefix(name, whiteoutPrefix); ok {
		return a.whiteout(parent, hidden, name == opaqueMarker)
	}
	dir, err := a.enter(parent, true)
	if err != nil {
		return err
	}
	if err := a.claim(dir, name); err != nil {
		return err
	}
	if h.Typeflag == tar.TypeLink {
		return a.link(dir, name, h.Linkname)
	}
	err = a.create(dir.fd, name, h, content)
	if errors.Is(err, unix.EEXIST) {
		if h.Typeflag == tar.TypeDir && isDirectory(dir.fd, name) {
			return setMetadata(dir.fd, name, h)
		}
		if err = a.remove(dir, name, false, 0); err == nil {
			err = a.create(dir.fd, name, h, content)
		}
		dir.path = "" // the way to it may have led through what was removed
	}
	if err != nil {
		return err
	}
	return setMetadata(dir.fd, name, h)
}

func (a *applier) whiteout(parent, name string, opaque bool) error {
	if name == "" || name == "." || name == ".." {
		return fmt.Errorf("%w: the whiteout names no file", ErrMalformed)
	}
	dir, err := a.enter(parent, false)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	if err != nil {
		return err
	}
	dir.path = "" // the way to it may lead through what is removed
	if opaque {
		return a.empty(dir, true, 0)
	}
	return a.remove(dir, name, true, 0)
}

// create makes a new file of any type, or returns EEXIST before it reads any content.
func (a *applier) create(dir int, name string, h *tar.Header, content io.Reader) error {
	device := int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor)))
	switch h.Typeflag {
	case tar.TypeDir:
		return unix.Mkdirat(dir, name, 0o700)
	case tar.TypeSymlink:
		return unix.Symlinkat(h.Linkname, dir, name)
	case tar.TypeChar:
		return unix.Mknodat(dir, name, unix.S_IFCHR, device)
	case tar.TypeBlock:
		return unix.Mknodat(dir, name, unix.S_IFBLK, device)
	case tar.TypeFifo:
		return unix.Mknodat(dir, name, unix.S_IFIFO, 0)
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		if err != nil {
			return err
		}
		f := os.NewFile(uintptr(fd), name)
		return errors.Join(a.fill(f, content, h.Size), f.Close())
	}
	return fmt.Errorf("%w: it has the unknown type %q", ErrMalformed, h.Typeflag)
}

var zeros [bufferBytes]byte

// fill writes a file's content, and leaves long runs of zeros as holes.
func (a *applier) fill(f *os.File, content io.Reader, size int64) error {
	for offset := int64(0); offset < size; {
		part := a.buf[:min(int64(len(a.buf)), size-offset)]
		if _, err := io.ReadFull(content, part); err != nil {
			return err
		}
		if last := offset+int64(len(part)) == size; last || !bytes.Equal(part, zeros[:]) {
			if _, err := f.WriteAt(part, offset); err != nil {
				return err
			}
		}
		offset += int64(len(part))
	}
	return nil
}

// link gives a file of this or a lower layer another name. The file keeps its metadata.
func (a *applier) link(dir *directory, name, target string) error {
	target = path.Clean("/" + target)
	from, err := a.open(path.Dir(target))
	if err != nil {
		return fmt.Errorf("link to %.200q: %w", target, err)
	}
	defer unix.Close(from.fd)
	if target == "/" {
		return unix.EPERM
	}
	if from.inode == dir.inode && path.Base(target) == name {
		return unix.Fstatat(dir.fd, name, new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW)
	}
	err = unix.Linkat(from.fd, path.Base(target), dir.fd, name, 0)
	if errors.Is(err, unix.EEXIST) {
		if err = a.remove(dir, name, false, 0); err == nil {
			err = unix.Linkat(from.fd, path.Base(target), dir.fd, name, 0)
		}
		dir.path = ""
	}
	if err != nil {
		return fmt.Errorf("link to %.200q: %w", target, err)
	}
	return nil
}
