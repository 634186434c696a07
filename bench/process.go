package bench

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/internal/await"
)

// childCommand prepares a program that gets SIGTERM when ctx ends or this process dies.
func childCommand(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.SysProcAttr = dev.ChildAttr(syscall.SIGTERM)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	return cmd
}

// cpuTime returns a process's processor time. It adds up the threads' times, which the kernel gives
// in nanoseconds, because the process's own total is in ticks.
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

// procField returns the number on a line "name: number" of a file in /proc, or zero if there is none.
func procField(file, name string) (n int) {
	data, _ := os.ReadFile("/proc/" + file)
	_, rest, _ := strings.Cut("\n"+string(data), "\n"+name+":")
	_, _ = fmt.Sscan(rest, &n)
	return n
}

func statusField(pid int, name string) int { return procField(fmt.Sprint(pid, "/status"), name) }

func anonymousMiB(pid int) float64 { return float64(statusField(pid, "RssAnon")) / 1024 }

// daemonsMiB returns the anonymous memory of the server, hostd and the storage server.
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

// watchPeak calls read at an interval until stop is first called, which returns the highest value.
func watchPeak(interval time.Duration, read func() float64) (stop func() float64) {
	ctx, cancel := context.WithCancel(context.Background())
	peak := make(chan float64)
	go func() {
		highest := read()
		for await.Sleep(ctx, interval) {
			highest = max(highest, read())
		}
		peak <- max(highest, read())
	}()
	return sync.OnceValue(func() float64 {
		cancel()
		return <-peak
	})
}
