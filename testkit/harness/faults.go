package harness

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/testkit/ensure"
)

// Child names a process that `warren dev` runs, and restarts when it dies.
type Child string

// The children.
const (
	Server  Child = "server"
	Hostd   Child = "hostd"
	Volumes Child = "volumes"
)

func (d *Dev) pids() (pids map[Child]int, err error) {
	err = jsonfile.Read(filepath.Join(d.DataDir, "pids.json"), &pids)
	return pids, err
}

// PID returns a child's current process ID.
func (d *Dev) PID(t testing.TB, child Child) int {
	t.Helper()
	pids, err := d.pids()
	if err != nil || pids[child] <= 0 {
		t.Fatalf("no PID for %s in %v: %v", child, pids, err)
	}
	return pids[child]
}

// Kill sends SIGKILL to a child, and then calls AwaitRestart.
func (d *Dev) Kill(t testing.TB, child Child) {
	t.Helper()
	pid := d.PID(t, child)
	if err := syscall.Kill(pid, syscall.SIGKILL); err != nil {
		t.Fatalf("kill %s: %v", child, err)
	}
	d.AwaitRestart(t, child, pid)
}

// KillAndHold sends SIGKILL to a child, and keeps `warren dev` from restarting it until restart is called.
func (d *Dev) KillAndHold(t testing.TB, child Child) (restart func()) {
	t.Helper()
	pid, dev := d.PID(t, child), d.cmd.Process
	ensure.NoError(t, dev.Signal(syscall.SIGSTOP))
	t.Cleanup(func() { _ = dev.Signal(syscall.SIGCONT) })
	ensure.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	return func() {
		t.Helper()
		ensure.NoError(t, dev.Signal(syscall.SIGCONT))
		d.AwaitRestart(t, child, pid)
	}
}

// AwaitRestart waits until another process has replaced a child, and the API reports health. The
// control plane may not have heard from a new hostd by then.
func (d *Dev) AwaitRestart(t testing.TB, child Child, oldPID int) {
	t.Helper()
	Eventually(t, func() error {
		pids, err := d.pids()
		if err == nil && (pids[child] <= 0 || pids[child] == oldPID) {
			return fmt.Errorf("%s was not restarted", child)
		}
		return err
	})
	ensure.NoError(t, d.awaitHealth())
}

func (d *Dev) crashpoints() string { return filepath.Join(d.dir, "crashpoints") }

// Arm makes the first process that reaches a crash point kill itself. The returned function waits
// until one has. The programs must be built with the tag "crashpoints".
func (d *Dev) Arm(t testing.TB, point string) (await func()) {
	t.Helper()
	path := filepath.Join(d.crashpoints(), point)
	ensure.NoError(t, os.WriteFile(path, nil, 0o600))
	t.Cleanup(func() { _ = os.Remove(path) })
	return func() {
		t.Helper()
		Eventually(t, func() error {
			if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
				return fmt.Errorf("no process reached the crash point %s; are the programs built with -tags crashpoints?", point)
			}
			return nil
		})
	}
}

// KillAt kills a child when any process reaches a crash point. The returned function waits until
// that has happened and the child is back.
func (d *Dev) KillAt(t testing.TB, child Child, point string) (await func()) {
	t.Helper()
	pid := d.PID(t, child)
	draft := filepath.Join(d.dir, "crashpoint")
	ensure.NoError(t, os.WriteFile(draft, []byte(strconv.Itoa(pid)), 0o600))
	path := filepath.Join(d.crashpoints(), point)
	ensure.NoError(t, os.Rename(draft, path))
	t.Cleanup(func() { _ = os.Remove(path) })
	return func() {
		t.Helper()
		d.AwaitRestart(t, child, pid)
	}
}
