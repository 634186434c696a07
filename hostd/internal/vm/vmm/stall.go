package vmm

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// fileCalls are the system calls in which a VMM waits for the storage server. That has limits of its own.
var fileCalls = []int{
	unix.SYS_READ, unix.SYS_READV, unix.SYS_PREAD64, unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_PWRITE64,
	unix.SYS_OPEN, unix.SYS_OPENAT, unix.SYS_FSYNC, unix.SYS_FTRUNCATE,
}

// EndIfStalled ends the VMM if, before stop is called, its main thread sleeps through the limit without
// waiting for a file. That is a deadlock among its threads, from which it never returns. A VMM that is
// frozen or that waits for the store is left alone.
func (p *Process) EndIfStalled(limit time.Duration, doing string) (stop func()) {
	stopped := make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() {
		const looks = 6
		tick := time.NewTicker(limit / looks)
		defer tick.Stop()
		for last, same := "", 0; same < looks; {
			select {
			case <-stopped:
				return
			case <-tick.C:
			}
			if now := p.sleep(); now != "" && now == last {
				same++
			} else {
				last, same = now, 0
			}
		}
		p.Fail(fmt.Sprintf("the VMM made no progress for %v while %s", limit, doing))
	})
	return func() {
		close(stopped)
		watcher.Wait()
	}
}

// sleep returns a text that stays the same for as long as one sleep of the main thread lasts. It is empty if the
// thread is not asleep, or waits for a file.
func (p *Process) sleep() string {
	// If either cannot be read, the thread does not count as asleep.
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID))
	call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", p.PID))
	number := -1 // as in a page fault
	_, _ = fmt.Sscan(string(call), &number)
	if !strings.Contains(string(status), "\nState:\tS") || number < 0 || slices.Contains(fileCalls, number) {
		return ""
	}
	_, switches, _ := strings.Cut(string(status), "\nvoluntary_ctxt_switches:")
	return switches
}

// WaitsForFile reports whether the VMM's main thread is in a call on a file. Firecracker serves its drives on that
// thread, and answers no request while one of them waits for the store or for room on the host's disk.
func (p *Process) WaitsForFile() bool {
	call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", p.PID)) // unreadable if it has exited
	number := -1
	_, _ = fmt.Sscan(string(call), &number)
	return slices.Contains(fileCalls, number)
}
