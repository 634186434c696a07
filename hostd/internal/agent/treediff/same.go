package treediff

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"sort"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	blockBytes  = 4096
	bufferBytes = 256 << 10
)

// comparer says whether two entries are the same. Times do not count.
type comparer struct {
	// mayDiffer is agentapi.CompareRequest's field of that name.
	mayDiffer [][2]uint32
	buffers   [2][]byte
	maps      *[2]extentMap
}

func newComparer(mayDiffer [][2]uint32) comparer {
	return comparer{mayDiffer, [2][]byte{make([]byte, bufferBytes), make([]byte, bufferBytes)}, new([2]extentMap)}
}

func (c comparer) same(ctx context.Context, a, b *entry) (bool, error) {
	x, y := &a.stat, &b.stat
	if x.Mode != y.Mode || x.Uid != y.Uid || x.Gid != y.Gid || x.Rdev != y.Rdev || a.kind() != unix.S_IFDIR && x.Size != y.Size {
		return false, nil
	}
	// No call sets ctime, and each change of attributes moves it.
	sameInode := x.Ino == y.Ino && x.Ctim == y.Ctim
	if !sameInode {
		before, errBefore := c.attributes(a)
		after, errAfter := c.attributes(b)
		if err := errors.Join(errBefore, errAfter); err != nil || !maps.Equal(before, after) {
			return false, err
		}
	}
	switch {
	case a.kind() == unix.S_IFLNK:
		n, errBefore := unix.Readlinkat(a.dir, a.name, c.buffers[0])
		m, errAfter := unix.Readlinkat(b.dir, b.name, c.buffers[1])
		if err := errors.Join(errBefore, errAfter); err != nil {
			return false, err
		}
		return bytes.Equal(c.buffers[0][:n], c.buffers[1][:m]), nil
	case a.kind() != unix.S_IFREG || x.Size == 0:
		return true, nil
	}
	before, err := a.open()
	if err != nil {
		return false, err
	}
	defer before.Close()
	after, err := b.open()
	if err != nil {
		return false, err
	}
	defer after.Close()
	// Neither test is enough alone. A write to a mapped page can leave ctime as it was, and data that is
	// still in the journal has not reached its blocks.
	if sameInode && c.inSameBlocks(before, after) {
		return true, nil
	}
	return c.sameContent(ctx, before, after)
}

// attributes returns an entry's extended attributes.
func (c comparer) attributes(e *entry) (map[string]string, error) {
	path := e.name
	if e.dir != unix.AT_FDCWD {
		path = fmt.Sprintf("/proc/self/fd/%d/%s", e.dir, e.name)
	}
	n, err := unix.Llistxattr(path, c.buffers[0])
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("list its extended attributes: %w", err)
	}
	all := map[string]string{}
	for name := range strings.FieldsFuncSeq(string(c.buffers[0][:n]), func(r rune) bool { return r == 0 }) {
		if n, err = unix.Lgetxattr(path, name, c.buffers[1]); err != nil {
			return nil, fmt.Errorf("read its extended attribute %q: %w", name, err)
		}
		all[name] = string(c.buffers[1][:n])
	}
	return all, nil
}

// inSameBlocks reports whether both files lie in the same blocks, and those are the same in both drives. That
// spares reading a template's files from the store.
func (c comparer) inSameBlocks(before, after *os.File) bool {
	for from := uint64(0); ; {
		extents, ok := c.maps[0].read(before, from)
		others, otherOK := c.maps[1].read(after, from)
		if !ok || !otherOK || len(extents) != len(others) {
			return false
		}
		for i, e := range extents {
			if e != others[i] || !e.plain() || c.touches(e.physical/blockBytes, (e.physical+e.length+blockBytes-1)/blockBytes) {
				return false
			}
			from = e.logical + e.length
		}
		if len(extents) < extentsPerCall {
			return true
		}
	}
}

// touches reports whether any block from first up to end may differ.
func (c comparer) touches(first, end uint64) bool {
	i := sort.Search(len(c.mayDiffer), func(i int) bool { return uint64(c.mayDiffer[i][0])+uint64(c.mayDiffer[i][1]) > first })
	return i < len(c.mayDiffer) && uint64(c.mayDiffer[i][0]) < end
}

// sameContent compares two files of one size. It skips the holes that both have.
func (c comparer) sameContent(ctx context.Context, before, after *os.File) (bool, error) {
	for at := int64(0); ctx.Err() == nil; at += bufferBytes {
		at = min(nextData(before, at), nextData(after, at))
		if at == noData {
			return true, nil
		}
		n, errBefore := before.ReadAt(c.buffers[0], at)
		m, errAfter := after.ReadAt(c.buffers[1], at)
		for _, err := range []error{errBefore, errAfter} {
			if err != nil && !errors.Is(err, io.EOF) {
				return false, err
			}
		}
		if same := bytes.Equal(c.buffers[0][:n], c.buffers[1][:m]); !same || n < bufferBytes {
			return same, nil
		}
	}
	return false, ctx.Err()
}

const noData = 1<<63 - 1

// nextData returns the first offset from at on that may hold data, or noData.
func nextData(f *os.File, at int64) int64 {
	next, err := f.Seek(at, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return noData
	} else if err != nil {
		return at
	}
	return next
}
