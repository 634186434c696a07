// Package filelock holds a file or a directory against other processes, until it is closed or this
// process ends.
package filelock

import (
	"errors"
	"fmt"
	"os"
	"syscall"
)

// ErrHeld says that someone else has the lock.
var ErrHeld = errors.New("it is in use")

// Exclusive locks what exists at path. It does not wait.
func Exclusive(path string) (*os.File, error) { return open(path, os.O_RDONLY, syscall.LOCK_EX) }

// Shared is Exclusive, except that it admits other callers of Shared.
func Shared(path string) (*os.File, error) { return open(path, os.O_RDONLY, syscall.LOCK_SH) }

// Create is Exclusive for a file that it makes if need be.
func Create(path string) (*os.File, error) { return open(path, os.O_RDWR|os.O_CREATE, syscall.LOCK_EX) }

func open(path string, flag, how int) (*os.File, error) {
	f, err := os.OpenFile(path, flag, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), how|syscall.LOCK_NB); err != nil {
		_ = f.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			err = ErrHeld
		}
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return f, nil
}
