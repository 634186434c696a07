package boot

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// The memory and PIDs that commands must leave for the agent and the kernel. The agent would crash if it could not start a
// thread, and the kernel panics if memory is full of files that no kill can free. The agent needs no oom_score_adj, because
// the kernel never kills PID 1 for memory.
const (
	reservedMemoryBytes = 32 << 20
	reservedPIDs        = 512
)

// The soft and the hard limit on each process's open files.
const (
	OpenFiles    = 1 << 16
	MaxOpenFiles = 1 << 20
)

func setLimits(log *slog.Logger) error {
	for resource, limit := range map[int]syscall.Rlimit{
		unix.RLIMIT_NOFILE: {Cur: OpenFiles, Max: MaxOpenFiles},
		// Only the cgroup limits PIDs. Unlike this limit it counts refused forks, so a command's error can report them.
		unix.RLIMIT_NPROC: {Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY},
	} {
		if err := syscall.Setrlimit(resource, &limit); err != nil {
			return fmt.Errorf("set resource limit %d: %w", resource, err)
		}
	}
	if err := os.Mkdir(WorkloadCgroup, 0o755); err != nil {
		return err
	}
	// A kernel built without one of these features still makes a working guest.
	if err := errors.Join(
		limitMemory(),
		guardAgainstThrashing(log, WorkloadCgroup+"/memory.pressure", workloadExhausted),
		limitPIDs(),
		writeSetting("/proc/sys/fs/inotify/max_user_instances", "1024"),
		writeSetting("/proc/sys/fs/inotify/max_user_watches", "524288"),
		// Images expect what containers allow: any user may ping, and listen on port 80.
		writeSetting("/proc/sys/net/ipv4/ping_group_range", "0 2147483647"),
		writeSetting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0"),
	); err != nil {
		log.Warn("the kernel refused a setting", "error", err)
	}
	return nil
}

func limitMemory() error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	free := info.Freeram * uint64(info.Unit)
	return limit("memory", free-min(reservedMemoryBytes, free/4))
}

func limitPIDs() error {
	most := uint64(1 << 22)
	for _, name := range []string{"threads-max", "pid_max"} {
		text, err := os.ReadFile("/proc/sys/kernel/" + name)
		if err != nil {
			return err
		}
		n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
		if err != nil {
			return err
		}
		most = min(most, n)
	}
	return limit("pids", most-min(reservedPIDs, most/2))
}

func limit(controller string, value uint64) error {
	if err := writeSetting(cgroupRoot+"/cgroup.subtree_control", "+"+controller); err != nil {
		return fmt.Errorf("enable the %s controller: %w", controller, err)
	}
	return writeSetting(WorkloadCgroup+"/"+controller+".max", strconv.FormatUint(value, 10))
}

func writeSetting(path, value string) error { return os.WriteFile(path, []byte(value), 0o644) }
