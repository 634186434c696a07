package filetree

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// All of this file but syncData needs the tree's mu.

// maxFileBytes keeps sums of offsets and sizes far from overflowing.
const maxFileBytes = 1 << 50

func (t *tree) dataPath(id uint64) string {
	return filepath.Join(t.dir, dataDir, strconv.FormatUint(id, 10))
}

// describe completes a record from the file's bytes.
func (t *tree) describe(n node) (fileop.Attr, error) {
	if !n.Is(syscall.S_IFREG) {
		return n.Attr, nil
	}
	if n.Links == 0 {
		t.orphans.use(n.Node)
	}
	var st unix.Stat_t
	if err := unix.Stat(t.dataPath(n.Node), &st); errors.Is(err, fs.ErrNotExist) {
		return n.Attr, nil
	} else if err != nil {
		return n.Attr, os.NewSyscallError("stat", err)
	}
	n.Size, n.Mtime, n.Ctime = st.Size, st.Mtim.Nano(), max(n.Ctime, st.Ctim.Nano())
	return n.Attr, nil
}

func (t *tree) size(id uint64) (int64, error) {
	info, err := os.Stat(t.dataPath(id))
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	return info.Size(), nil
}

// regular describes a file that can hold bytes.
func (t *tree) regular(x *index, id uint64) (fileop.Attr, error) {
	switch n, err := x.node(id); {
	case err != nil:
		return n.Attr, err
	case n.Is(syscall.S_IFDIR):
		return n.Attr, syscall.EISDIR
	case !n.Is(syscall.S_IFREG):
		return n.Attr, syscall.EINVAL
	default:
		return t.describe(n)
	}
}

func (t *tree) readData(file fileop.Attr, offset, size int64) ([]byte, error) {
	if offset < 0 || size < 0 || size > fileop.MaxData {
		return nil, syscall.EINVAL
	} else if offset >= file.Size {
		return nil, nil
	}
	f, err := os.Open(t.dataPath(file.Node))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data := make([]byte, min(size, file.Size-offset))
	n, err := f.ReadAt(data, offset)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return data[:n], err
}

// changeData calls change with the file's bytes, if there is room for them to reach the given end.
func (t *tree) changeData(file fileop.Attr, end int64, change func(*os.File) error) error {
	if end > maxFileBytes {
		return syscall.EFBIG
	}
	if err := t.makeRoom(max(end-file.Size, 0), 0, file.Node); err != nil {
		return err
	}
	f, err := os.OpenFile(t.dataPath(file.Node), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	err = change(f)
	// A guest drops cached pages when this time changes, and the kernel's own clock is too coarse.
	err = errors.Join(err, t.setMtime(file.Node, time.Now().UnixNano()), f.Close())
	size, statErr := t.size(file.Node)
	if statErr == nil {
		t.bytes += size - file.Size
	}
	return errors.Join(err, statErr)
}

func (t *tree) writeData(file fileop.Attr, offset int64, data []byte) error {
	if offset < 0 || offset > maxFileBytes {
		return syscall.EINVAL
	}
	// Writing into a hole takes space too, without changing the size.
	if free, _ := freeSpace(t.dir); free < reservedBytes {
		return syscall.ENOSPC
	}
	return t.changeData(file, offset+int64(len(data)), func(f *os.File) error {
		_, err := f.WriteAt(data, offset)
		return err
	})
}

func (t *tree) truncate(file fileop.Attr, size int64) error {
	if size < 0 {
		return syscall.EINVAL
	}
	return t.changeData(file, size, func(f *os.File) error { return f.Truncate(size) })
}

func (t *tree) setMtime(id uint64, nanoseconds int64) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, unix.NsecToTimespec(nanoseconds)}
	if err := unix.UtimesNanoAt(unix.AT_FDCWD, t.dataPath(id), times, 0); !errors.Is(err, fs.ErrNotExist) {
		return os.NewSyscallError("set the time", err)
	}
	return nil
}

func (t *tree) syncData(id uint64) error {
	if err := syncPath(t.dataPath(id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return syncPath(filepath.Join(t.dir, dataDir))
}

// reservedBytes is what volumes leave of their disk, for the host's sandboxes and for deleting.
const reservedBytes = 256 << 20

// freeSpace takes a file system that cannot be measured to be an empty one.
func freeSpace(dir string) (free, total uint64) {
	var st unix.Statfs_t
	if unix.Statfs(dir, &st) != nil || st.Blocks == 0 {
		return maxFileBytes, maxFileBytes
	}
	return st.Bavail * uint64(st.Bsize), st.Blocks * uint64(st.Bsize)
}
