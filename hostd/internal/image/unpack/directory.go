package unpack

import (
	"errors"
	"fmt"
	"hash/maphash"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// maxLinks bounds the dangling symbolic links that one name leads through.
	maxLinks = 40
	// maxDepth bounds the directories that are open at once.
	maxDepth = MaxPathBytes/2 + 1
)

// directory is an open directory, with the times that it must get back once it has been changed.
type directory struct {
	// path is how it was reached, or empty if that may no longer lead to it.
	path  string
	fd    int
	inode uint64
	times [2]unix.Timespec
	// claimed says that its ancestors are recorded in applier.own.
	claimed bool
}

func newDirectory(fd int) (*directory, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return &directory{fd: fd, inode: stat.Ino, times: [2]unix.Timespec{stat.Atim, stat.Mtim}}, nil
}

func (d *directory) close() error {
	return errors.Join(unix.UtimesNanoAt(d.fd, ".", d.times[:], 0), unix.Close(d.fd))
}

// open resolves a path inside the root.
func (a *applier) open(name string) (*directory, error) {
	how := unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS | unix.RESOLVE_NO_XDEV,
	}
	for {
		// The kernel gives up on ".." if anything on the machine was renamed or mounted meanwhile.
		fd, err := unix.Openat2(a.root, name, &how)
		if err == nil {
			return newDirectory(fd)
		}
		if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return nil, err
		}
	}
}

// enter makes a directory the current one.
func (a *applier) enter(name string, create bool) (dir *directory, err error) {
	if a.dir != nil && a.dir.path == name {
		return a.dir, nil
	}
	if err := a.leave(); err != nil {
		return nil, err
	}
	if create {
		dir, err = a.openOrMake(name, new(int))
	} else {
		dir, err = a.open(name)
	}
	if err == nil {
		dir.path, a.dir = name, dir
	}
	return dir, err
}

func (a *applier) leave() error {
	dir := a.dir
	if a.dir = nil; dir == nil {
		return nil
	}
	return dir.close()
}

// openOrMake makes the directories that a layer implies without listing them, those behind
// dangling links included. The name is not cleaned, since ".." after a link is not lexical.
func (a *applier) openOrMake(name string, links *int) (*directory, error) {
	dir, err := a.open(name)
	if !errors.Is(err, unix.ENOENT) {
		return dir, err
	}
	above, last := path.Split(strings.TrimRight(name, "/"))
	parent, err := a.openOrMake(above, links)
	if err != nil {
		return nil, err
	}
	switch n, linkErr := unix.Readlinkat(parent.fd, last, a.buf); {
	case linkErr == nil:
		target := string(a.buf[:n])
		if !path.IsAbs(target) {
			target = above + target
		}
		unix.Close(parent.fd)
		if *links++; *links > maxLinks {
			return nil, unix.ELOOP
		}
		return a.openOrMake(target, links)
	case errors.Is(linkErr, unix.ENOENT):
		if err = unix.Mkdirat(parent.fd, last, 0o755); err == nil {
			err = chmodImplied(parent.fd, last)
		}
	}
	if err := errors.Join(err, parent.close()); err != nil {
		return nil, err
	}
	return a.open(name)
}

// chmodImplied undoes the process's umask.
func chmodImplied(dir int, name string) error {
	var stat unix.Stat_t
	if err := unix.Fstatat(dir, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	return unix.Fchmodat(dir, name, stat.Mode&unix.S_ISGID|0o755, 0)
}

func isDirectory(dir int, name string) bool {
	var stat unix.Stat_t
	return unix.Fstatat(dir, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR
}

// entryKey identifies a name in a directory, in constant space. A directory that holds something of this layer's is
// recorded by its own inode, with no name.
type entryKey struct{ inode, name uint64 }

var nameSeed = maphash.MakeSeed()

func keyOf(dir *directory, name string) entryKey {
	return entryKey{dir.inode, maphash.String(nameSeed, name)}
}

// claim records a name as this layer's. Ancestors are found through "..", so links do not matter.
func (a *applier) claim(dir *directory, name string) error {
	a.own[keyOf(dir, name)] = struct{}{}
	if dir.claimed {
		return nil
	}
	dir.claimed = true
	var root unix.Stat_t
	if err := unix.Fstat(a.root, &root); err != nil {
		return err
	}
	for at, depth := dir, 0; ; depth++ {
		a.own[entryKey{inode: at.inode}] = struct{}{}
		fd, err := -1, error(nil)
		if at.inode != root.Ino {
			fd, err = unix.Openat(at.fd, "..", unix.O_PATH|unix.O_CLOEXEC, 0)
		}
		if at != dir {
			unix.Close(at.fd)
		}
		if fd < 0 {
			return err
		}
		if depth == maxDepth {
			unix.Close(fd)
			return unix.ENAMETOOLONG
		}
		if at, err = newDirectory(fd); err != nil {
			return err
		}
	}
}

// remove deletes a name and all below it. If spare is set, it keeps what this layer has made.
func (a *applier) remove(dir *directory, name string, spare bool, depth int) error {
	_, own := a.own[keyOf(dir, name)]
	if !isDirectory(dir.fd, name) {
		if spare && own {
			return nil
		}
		if err := unix.Unlinkat(dir.fd, name, 0); !errors.Is(err, unix.ENOENT) {
			return err
		}
		return nil
	}
	if depth > maxDepth {
		return fmt.Errorf("%w: directories are nested more than %d deep", ErrMalformed, maxDepth)
	}
	fd, err := unix.Openat(dir.fd, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	child, err := newDirectory(fd)
	if err != nil {
		return err
	}
	if err := errors.Join(a.empty(child, spare, depth+1), child.close()); err != nil {
		return err
	}
	if _, holdsOwn := a.own[entryKey{inode: child.inode}]; spare && (own || holdsOwn) {
		return nil
	}
	delete(a.own, entryKey{inode: child.inode}) // its number can be used again
	return unix.Unlinkat(dir.fd, name, unix.AT_REMOVEDIR)
}

// empty removes all that is in a directory, a few names at a time.
func (a *applier) empty(dir *directory, spare bool, depth int) error {
	if _, err := unix.Seek(dir.fd, 0, 0); err != nil {
		return err
	}
	for {
		n, err := unix.ReadDirent(dir.fd, a.buf[:4096])
		if err != nil || n == 0 {
			return err
		}
		_, _, names := unix.ParseDirent(a.buf[:n], -1, nil)
		for _, name := range names {
			if err := a.remove(dir, name, spare, depth); err != nil {
				return err
			}
		}
	}
}

// procPath names a file for the calls that take no directory descriptor.
func procPath(dir int, name string) string {
	return "/proc/self/fd/" + strconv.Itoa(dir) + "/" + name
}
