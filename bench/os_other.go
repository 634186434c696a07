//go:build !linux

package bench

import (
	"context"
	"errors"
	"net/http"
)

// CheckMachine fails: only Linux has the namespaces, and runs sandboxes.
func CheckMachine() error { return errors.New("benchmarks run on Linux only") }

// Isolate fails likewise.
func Isolate(context.Context) (inside bool, exitCode int, err error) {
	return false, 0, CheckMachine()
}

// unixTransport is never called here, because Isolate fails first.
func unixTransport(string) http.RoundTripper { panic("benchmarks run on Linux only") }
