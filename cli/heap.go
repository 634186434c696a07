package cli

import (
	"os"
	"runtime"
)

// ballastBytes is how much garbage a server may gather beyond what Go's default allows.
const ballastBytes = 256 << 20

// reduceGC spaces the garbage collections of a process whose live heap is small and which
// allocates fast, until done is called. The ballast is never touched, so it takes no memory itself.
func reduceGC() (done func()) {
	if os.Getenv("GOGC") != "" || os.Getenv("GOMEMLIMIT") != "" {
		return func() {}
	}
	ballast := make([]byte, ballastBytes)
	return func() { runtime.KeepAlive(ballast) }
}
