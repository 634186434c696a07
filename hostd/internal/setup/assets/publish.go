package assets

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/filelock"
)

// lockDir holds dir against other processes until the file is closed. It calls waiting, once, if
// it has to wait.
func lockDir(ctx context.Context, dir string, waiting func()) (*os.File, error) {
	for first := true; ; first = false {
		// A blocking flock could not be cancelled.
		if f, err := filelock.Exclusive(dir); !errors.Is(err, filelock.ErrHeld) {
			return f, err
		}
		if first {
			waiting()
		}
		if !await.Sleep(ctx, 25*time.Millisecond) {
			return nil, fmt.Errorf("lock %s: %w", dir, context.Cause(ctx))
		}
	}
}

// publish has fill make a directory's content in out, and then puts it at target, durably and in
// one step. fill may use scratch. The caller holds the lock of dir.
func publish(dir, target string, fill func(out, scratch string) error) (err error) {
	stage := filepath.Join(dir, ".warren-unfinished")
	if err := os.RemoveAll(stage); err != nil { // a killed setup leaves it
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(stage)) }()
	out, scratch := filepath.Join(stage, "out"), filepath.Join(stage, "scratch")
	for _, d := range []string{stage, out, scratch} {
		if err := makePublicDir(d); err != nil {
			return err
		}
	}
	if err := fill(out, scratch); err != nil {
		return err
	}
	if err := os.RemoveAll(scratch); err != nil { // not worth syncing
		return err
	}
	if err := syncFileSystem(out); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	if err := os.RemoveAll(target); err != nil { // an incomplete one
		return err
	}
	return os.Rename(out, target)
}

// makePublicDir makes a directory that everyone can enter, whatever the umask: VMMs do not run as root.
func makePublicDir(dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	return os.Chmod(dir, 0o755)
}

func syncFileSystem(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(f.Fd())))
}
