//go:build crashpoints

package crashpoint

import (
	"os"
	"path/filepath"
	"time"
)

// Reach kills the process if the point is armed.
func Reach(name string) {
	dir := os.Getenv(Variable)
	if dir == "" || os.Remove(filepath.Join(dir, name)) != nil {
		return
	}
	if self, err := os.FindProcess(os.Getpid()); err == nil {
		_ = self.Kill()
	}
	time.Sleep(time.Minute) // the caller must not run on while the signal is delivered
	panic("crashpoint " + name + ": the process outlived SIGKILL")
}
