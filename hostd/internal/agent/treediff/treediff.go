// Package treediff lists how one tree of files differs from another. It follows no symbolic link, and opens
// only directories and regular files.
package treediff

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// maxDepth bounds the directories that are open at once. A damaged file system can have a cycle of them.
const maxDepth = 2048

var errFull = errors.New("the list of changes is full")

// entry is a name in an open directory. Names are resolved one at a time, so a path may be of any length.
type entry struct {
	dir  int
	name string
	stat unix.Stat_t
}

// kind returns the type's bits of the mode, or 0 for an entry that does not exist.
func (e *entry) kind() uint32 {
	if e == nil {
		return 0
	}
	return e.stat.Mode & unix.S_IFMT
}

func (e *entry) open() (*os.File, error) {
	fd, err := unix.Openat(e.dir, e.name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), e.name), nil
}

// lookUp returns nil if the directory has no such name.
func lookUp(dir int, name string) (*entry, error) {
	e := &entry{dir: dir, name: name}
	if err := unix.Fstatat(dir, name, &e.stat, unix.AT_SYMLINK_NOFOLLOW); errors.Is(err, unix.ENOENT) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return e, nil
}

// walk is one comparison.
type walk struct {
	files comparer
	// only holds the names that lead to the part that is to be compared.
	only      []string
	reply     agentapi.CompareReply
	pathBytes int
}

func compare(ctx context.Context, before, after string, req agentapi.CompareRequest) (agentapi.CompareReply, error) {
	w := &walk{files: newComparer(req.MayDiffer), only: strings.FieldsFunc(req.Path, func(r rune) bool { return r == '/' })}
	err := w.visit(ctx, [2]int{unix.AT_FDCWD, unix.AT_FDCWD}, [2]string{before, after}, nil)
	if errors.Is(err, errFull) {
		w.reply.Truncated, err = true, nil
	}
	return w.reply, err
}

// visit compares a name in the directory of each side, and all that is below it. A side without the directory has -1.
func (w *walk) visit(ctx context.Context, dirs [2]int, names [2]string, path []string) (err error) {
	failed := func(err error) error { return fmt.Errorf("compare %.300q: %w", "/"+strings.Join(path, "/"), err) }
	if len(path) > maxDepth {
		return failed(fmt.Errorf("it is more than %d directories deep", maxDepth))
	}
	var sides [2]*entry
	for i, dir := range dirs {
		if dir == -1 {
			continue
		}
		if sides[i], err = lookUp(dir, names[i]); err != nil {
			return failed(err)
		}
	}
	if len(path) >= len(w.only) && sides != [2]*entry{} {
		w.reply.Found = true
		if err := w.report(ctx, sides[0], sides[1], path); err != nil {
			return failed(err)
		}
	}

	var children []string
	for i, side := range sides {
		if dirs[i] = -1; side.kind() != unix.S_IFDIR {
			continue
		}
		dir, err := side.open()
		if err != nil {
			return failed(err)
		}
		defer dir.Close()
		if dirs[i] = int(dir.Fd()); len(path) < len(w.only) {
			children = []string{w.only[len(path)]}
		} else if found, err := dir.Readdirnames(-1); err != nil {
			return failed(err)
		} else {
			children = append(children, found...)
		}
	}
	slices.Sort(children)
	for _, name := range slices.Compact(children) {
		if err := w.visit(ctx, dirs, [2]string{name, name}, append(path, name)); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// report adds the change from one entry to the other, if there is any. One of them may be nil.
func (w *walk) report(ctx context.Context, before, after *entry, path []string) error {
	change, shown := hostrpc.FileChange{Change: hostrpc.FileChanged, Type: hostrpc.TypeOther}, after
	if before == nil {
		change.Change = hostrpc.FileAdded
	} else if after == nil {
		change.Change, shown = hostrpc.FileDeleted, before
	} else if same, err := w.files.same(ctx, before, after); same || err != nil {
		return err
	}
	switch shown.kind() {
	case unix.S_IFREG:
		change.Type, change.Size = hostrpc.TypeFile, shown.stat.Size
	case unix.S_IFDIR:
		change.Type = hostrpc.TypeDirectory
	case unix.S_IFLNK:
		change.Type = hostrpc.TypeSymlink
	}
	change.Path = []byte("/" + strings.Join(path, "/"))
	if w.pathBytes += len(change.Path); len(w.reply.Changes) == hostrpc.MaxChanges || w.pathBytes > hostrpc.MaxChangePathBytes {
		return errFull
	}
	w.reply.Changes = append(w.reply.Changes, change)
	return nil
}
