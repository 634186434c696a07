package boot

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// The kernel declares itself out of memory only when it can reclaim nothing. Just short of that, it
// can evict and reread the same few pages of program code for minutes. A guest counts as out of
// memory when commands stall on it for a quarter of two seconds, and almost all that they may use
// cannot be reclaimed.
const (
	stallTrigger     = "some 500000 2000000\x00"
	minHeadroomBytes = 12 << 20
)

// guardAgainstThrashing has the kernel kill a process when the guest is out of memory as defined above. Its goroutine lasts
// as long as the agent, and sleeps until the file of pressure at path reports a stall.
func guardAgainstThrashing(log *slog.Logger, path string, isExhausted func() bool) error {
	pressure, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	if _, err := unix.Write(pressure, []byte(stallTrigger)); err != nil {
		_ = unix.Close(pressure)
		return fmt.Errorf("watch %s: %w", path, err)
	}
	go func() {
		for {
			fds := []unix.PollFd{{Fd: int32(pressure), Events: unix.POLLPRI}}
			_, err := unix.Poll(fds, -1)
			switch {
			case errors.Is(err, unix.EINTR):
			case err != nil || fds[0].Revents&unix.POLLERR != 0:
				return // root in the guest has removed the cgroup
			case isExhausted():
				// The kernel chooses the victim and counts the kill, just as if it had decided itself.
				if err := writeSetting("/proc/sysrq-trigger", "f"); err != nil {
					log.Warn("cannot call the out-of-memory killer", "error", err)
				}
			}
		}
	}()
	return nil
}

func workloadExhausted() bool {
	return exhausted(readCgroup("memory.max"), readCgroup("memory.current"), readCgroup("memory.stat"))
}

func readCgroup(name string) string {
	text, _ := os.ReadFile(WorkloadCgroup + "/" + name) // exhausted is false without it
	return strings.TrimSpace(string(text))
}

// exhausted reports whether a cgroup has almost no memory left to reclaim, given its memory.max, memory.current and
// memory.stat.
func exhausted(limit, current, stat string) bool {
	most, limitErr := strconv.ParseInt(limit, 10, 64)
	used, currentErr := strconv.ParseInt(current, 10, 64)
	if limitErr != nil || currentErr != nil || stat == "" {
		return false
	}
	for line := range strings.Lines(stat) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		if name == "active_file" || name == "inactive_file" || name == "slab_reclaimable" {
			reclaimable, _ := strconv.ParseInt(value, 10, 64) // the kernel wrote it
			used -= reclaimable
		}
	}
	return most-used < minHeadroomBytes
}
