// Package ensure ends a test whose premise fails. It imports nothing of Warren, so that any package's
// tests can use it.
package ensure

import (
	"errors"
	"strings"
	"testing"
	"time"
)

// waitLimit bounds Eventually. It is generous, since only a failing test waits it out.
const waitLimit = 2 * time.Minute

// Value returns a call's result, and panics at its error. The trace shows which call failed.
func Value[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// ErrorOf drops a call's result.
func ErrorOf[T any](_ T, err error) error { return err }

// NoError ends the test unless all errors are nil.
func NoError(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// Error ends the test unless err is of that kind and holds the text. A nil kind is any.
func Error(t testing.TB, err, kind error, text string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want %v with %q", err, kind, text)
	}
}

// Eventually waits until a cheap condition holds. For one that asks a daemon, see harness.Eventually.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until " + what)
		}
	}
}
