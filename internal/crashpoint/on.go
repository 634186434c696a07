//go:build crashpoints

package crashpoint

import (
	"cmp"
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// Reach kills the process, or the one that the file names, if the point is armed.
func Reach(name string) {
	dir := os.Getenv(Variable)
	if dir == "" {
		return
	}
	path := filepath.Join(dir, name)
	text, err := os.ReadFile(path)
	if err != nil || os.Remove(path) != nil {
		return
	}
	pid, _ := strconv.Atoi(string(text))
	pid = cmp.Or(max(pid, 0), os.Getpid())
	if victim, err := os.FindProcess(pid); err == nil {
		_ = victim.Kill()
	}
	// The caller must not run on while the signal is delivered.
	if pid != os.Getpid() {
		time.Sleep(50 * time.Millisecond)
		return
	}
	time.Sleep(time.Minute)
	panic("crashpoint " + name + ": the process outlived SIGKILL")
}
