package boot

import (
	"errors"
	"log/slog"
	"os"
	"strconv"
	"strings"
)

// Resume is Run for an agent that takes over a booted guest, in which another init will run services. Those are outside
// WorkloadCgroup, so its limits alone no longer leave the agent memory and PIDs.
func Resume(log *slog.Logger) (*Machine, error) {
	// The other init may turn off any controller that no cgroup passes on, and the commands' limits would go with it.
	const holder = cgroupRoot + "/warren"
	if err := errors.Join(
		os.Mkdir(holder, 0o755),
		writeSetting(holder+"/cgroup.subtree_control", "+memory +pids"),
		addPIDs(),
		guardAgainstThrashing(log, WorkloadCgroup+"/memory.pressure", workloadExhausted),
		guardAgainstThrashing(log, "/proc/pressure/memory", guestExhausted),
	); err != nil {
		log.Warn("the kernel refused a setting", "error", err)
	}
	return openMachine()
}

// addPIDs gives the kernel four times the PIDs that it had when the commands got their limit.
func addPIDs() error {
	const path = "/proc/sys/kernel/threads-max"
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	threads, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return err
	}
	return errors.Join(writeSetting(path, strconv.Itoa(4*threads)), writeSetting("/proc/sys/kernel/pid_max", strconv.Itoa(1<<22)))
}

// guestExhausted reports whether the whole guest has almost no memory left to reclaim.
func guestExhausted() bool {
	text, _ := os.ReadFile("/proc/meminfo")
	_, rest, _ := strings.Cut(string(text), "MemAvailable:")
	number, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
	kib, err := strconv.ParseInt(number, 10, 64)
	return err == nil && kib<<10 < minHeadroomBytes
}
