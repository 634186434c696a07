package harness

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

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
