//go:build !linux

package bench

import (
	"context"
	"errors"
)

// Isolate fails: only Linux has the namespaces, and runs sandboxes.
func Isolate(context.Context) (inside bool, exitCode int, err error) {
	return false, 0, errors.New("benchmarks run on Linux only")
}
