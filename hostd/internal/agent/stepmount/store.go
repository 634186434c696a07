package stepmount

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// The store is the directory agentapi.MountStore of the root drive. It holds the files of caches and of bind mounts, which
// can be larger than the guest's memory. Since /proc covers it, only a mount can reach it.

// privateDir holds what the agent mounts from. Only root can enter it.
var privateDir = filepath.Dir(agentapi.MountStaging)

// openStore mounts the store at agentapi.MountStaging, unless it is there.
func (s *Set) openStore() error {
	if s.open {
		return nil
	}
	root := privateDir + "/root"
	if err := errors.Join(makePrivateDir(), os.MkdirAll(root, 0o700), os.MkdirAll(agentapi.MountStaging, 0o700)); err != nil {
		return err
	}
	if err := bind("/", root); err != nil { // without what is mounted on it
		return err
	}
	err := os.MkdirAll(root+agentapi.MountStore, 0o700)
	if err == nil {
		err = bind(root+agentapi.MountStore, agentapi.MountStaging)
	}
	s.open = err == nil
	return errors.Join(err, unix.Unmount(root, unix.MNT_DETACH))
}

func (s *Set) closeStore() error {
	if !s.open {
		return nil
	}
	s.open = false
	return unix.Unmount(agentapi.MountStaging, unix.MNT_DETACH)
}

func makePrivateDir() error {
	return errors.Join(os.MkdirAll(agentapi.ScriptDir, 0o755), os.MkdirAll(privateDir, 0o700))
}

// bind makes a mount to which no other mount passes on, and from which none does.
func bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind %s: %w", target, err)
	}
	return unix.Mount("", target, "", unix.MS_PRIVATE, "")
}

// Stage implements agentapi.StageMount.
func (s *Set) Stage(files agentapi.StagedFiles) (exist bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.openStore(); err != nil {
		return false, err
	}
	path := filepath.Join(agentapi.MountStaging, files.Name)
	if files.Clear {
		return false, os.RemoveAll(path)
	}
	_, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return true, err
}

// Tidy deletes all but the caches from the store, or with all set the whole store. Root is the root drive with nothing
// mounted over it.
func Tidy(root string, all bool) error {
	store := root + agentapi.MountStore
	entries, err := os.ReadDir(store)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, e := range entries {
		if all || !strings.HasPrefix(e.Name(), agentapi.CachePrefix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(store, e.Name())))
		}
	}
	_ = unix.Rmdir(store) // fails if a cache is left
	return err
}
