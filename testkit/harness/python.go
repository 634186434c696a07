package harness

import (
	"os"
	"path/filepath"
	"testing"
)

// PythonBin returns the directory of programs of the Python environment that
// scripts/harnesses/NAME.txt describes. The test fails if that is not installed.
func PythonBin(t testing.TB, name string) string {
	t.Helper()
	dir := filepath.Join(Root(t), ".tools", "harnesses", name, "bin")
	if _, err := os.Stat(filepath.Join(dir, "python")); err != nil {
		t.Fatalf("%v: run `sudo scripts/deps.sh harnesses`", err)
	}
	return dir
}
