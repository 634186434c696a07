package agent

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// meter remembers the previous sample, since CPU use is a difference.
type meter struct {
	mu          sync.Mutex
	busy, total int64
	percent     float64
}

func (m *meter) sample() (agentapi.Metrics, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return agentapi.Metrics{}, err
	}
	meminfo, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return agentapi.Metrics{}, err
	}
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return agentapi.Metrics{}, fmt.Errorf("measure the root file system: %w", err)
	}
	memory := func(name string) int64 { return numbers(string(meminfo), name)[0] << 10 }
	return agentapi.Metrics{
		CPUCount:         runtime.NumCPU(),
		CPUUsedPercent:   m.cpuPercent(string(stat)),
		MemoryTotalBytes: memory("MemTotal:"),
		MemoryUsedBytes:  memory("MemTotal:") - memory("MemAvailable:"),
		MemoryCacheBytes: memory("Cached:"),
		DiskTotalBytes:   int64(disk.Blocks) * disk.Bsize,
		DiskUsedBytes:    int64(disk.Blocks-disk.Bfree) * disk.Bsize,
	}, nil
}

// cpuPercent returns the CPU use since the last call, or the last answer if the kernel's clock has not ticked since.
func (m *meter) cpuPercent(stat string) float64 {
	const user, nice, system, idle, iowait, irq, softirq, steal = 0, 1, 2, 3, 4, 5, 6, 7
	t := numbers(stat, "cpu ")
	busy := t[user] + t[nice] + t[system] + t[irq] + t[softirq]
	total := busy + t[idle] + t[iowait] + t[steal]
	if total > m.total {
		m.percent = min(max(100*float64(busy-m.busy)/float64(total-m.total), 0), 100)
		m.busy, m.total = busy, total
	}
	return m.percent
}

// numbers returns the first numbers on the line that begins with prefix. Missing ones are zero.
func numbers(text, prefix string) (values [8]int64) {
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			fields := strings.Fields(rest)
			for i := range min(len(fields), len(values)) {
				values[i], _ = strconv.ParseInt(fields[i], 10, 64)
			}
			break
		}
	}
	return values
}
