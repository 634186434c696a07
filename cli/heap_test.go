package cli

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"
)

func TestTheGarbageThatAServerGathersFollowsItsLiveHeap(t *testing.T) {
	t.Setenv("GOGC", "")
	t.Setenv("GOMEMLIMIT", "")
	defer paceGC()()
	for _, live := range []int{512 << 20, 0} {
		held := make([]byte, live)
		for want, began := uint64(leastGarbage+live/4), time.Now(); ; time.Sleep(time.Millisecond) {
			runtime.GC()
			heap := []metrics.Sample{{Name: "/gc/heap/goal:bytes"}, {Name: "/gc/heap/live:bytes"}}
			metrics.Read(heap)
			if allowed := heap[0].Value.Uint64() - heap[1].Value.Uint64(); allowed > want*9/10 && allowed < want*5/4 {
				break
			} else if time.Since(began) > time.Minute {
				t.Fatalf("with %d bytes live, %d of garbage are allowed, want %d", live, allowed, want)
			}
		}
		runtime.KeepAlive(held)
	}
}
