package bench

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// cpuTime sums over a process's threads, whose counts are finer than the ticks of the process's own.
func cpuTime(pid int) (total time.Duration, err error) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	if len(threads) == 0 {
		return 0, fmt.Errorf("process %d has ended, or the kernel has no /proc/PID/schedstat", pid)
	}
	for _, path := range threads {
		var ran int64
		data, _ := os.ReadFile(path) // the thread may have ended
		_, _ = fmt.Sscan(string(data), &ran)
		total += time.Duration(ran)
	}
	return total, nil
}

// statusField returns a number in /proc/PID/status, or zero if the process has ended.
func statusField(pid int, name string) (n int) {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(data), "\n"+name+":")
	_, _ = fmt.Sscan(rest, &n)
	return n
}

func anonymousMiB(pid int) float64 { return float64(statusField(pid, "RssAnon")) / 1024 }

// daemonsMiB returns the anonymous memory of the server, hostd and the volume server.
func (r *run) daemonsMiB() (mib float64) {
	for _, pid := range r.cluster.PIDs() {
		mib += anonymousMiB(pid)
	}
	return mib
}

// vmmsMiB returns the anonymous memory of hostd's children, and their number.
func (r *run) vmmsMiB() (mib float64, count int) {
	hostd := r.cluster.PIDs()["hostd"]
	entries, _ := os.ReadDir("/proc")
	for _, e := range entries {
		if pid, err := strconv.Atoi(e.Name()); err == nil && statusField(pid, "PPid") == hostd {
			mib, count = mib+anonymousMiB(pid), count+1
		}
	}
	return mib, count
}

// watchDaemons samples daemonsMiB until the function that it returns is called. That gives the peak's
// height above the start.
func (r *run) watchDaemons(ctx context.Context) (stop func() float64) {
	ctx, cancel := context.WithCancel(ctx)
	start, peak := r.daemonsMiB(), make(chan float64, 1)
	go func() {
		highest := start
		for ctx.Err() == nil {
			time.Sleep(50 * time.Millisecond)
			highest = max(highest, r.daemonsMiB())
		}
		peak <- highest
	}()
	return func() float64 {
		cancel()
		return <-peak - start
	}
}
