package filecopy

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// This file makes the directories that lead to a destination.

const usualDirMode = 0o755

var errLinkLoop = errors.New("too many levels of symbolic links")

// MakeDirs makes a directory and its missing parents, also behind a link that leads nowhere yet. The owner, unless it is
// nil, gets those that it makes.
func MakeDirs(dir string, owner *Owner) error {
	dir, err := followLinks("/", dir)
	if err != nil {
		return err
	}
	return makeDirs(dir, usualDirMode, owner)
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// followLinks resolves the links in a name as if root were the root. What is missing stays as it is written.
func followLinks(root, name string) (string, error) {
	at, rest := "/", strings.Split(name, "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(at, rest[0])
		rest = rest[1:]
		if next == "/" {
			at = next
			continue
		}
		target, err := os.Readlink(path.Join(root, next))
		if err != nil { // it is no link
			at = next
			continue
		}
		if links++; links > maxLinks {
			return "", errLinkLoop
		}
		if rest = append(strings.Split(target, "/"), rest...); path.IsAbs(target) {
			at = "/"
		}
	}
	return path.Join(root, at), nil
}

// destMode is the mode of the directories that are made for the destination. BuildKit gives them an octal --chmod too.
func (u *unpacker) destMode() uint32 {
	if u.Mode == nil || u.Rules == hostrpc.PlainRules {
		return usualDirMode
	}
	return *u.Mode & 0o777
}

// makeDest makes the destination, or the directory that holds it.
func (u *unpacker) makeDest(dir string, mode uint32) error {
	if u.Rules == hostrpc.LinkRules {
		return layDirs(dir, *cmp.Or(u.Owner, &Owner{}))
	}
	return makeDirs(dir, mode, u.Owner)
}

func makeDirs(dir string, mode uint32, owner *Owner) error {
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		return &fs.PathError{Op: "mkdir", Path: dir, Err: unix.ENOTDIR}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDirs(path.Dir(dir), mode, owner); err != nil {
		return err
	}
	err := os.Mkdir(dir, usualDirMode)
	if err == nil && mode != usualDirMode { // a chmod would also clear an inherited setgid bit
		err = unix.Chmod(dir, mode)
	}
	if err != nil || owner == nil {
		return err
	}
	return os.Lchown(dir, owner.UID, owner.GID)
}

// layDirs makes dir and its parents what they would be in a layer that was made on an empty disk: directories, not links,
// of the owner and with the usual mode.
func layDirs(dir string, owner Owner) error {
	if dir == "/" || isKernelDir(dir) {
		return nil
	}
	if err := layDirs(path.Dir(dir), owner); err != nil {
		return err
	}
	if old, err := os.Lstat(dir); err == nil && !old.IsDir() {
		if err := os.Remove(dir); err != nil {
			return err
		}
	}
	if err := os.Mkdir(dir, usualDirMode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return errors.Join(os.Lchown(dir, owner.UID, owner.GID), unix.Chmod(dir, usualDirMode))
}
