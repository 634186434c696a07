package build

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent/filecopy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	maxPathBytes = 4096
	// maxNameBytes bounds the memory of an index, together with hostrpc.MaxUploadEntries.
	maxNameBytes = 64 << 20
)

// index is a filecopy.Tree over a tar. All its files are root's.
type index struct {
	data      io.ReaderAt
	nodes     map[string]*node
	nameBytes int
}

type node struct {
	kind         byte
	mode         int64
	offset, size int64
	link         string
	modified     time.Time
	children     []string
	// linked says that the file has other hard links.
	linked bool
}

func newIndex(data io.ReaderAt) *index {
	return &index{data: data, nodes: map[string]*node{"/": impliedDir()}}
}

func impliedDir() *node { return &node{kind: tar.TypeDir, mode: 0o755, modified: time.Now()} }

// readIndex reads the headers of a tar, and skips the contents.
func readIndex(data *io.SectionReader) (*index, error) {
	x := newIndex(data)
	entries := tar.NewReader(data)
	for n := 0; ; n++ {
		h, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return x, nil
		} else if err != nil {
			return nil, fmt.Errorf("it is not a whole tar archive: %w", err)
		}
		offset, _ := data.Seek(0, io.SeekCurrent) // cannot fail
		if err := x.add(h, offset); err != nil {
			return nil, fmt.Errorf("%.200q: %w", h.Name, err)
		}
		if max(n+1, len(x.nodes)-1) > hostrpc.MaxUploadEntries || x.nameBytes > maxNameBytes {
			return nil, fmt.Errorf("it has more than %d entries, or more than %d MiB of names", hostrpc.MaxUploadEntries, maxNameBytes>>20)
		}
	}
}

func (x *index) add(h *tar.Header, offset int64) error {
	if len(h.Name) > maxPathBytes || len(h.Linkname) > maxPathBytes {
		return fmt.Errorf("a path is longer than %d bytes", maxPathBytes)
	}
	for key := range h.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return errors.New("sparse entries are not supported")
		}
	}
	n := &node{kind: h.Typeflag, mode: h.Mode & 0o7777, modified: h.ModTime}
	switch h.Typeflag {
	case tar.TypeXGlobalHeader:
		return nil
	case tar.TypeDir, tar.TypeFifo:
	case tar.TypeReg:
		n.offset, n.size = offset, h.Size
	case tar.TypeSymlink:
		n.link = strings.Clone(h.Linkname) // not the rest of the header that it is a part of
		x.nameBytes += len(n.link)
	case tar.TypeLink:
		if n = x.nodes[path.Join("/", h.Linkname)]; n == nil || n.kind != tar.TypeReg {
			return errors.New("it is a hard link to no earlier file")
		}
		n.linked = true
	default:
		return fmt.Errorf("entries of type %q are not supported", h.Typeflag)
	}
	return x.put(path.Join("/", h.Name), n)
}

func (x *index) put(name string, n *node) error {
	if old := x.nodes[name]; old != nil {
		if (old.kind == tar.TypeDir) != (n.kind == tar.TypeDir) {
			return errors.New("it is both a directory and a file")
		}
		n.children, x.nodes[name] = old.children, n
		return nil
	}
	dir := path.Dir(name)
	if x.nodes[dir] == nil {
		if err := x.put(dir, impliedDir()); err != nil {
			return err
		}
	}
	parent := x.nodes[dir]
	if parent.kind != tar.TypeDir {
		return errors.New("its parent is not a directory")
	}
	parent.children, x.nodes[name] = append(parent.children, path.Base(name)), n
	x.nameBytes += len(name)
	return nil
}

func (x *index) Stat(name string) (e filecopy.Entry, _ error) {
	n := x.nodes[name]
	if n == nil {
		return e, fs.ErrNotExist
	}
	e.Header = tar.Header{Typeflag: n.kind, Mode: n.mode, Size: n.size, Linkname: n.link, ModTime: n.modified}
	if n.linked {
		e.Inode = uint64(n.offset)
	}
	return e, nil
}

func (x *index) List(name string) ([]string, error) {
	return slices.Sorted(slices.Values(x.nodes[name].children)), nil
}

func (x *index) Open(name string) (io.ReadCloser, error) {
	return io.NopCloser(io.NewSectionReader(x.data, x.nodes[name].offset, x.nodes[name].size)), nil
}
