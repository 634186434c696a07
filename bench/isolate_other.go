//go:build !linux

package bench

import (
	"context"
	"errors"
)

// CheckMachine fails: only Linux has the namespaces, and runs sandboxes.
func CheckMachine() error { return errors.New("benchmarks run on Linux only") }

// Isolate fails likewise.
func Isolate(context.Context) (inside bool, exitCode int, err error) {
	return false, 0, CheckMachine()
}
