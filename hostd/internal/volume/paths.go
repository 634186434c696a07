package volume

import (
	"context"
	"errors"
	"io"
	"path"
	"strings"
	"syscall"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

// paths works on a volume by clean, absolute paths, for the content API.
type paths struct{ *volume }

const (
	maxLinksFollowed = 40
	// removeBatch is how many steps of a removal run under the volume's lock at a time.
	removeBatch = 1024
	// defaultOwner owns files that are made without an owner. It is the first user of an image, who runs a sandbox's
	// commands.
	defaultOwner = 1000
)

// errLeaves is the error for a symbolic link that leads out of the volume, and so has a meaning only in a guest.
const errLeaves = syscall.EXDEV

// metadata is what a caller wants of a file's owner and mode.
type metadata struct {
	UID  *uint32 `json:"uid"`
	GID  *uint32 `json:"gid"`
	Mode *uint32 `json:"mode"`
}

// over returns the SetAttr that gives a file the metadata, and leaves the rest as in base.
func (m metadata) over(base fileop.Attr) fileop.Args {
	or := func(given *uint32, otherwise uint32) uint32 {
		if given != nil {
			return *given
		}
		return otherwise
	}
	return fileop.Args{
		Node: base.Node, Flags: fileop.SetMode | fileop.SetUID | fileop.SetGID,
		Mode: or(m.Mode, base.Mode) & permissions, UID: or(m.UID, base.UID), GID: or(m.GID, base.GID),
	}
}

func defaults(mode uint32) fileop.Attr {
	return fileop.Attr{Mode: mode, UID: defaultOwner, GID: defaultOwner}
}

func split(p string) []string { return strings.FieldsFunc(p, func(r rune) bool { return r == '/' }) }

// resolve finds a file. It follows symbolic links, but one at the end only with follow.
func (x *index) resolve(p string, follow bool) (node, error) {
	at, err := x.node(fileop.Root)
	for names, links := split(p), 0; err == nil && len(names) > 0; {
		name, dir := names[0], at
		switch names = names[1:]; {
		case !dir.Is(syscall.S_IFDIR):
			err = syscall.ENOTDIR
		case name == ".":
		case name == ".." && dir.Node == fileop.Root:
			err = errLeaves
		case name == "..":
			at, err = x.node(dir.parent)
		default:
			at, err = x.lookup(dir.Node, name)
		}
		if err == nil && at.Is(syscall.S_IFLNK) && (follow || len(names) > 0) {
			if links++; links > maxLinksFollowed {
				err = syscall.ELOOP
			} else if path.IsAbs(at.target) {
				err = errLeaves
			}
			at, names = dir, append(split(at.target), names...)
		}
	}
	return at, err
}

func (x *index) makeDir(p string, m metadata, parents bool) (node, error) {
	n, err := x.resolve(p, true)
	switch {
	case err == nil && parents && n.Is(syscall.S_IFDIR):
		return n, nil
	case err == nil:
		return n, syscall.EEXIST
	case !errors.Is(err, syscall.ENOENT):
		return n, err
	}
	dir, err := x.parent(p, m, parents)
	if err != nil {
		return n, err
	}
	a := m.over(defaults(0o755))
	return x.make(dir.Node, path.Base(p), syscall.S_IFDIR|a.Mode, a.UID, a.GID, "")
}

func (x *index) parent(p string, m metadata, makeMissing bool) (node, error) {
	if makeMissing {
		return x.makeDir(path.Dir(p), m, true)
	}
	return x.resolve(path.Dir(p), true)
}

// edit is update for a change that may add so many names.
func (v paths) edit(names int, f func(*index) (node, error)) (n node, err error) {
	err = v.exclusive(func() error {
		if err := v.makeRoom(0, int64(names), 0); err != nil && !errors.Is(err, syscall.ENOSPC) {
			return err // it may need fewer, so the transaction decides
		}
		return v.update(func(x *index) (err error) {
			n, err = f(x)
			return err
		})
	})
	return n, err
}

func (v paths) stat(p string, follow bool) (n node, err error) {
	err = v.view(func(x *index) (err error) {
		n, err = x.resolve(p, follow)
		return err
	})
	return n, err
}

// openFile returns a reader of a file, which keeps working if the file is replaced.
func (v paths) openFile(ctx context.Context, p string) (*io.SectionReader, error) {
	var n node
	err := v.view(func(x *index) (err error) {
		if n, err = x.resolve(p, true); err == nil {
			n, err = x.regular(n.Node)
		}
		return err
	})
	return io.NewSectionReader(fileReader{ctx, v.volume, n.Node}, 0, n.Size), err
}

type fileReader struct {
	ctx    context.Context
	volume *volume
	id     uint64
}

func (r fileReader) ReadAt(p []byte, offset int64) (int, error) {
	_, n, err := r.volume.readData(r.ctx, r.id, p, offset)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// destination returns the file that an upload replaces, or the defaults for a new one.
func (x *index) destination(p string, force bool) (fileop.Attr, error) {
	switch old, err := x.resolve(p, false); {
	case errors.Is(err, syscall.ENOENT):
		if _, err := x.resolve(path.Dir(p), true); err != nil && !force {
			return old.Attr, err
		}
	case err != nil:
		return old.Attr, err
	case old.Is(syscall.S_IFDIR):
		return old.Attr, syscall.EISDIR
	case !force:
		return old.Attr, syscall.EEXIST
	case old.Is(syscall.S_IFREG):
		return old.Attr, nil
	}
	return defaults(0o644), nil
}

// upload writes a file, and gives it its name only once it has all its bytes.
func (v paths) upload(ctx context.Context, p string, m metadata, force bool, body io.Reader) (node, error) {
	file, err := v.edit(len(split(p)), func(x *index) (node, error) {
		base, err := x.destination(p, force)
		a := m.over(base)
		n := x.newNode(syscall.S_IFREG|a.Mode, a.UID, a.GID)
		x.orphan(n)
		return n, err
	})
	if err != nil {
		return file, err
	}
	var named node
	if err = v.fill(ctx, file.Node, body); err == nil {
		named, err = v.edit(0, func(x *index) (node, error) {
			dir, err := x.parent(p, metadata{UID: m.UID, GID: m.GID}, force)
			if err == nil && force {
				if err = x.remove(dir.Node, path.Base(p), false); errors.Is(err, syscall.ENOENT) {
					err = nil
				}
			}
			if err != nil {
				return dir, err
			}
			return x.link(dir.Node, path.Base(p), file.Node)
		})
	}
	if err != nil {
		v.discard(file.Node)
	}
	return named, err
}

func (v paths) fill(ctx context.Context, id uint64, body io.Reader) error {
	for buffer, ended := make([]byte, fileop.MaxData), false; !ended; {
		// Not io.ReadFull, which reports a short last piece as net/http reports a cut body.
		n := 0
		for n < len(buffer) && !ended {
			more, err := body.Read(buffer[n:])
			if n, ended = n+more, err == io.EOF; err != nil && !ended {
				return errCutUpload
			}
		}
		if err := v.admitChange(ctx); err != nil {
			return err
		}
		write := fileop.Request{Args: fileop.Args{Op: fileop.Write, Node: id, Flags: fileop.Append}, Data: buffer[:n]}
		if err := v.exclusive(func() error { return v.change(write, func(*index, fileop.Result) {}) }); err != nil {
			return err
		}
	}
	return nil
}

// discard purges a failed upload. If that fails too, it goes as any orphan does.
func (v paths) discard(id uint64) {
	_ = v.exclusive(func() error {
		var n node
		if err := v.read(func(x *index) (err error) { n, err = x.node(id); return err }); err != nil || n.Links > 0 {
			return err
		}
		return v.purge([]uint64{id})
	})
}

// removeAll removes a file, or a directory with all that is in it.
func (v paths) removeAll(p string) error {
	type step struct {
		dir  uint64
		name string
	}
	var stack []step
	err := v.view(func(x *index) error {
		dir, err := x.resolve(path.Dir(p), true)
		if err == nil {
			_, err = x.lookup(dir.Node, path.Base(p))
		}
		stack = append(stack, step{dir.Node, path.Base(p)})
		return err
	})
	for err == nil && len(stack) > 0 {
		_, err = v.edit(0, func(x *index) (node, error) {
			for i := 0; i < removeBatch && len(stack) > 0; i++ {
				top := stack[len(stack)-1]
				n, err := x.lookup(top.dir, top.name)
				if inside := x.list(n.Node, "", 1); len(inside) > 0 {
					stack = append(stack, step{n.Node, inside[0].Name})
					continue
				}
				if stack = stack[:len(stack)-1]; err == nil {
					err = x.remove(top.dir, top.name, n.Is(syscall.S_IFDIR))
				}
				if err != nil && !errors.Is(err, syscall.ENOENT) && !errors.Is(err, syscall.ESTALE) {
					return node{}, err
				}
			}
			return node{}, nil
		})
	}
	return err
}

// walk visits what is in a directory, by name and to the given depth. It holds no lock meanwhile.
func (v paths) walk(dir uint64, p string, depth int, visit func(string, node) error) error {
	for after := ""; ; {
		var entries []fileop.Entry
		var nodes []node
		err := v.view(func(x *index) (err error) {
			entries = x.list(dir, after, listPage)
			nodes = make([]node, len(entries))
			for i := 0; i < len(entries) && err == nil; i++ {
				nodes[i], err = x.node(entries[i].Node)
			}
			return err
		})
		if err != nil || len(entries) == 0 {
			return err
		}
		for i, n := range nodes {
			after = entries[i].Name
			if err = visit(path.Join(p, after), n); err == nil && depth > 1 && n.Is(syscall.S_IFDIR) {
				err = v.walk(n.Node, path.Join(p, after), depth-1, visit)
			}
			if err != nil {
				return err
			}
		}
	}
}
