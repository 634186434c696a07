package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Memory describes a parent's memory, in bytes. What the kernel can reclaim does not count as used.
type Memory struct {
	Used int64
	// Limit is the lowest of the parent and the cgroups above it, and Available the least that is
	// left under any of them. Both are math.MaxInt64 if none has a limit.
	Limit, Available int64
}

var memoryFiles = map[int]struct {
	usage, limit string
	reclaimable  []string // in memory.stat
}{
	1: {"memory.usage_in_bytes", "memory.limit_in_bytes", []string{"total_active_file", "total_inactive_file"}},
	2: {"memory.current", "memory.max", []string{"active_file", "inactive_file", "slab_reclaimable"}},
}

// Memory reads the parent's memory. One that another hostd has removed uses none.
func (p *Parent) Memory() (Memory, error) {
	m, own := Memory{Limit: math.MaxInt64, Available: math.MaxInt64}, p.dirs["memory"]
	for dir := own; dir != "/"; dir = filepath.Dir(dir) {
		text, _ := read(dir, memoryFiles[p.version].limit) // absent at the root and beyond
		limit, err := strconv.ParseInt(text, 10, 64)
		limited := err == nil && limit < 1<<62
		if !limited && dir != own {
			continue
		}
		used, err := p.used(dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return m, fmt.Errorf("read the memory of cgroup %s: %w", dir, err)
		}
		if dir == own {
			m.Used = used
		}
		if limited {
			m.Limit, m.Available = min(m.Limit, limit), min(m.Available, limit-used)
		}
	}
	return m, nil
}

func (p *Parent) used(dir string) (int64, error) {
	files := memoryFiles[p.version]
	stat, err := read(dir, "memory.stat")
	if err != nil {
		return 0, err
	}
	text, err := read(dir, files.usage)
	if err != nil {
		return 0, err
	}
	used, err := strconv.ParseInt(text, 10, 64)
	for line := range strings.SplitSeq(stat, "\n") {
		if name, value, _ := strings.Cut(line, " "); slices.Contains(files.reclaimable, name) {
			n, _ := strconv.ParseInt(value, 10, 64) // the kernel wrote it
			used -= n
		}
	}
	return max(used, 0), err
}

// ThrottleAt makes the kernel reclaim from the parent's processes, and then slow them down, when
// they have more than that many bytes. It never kills for this. Version 1 has no such limit, and
// there it does nothing.
func (p *Parent) ThrottleAt(bytes int64) error {
	if p.version == 1 {
		return nil
	}
	if err := write(p.dirs["memory"], "memory.high", strconv.FormatInt(bytes, 10)); err != nil {
		return fmt.Errorf("set the sandboxes' memory.high: %w", err)
	}
	return nil
}
