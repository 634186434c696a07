//go:build !crashpoints

package crashpoint

// Reach marks a step at which a test may kill the process. This build ignores it.
func Reach(string) {}
