package cli

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

// A server gathers leastGarbage, and a quarter of what is live, between two garbage collections. Go's
// default of as much as is live would collect a small heap all the time, and double a large one.
const leastGarbage = 256 << 20

// gcPercent is the GOGC that allows for that much garbage.
func gcPercent(liveBytes uint64) int {
	const smallestHeap = 4 << 20 // Go collects no heap below this much for each 100 of GOGC
	return int(25 + 100*leastGarbage/max(liveBytes, smallestHeap))
}

// paceGC sets GOGC anew after each garbage collection, until done is called. It leaves alone a process
// whose environment has a setting.
func paceGC() (done func()) {
	if os.Getenv("GOGC") != "" || os.Getenv("GOMEMLIMIT") != "" {
		return func() {}
	}
	var mu sync.Mutex
	var over bool
	var adjust func(struct{})
	adjust = func(struct{}) {
		mu.Lock()
		defer mu.Unlock()
		if over {
			return
		}
		live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}}
		metrics.Read(live)
		debug.SetGCPercent(gcPercent(live[0].Value.Uint64() + live[1].Value.Uint64() + live[2].Value.Uint64()))
		// The next collection frees this object, which is too large to share its memory with another.
		runtime.AddCleanup(new([32]byte), adjust, struct{}{})
	}
	before := debug.SetGCPercent(100)
	adjust(struct{}{})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		over = true
		debug.SetGCPercent(before)
	}
}
