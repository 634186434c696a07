package filecopy

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const attributePrefix = "SCHILY.xattr."

type dirTree struct {
	root   string
	device uint64
}

// Dir returns the tree under a directory, without sockets and without other file systems.
func Dir(root string) (Tree, error) {
	var st unix.Stat_t
	err := unix.Stat(root, &st)
	return dirTree{root, st.Dev}, err
}

var types = map[uint32]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFIFO: tar.TypeFifo, unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock,
}

func (d dirTree) Stat(name string) (e Entry, err error) {
	path := d.root + name
	var st unix.Stat_t
	if err := unix.Lstat(path, &st); errors.Is(err, unix.ENOTDIR) {
		return e, fs.ErrNotExist
	} else if err != nil {
		return e, err
	}
	kind, ok := types[st.Mode&unix.S_IFMT]
	if !ok || st.Dev != d.device {
		return e, fs.ErrNotExist
	}
	e.Header = tar.Header{Typeflag: kind, Size: st.Size, Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid), ModTime: time.Unix(st.Mtim.Unix())}
	switch kind {
	case tar.TypeSymlink:
		e.Header.Linkname, err = os.Readlink(path)
		return e, err
	case tar.TypeChar, tar.TypeBlock:
		e.Header.Devmajor, e.Header.Devminor = int64(unix.Major(st.Rdev)), int64(unix.Minor(st.Rdev))
	case tar.TypeReg:
		if st.Nlink > 1 {
			e.Inode = st.Ino
		}
	}
	e.Header.PAXRecords, err = attributes(path)
	return e, err
}

func attributes(path string) (map[string]string, error) {
	const maxBytes = 64 << 10 // the kernel's limit on the list and on a value
	if n, err := unix.Llistxattr(path, nil); n == 0 || errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	}
	buf := make([]byte, maxBytes)
	n, err := unix.Llistxattr(path, buf)
	if err != nil {
		return nil, err
	}
	records := map[string]string{}
	for name := range strings.SplitSeq(strings.TrimSuffix(string(buf[:n]), "\x00"), "\x00") {
		if n, err = unix.Lgetxattr(path, name, buf); err != nil {
			return nil, err
		}
		records[attributePrefix+name] = string(buf[:n])
	}
	return records, nil
}

func (d dirTree) List(name string) ([]string, error) {
	entries, err := os.ReadDir(d.root + name)
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	return names, err
}

func (d dirTree) Open(name string) (io.ReadCloser, error) { return os.Open(d.root + name) }
