// Package stepmount makes the mounts of a build's RUN --mount, and removes every trace of them after the step.
package stepmount

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Set holds the mounts of the step that runs. The zero value is ready, and safe for concurrent use.
type Set struct {
	mu sync.Mutex
	// open says that the store is mounted at agentapi.MountStaging.
	open bool
	// undo has what removes each mount and each mount point that was made, in the order of their making.
	undo []func()
}

// Mount implements agentapi.MountForStep. The targets are absolute and clean.
func (s *Set) Mount(mounts []agentapi.StepMount) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A mount inside another must come after it.
	slices.SortStableFunc(mounts, func(a, b agentapi.StepMount) int { return strings.Compare(a.Target, b.Target) })
	for i, m := range mounts {
		if err := s.mount(m, i); err != nil {
			return fmt.Errorf("the %s mount at %.200q: %w", m.Kind, m.Target, err)
		}
	}
	// This is last, since a mount may need its mount point made inside a read-only one.
	for _, m := range mounts {
		if m.ReadOnly {
			if err := unix.Mount("", m.Target, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""); err != nil {
				return fmt.Errorf("make %.200q read-only: %w", m.Target, err)
			}
		}
	}
	return s.closeStore()
}

func (s *Set) mount(m agentapi.StepMount, index int) error {
	if resolved, _ := filepath.EvalSymlinks(m.Target); resolved == "/" { // it need not exist
		return errors.New("the root cannot be a target")
	}
	if m.Kind == hostrpc.TmpfsMount {
		return s.mountTmpfs(m)
	}
	source, err := s.source(m, index)
	if err != nil {
		return err
	}
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if err := s.makeMountPoint(m.Target, info.IsDir()); err != nil {
		return err
	}
	if err := bind(source, m.Target); err != nil {
		return err
	}
	s.unmountLater(m.Target)
	return nil
}

// source returns the file or the directory to bind. It makes a secret's file, and a cache that is missing.
func (s *Set) source(m agentapi.StepMount, index int) (path string, err error) {
	if m.Kind == hostrpc.SecretMount {
		path = fmt.Sprint(privateDir, "/secret-", index) // which is in memory
		err = errors.Join(makePrivateDir(), os.WriteFile(path, m.Secret, 0o600))
	} else {
		path = filepath.Join(agentapi.MountStaging, m.Name)
		if err := s.openStore(); err != nil || m.Kind == hostrpc.BindMount {
			return path, err
		}
		if err = os.Mkdir(path, 0o700); errors.Is(err, fs.ErrExist) {
			return path, nil
		}
	}
	if err != nil {
		return "", err
	}
	return path, errors.Join(os.Chown(path, m.UID, m.GID), unix.Chmod(path, m.Mode))
}

func (s *Set) mountTmpfs(m agentapi.StepMount) error {
	var covered unix.Stat_t
	if unix.Stat(m.Target, &covered) != nil { // as with runc, it has the mode of what it covers
		covered.Mode = 0o1777
	}
	if err := s.makeMountPoint(m.Target, true); err != nil {
		return err
	}
	options := fmt.Sprintf("mode=%o", covered.Mode&0o7777)
	if m.SizeBytes > 0 {
		options += fmt.Sprint(",size=", m.SizeBytes)
	}
	if err := unix.Mount("tmpfs", m.Target, "tmpfs", unix.MS_NOSUID, options); err != nil {
		return err
	}
	s.unmountLater(m.Target)
	return nil
}

func (s *Set) unmountLater(target string) {
	if resolved, err := filepath.EvalSymlinks(target); err == nil { // the step may change a link
		target = resolved
	}
	// This fails only if the step has moved or removed the mount. One that remains makes the guest boot again.
	s.undo = append(s.undo, func() { _ = unix.Unmount(target, unix.MNT_DETACH) })
}

// makeMountPoint makes a directory or an empty file and its parents, where they are missing. They go again after the step,
// unless it has put something in them.
func (s *Set) makeMountPoint(path string, isDir bool) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent := filepath.Dir(path)
	if err := s.makeMountPoint(parent, true); err != nil {
		return err
	}
	if target, err := os.Readlink(path); err == nil { // a link that leads nowhere yet
		if dir, _ := filepath.EvalSymlinks(parent); !filepath.IsAbs(target) {
			target = filepath.Join(cmp.Or(dir, parent), target)
		}
		return s.makeMountPoint(filepath.Clean(target), isDir)
	}
	var err error
	if isDir {
		err = os.Mkdir(path, 0o755)
	} else {
		err = os.WriteFile(path, nil, 0o644)
	}
	if err == nil {
		s.undo = append(s.undo, func() { removeIfEmpty(path) })
	}
	return err
}

// removeIfEmpty leaves the time of the parent as it is.
func removeIfEmpty(path string) {
	info, err := os.Lstat(path)
	parent, parentErr := os.Stat(filepath.Dir(path))
	if err != nil || parentErr != nil || !info.IsDir() && info.Size() > 0 {
		return
	}
	if os.Remove(path) == nil {
		_ = os.Chtimes(filepath.Dir(path), time.Time{}, parent.ModTime()) // a failure leaves the present time
	}
}

// Unmount undoes Mount and Stage. Call Tidy after it.
func (s *Set) Unmount() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, undo := range slices.Backward(s.undo) {
		undo()
	}
	s.undo = nil
	return s.closeStore()
}
