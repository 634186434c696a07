package agent

import (
	"fmt"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

func readMetrics() (agentapi.Metrics, error) {
	meminfo, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return agentapi.Metrics{}, err
	}
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return agentapi.Metrics{}, fmt.Errorf("measure the root file system: %w", err)
	}
	memory := func(name string) int64 {
		var kib int64
		_, rest, _ := strings.Cut("\n"+string(meminfo), "\n"+name)
		_, _ = fmt.Sscan(rest, &kib) // a missing line counts as 0
		return kib << 10
	}
	return agentapi.Metrics{
		CPUCount:         runtime.NumCPU(),
		MemoryTotalBytes: memory("MemTotal:"),
		MemoryUsedBytes:  memory("MemTotal:") - memory("MemAvailable:"),
		MemoryCacheBytes: memory("Cached:"),
		DiskTotalBytes:   int64(disk.Blocks) * disk.Bsize,
		DiskUsedBytes:    int64(disk.Blocks-disk.Bfree) * disk.Bsize,
	}, nil
}
