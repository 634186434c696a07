package floor

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Dir holds a floor's files, in a directory for each slot and capture. It is slot.Files without Attach.
type Dir string

// MountTmpfs keeps the files in memory. Firecracker syncs its snapshots, which Warren does not wait for, so its
// floor must not wait for a disk either.
func (d Dir) MountTmpfs() error {
	if err := unix.Mount("floor", string(d), "tmpfs", 0, "mode=0700"); err != nil {
		return fmt.Errorf("mount a tmpfs on %s: %w", d, err)
	}
	return nil
}

// Path implements slot.Files.
func (d Dir) Path(name string) string { return filepath.Join(string(d), name) }

// Add implements slot.Files.
func (d Dir) Add(_ context.Context, slot string, uid int) error {
	if err := os.Mkdir(d.Path(slot), 0o700); err != nil {
		return err
	}
	return os.Chown(d.Path(slot), uid, uid)
}

// Remove implements slot.Files.
func (d Dir) Remove(_ context.Context, name string) error { return os.RemoveAll(d.Path(name)) }
