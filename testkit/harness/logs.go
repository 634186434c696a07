package harness

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// shownLogLines bounds what a failed test shows of the log.
const shownLogLines = 150

func (d *Dev) logPath() string { return filepath.Join(d.dir, "dev.log") }

func (d *Dev) openLog() (*os.File, error) {
	return os.OpenFile(d.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// Log returns all that the instance and its children have printed, across restarts.
func (d *Dev) Log() string {
	data, _ := os.ReadFile(d.logPath())
	return string(data)
}

func (d *Dev) showLogOnFailure(t testing.TB) {
	from := len(d.Log())
	t.Cleanup(func() {
		switch {
		case os.Getenv("WARREN_TEST_LOG") == "1":
			t.Logf("warren dev printed:\n%s", d.Log()[from:])
		case t.Failed():
			t.Logf("warren dev printed:\n%s", tail(d.Log()[from:]))
		}
	})
}

func tail(log string) string {
	lines := strings.Split(log, "\n")
	return strings.Join(lines[max(0, len(lines)-shownLogLines):], "\n")
}
