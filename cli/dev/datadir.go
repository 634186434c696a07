package dev

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/warren-vm/warren/internal/filelock"
	"github.com/warren-vm/warren/internal/jsonfile"
)

// DefaultDataDir is the data directory of `warren dev` and `warren env`.
const DefaultDataDir = "/var/lib/warren-dev"

const pidsFile = "pids.json"

// HostDir returns the data directory of hostd and the storage server.
func HostDir(dataDir string) string { return filepath.Join(dataDir, "host") }

// StoreDir returns the default store.
func StoreDir(dataDir string) string { return filepath.Join(dataDir, "store") }

func serverDir(dataDir string) string { return filepath.Join(dataDir, "server") }

// lockDir makes the data directory and takes it, until the file is closed or this process dies.
func lockDir(dir string) (*os.File, error) {
	var lock *os.File
	err := os.MkdirAll(dir, 0o755) // VMMs run under other users; each part guards its own directory
	if err == nil {
		lock, err = filelock.Create(filepath.Join(dir, "dev.lock"))
	}
	switch {
	case errors.Is(err, filelock.ErrHeld):
		return nil, fmt.Errorf("another `warren dev` is using %s; stop it, or choose another --data-dir", dir)
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("%w; run it as root, with sudo", err)
	case err != nil:
		return nil, fmt.Errorf("open the data directory: %w", err)
	}
	return lock, nil
}

// unlockDir unlocks before it closes the file. A child between fork and exec shares the file, and would keep the lock.
func unlockDir(lock *os.File) error {
	return errors.Join(syscall.Flock(int(lock.Fd()), syscall.LOCK_UN), lock.Close())
}

// PIDs returns the children's process IDs by name, such as "server", "hostd" and "volumes".
func (c *Cluster) PIDs() map[string]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.pids)
}

func (c *Cluster) recordPID(name string, pid int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pids[name] = pid
	if err := jsonfile.Write(filepath.Join(c.cfg.DataDir, pidsFile), c.pids, 0o644); err != nil {
		c.log.Warn("cannot record the children's process IDs", "error", err)
	}
}

// awaitOrphans waits for the children of a supervisor that was killed. They are on their way out,
// but still hold ports, locks and the mount.
func awaitOrphans(ctx context.Context, dir string) error {
	var pids map[string]int
	_ = jsonfile.Read(filepath.Join(dir, pidsFile), &pids) // the file is only a hint
	timeout := time.After(stopTimeout)
	for name, pid := range pids {
		for servesDir(pid, dir) {
			select {
			case <-time.After(20 * time.Millisecond):
			case <-ctx.Done():
				return context.Cause(ctx)
			case <-timeout:
				return fmt.Errorf("%s (process %d) of an earlier `warren dev` still uses %s; end it and try again", name, pid, dir)
			}
		}
	}
	return nil
}

// servesDir reports whether the process's command line names dir. That rules out an ID that was used again.
func servesDir(pid int, dir string) bool {
	cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)) // empty once it has exited
	args := strings.Split(string(cmdline), "\x00")
	return slices.ContainsFunc(args, func(arg string) bool {
		arg = strings.TrimRight(arg, "0123456789")
		return arg == serverDir(dir) || arg == HostDir(dir)
	})
}
