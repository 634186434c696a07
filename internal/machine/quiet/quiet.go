// Package quiet gets a machine ready for a timed step of a benchmark.
package quiet

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/warren-vm/warren/internal/await"
)

const (
	window  = 100 * time.Millisecond
	timeout = 3 * time.Second
	// tick is the unit of /proc/stat.
	tick = 10 * time.Millisecond
)

// Await waits until the machine has been quiet for a moment, and returns false if it gives up. Quiet means a
// fifth of one core in use, or a fiftieth of all cores if that is more.
func Await(ctx context.Context) bool {
	allowed := max(window/5, window*time.Duration(runtime.NumCPU())/50)
	for began := time.Now(); time.Since(began) < timeout; {
		before, known := busyTime()
		if !await.Sleep(ctx, window) {
			return true
		}
		if after, _ := busyTime(); known && after-before <= allowed {
			return true
		}
	}
	return false
}

// busyTime returns how long all cores together have worked or waited for a disk.
func busyTime() (_ time.Duration, known bool) {
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return 0, false
	}
	var user, nice, system, idle, iowait, irq, softirq int64
	_, err = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &iowait, &irq, &softirq)
	return time.Duration(user+nice+system+iowait+irq+softirq) * tick, err == nil
}
