package account

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/envd"
)

// Resolve makes a caller's path absolute. Relative paths and "~" start at the user's home; only the
// empty path means the default working directory.
func (d *Directory) Resolve(user User, path string) (string, error) {
	if path == "" {
		path = d.Defaults().Workdir
	}
	switch {
	case strings.ContainsRune(path, 0):
		return "", envd.Errorf(envd.InvalidArgument, "the path %q contains a NUL byte", path)
	case filepath.IsAbs(path):
		return filepath.Clean(path), nil
	case path == "~" || strings.HasPrefix(path, "~/"):
		path = path[1:]
	}
	return filepath.Join(user.Home, path), nil
}

// MakeDirs makes a directory and its missing parents. The user owns those that it makes.
func (u User) MakeDirs(path string) error {
	info, err := os.Stat(path)
	switch {
	case err == nil && info.IsDir():
		return nil
	case err == nil:
		return &fs.PathError{Op: "mkdir", Path: path, Err: unix.ENOTDIR}
	case !errors.Is(err, fs.ErrNotExist):
		return err
	}
	if err := u.MakeDirs(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
			return nil // another call made it meanwhile
		}
		return err
	}
	return os.Lchown(path, int(u.UID), int(u.GID))
}
