package harness

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"
)

// KillAt kills a child when any process reaches a crash point. The returned function waits until
// that has happened and the child is back.
func (d *Dev) KillAt(t testing.TB, child Child, point string) (await func()) {
	t.Helper()
	pid := d.PID(t, child)
	draft := filepath.Join(d.dir, "crashpoint")
	if err := os.WriteFile(draft, []byte(strconv.Itoa(pid)), 0o600); err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(d.crashpoints(), point)
	if err := os.Rename(draft, path); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.Remove(path) })
	return func() {
		t.Helper()
		d.AwaitRestart(t, child, pid)
	}
}
