package cgroup

import (
	"fmt"
	"strconv"
	"strings"
)

// periodMicros is the scheduler's default period, which Warren leaves alone.
const periodMicros = 100_000

// Limits bound a group. A field that is 0 sets no limit.
type Limits struct {
	// MilliCPUs is CPU time in thousandths of a core, and at least 10.
	MilliCPUs int
	// MemoryBytes includes page cache but not swap. The kernel rounds it down to whole pages.
	MemoryBytes int64
	// PIDs counts threads.
	PIDs int
}

// limitFile is the file that holds one limit, and the word that it takes for none.
type limitFile struct{ controller, file, none string }

// limitFiles are in the order of the fields of Limits.
var limitFiles = map[int][3]limitFile{
	1: {{"cpu", "cpu.cfs_quota_us", "-1"}, {"memory", "memory.limit_in_bytes", "-1"}, {"pids", "pids.max", "max"}},
	2: {{"cpu", "cpu.max", "max"}, {"memory", "memory.max", "max"}, {"pids", "pids.max", "max"}},
}

// SetLimits replaces all of the group's limits.
func (g *Group) SetLimits(l Limits) error {
	if l.MemoryBytes < 0 || l.PIDs < 0 || (l.MilliCPUs != 0 && l.MilliCPUs < 10) {
		return fmt.Errorf("cgroup limits %+v are out of range", l)
	}
	values := [3]int64{int64(l.MilliCPUs) * periodMicros / 1000, l.MemoryBytes, int64(l.PIDs)}
	for i, k := range limitFiles[g.version] {
		value := k.none
		if values[i] > 0 {
			value = strconv.FormatInt(values[i], 10)
		}
		if err := write(g.dirs[k.controller], k.file, value); err != nil {
			return fmt.Errorf("set the %s limit to %s: %w", k.controller, value, err)
		}
	}
	return nil
}

// Limits reads the group's limits back from the kernel.
func (g *Group) Limits() (Limits, error) {
	var values [3]int64
	for i, k := range limitFiles[g.version] {
		text, err := read(g.dirs[k.controller], k.file)
		if err != nil {
			return Limits{}, fmt.Errorf("read the %s limit: %w", k.controller, err)
		}
		if text, _, _ = strings.Cut(text, " "); text == k.none {
			continue
		}
		value, err := strconv.ParseInt(text, 10, 64)
		if err != nil {
			return Limits{}, fmt.Errorf("read the %s limit: %w", k.controller, err)
		}
		if value < 1<<62 { // v1 shows no memory limit as the largest one
			values[i] = value
		}
	}
	return Limits{MilliCPUs: int(values[0] * 1000 / periodMicros), MemoryBytes: values[1], PIDs: int(values[2])}, nil
}
