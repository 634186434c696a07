// Package testsize says whether tests run at their small sizes or at the full ones. It imports
// nothing of Warren, so that any package's tests can use it.
package testsize

import (
	"os"
	"testing"
)

// Asked says whether WARREN_TEST_FULL is 1. It is for the few tests that keep their full size in the lab.
func Asked() bool { return os.Getenv("WARREN_TEST_FULL") == "1" }

// Lab says whether the tests run under nested emulation, which is too slow for the full sizes.
func Lab() bool { return os.Getenv("WARREN_TEST_LAB") == "1" }

// Full says whether to use the full sizes.
func Full() bool { return Asked() && !Lab() }

// Pick chooses between the small size and the full one.
func Pick[T any](small, full T) T {
	if Full() {
		return full
	}
	return small
}

// OnlyFull skips a test unless the sizes are full. Why says what makes it slow.
func OnlyFull(t testing.TB, why string) {
	t.Helper()
	if !Full() {
		t.Skipf("%s: WARREN_TEST_FULL=1 runs this, outside the lab", why)
	}
}

// OnlyFullOrLab is OnlyFull for a test that the lab runs too.
func OnlyFullOrLab(t testing.TB, why string) {
	t.Helper()
	if !Asked() && !Lab() {
		t.Skipf("%s: WARREN_TEST_FULL=1 runs this, and so does the lab", why)
	}
}
