package bench

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const cgroupRoot = "/sys/fs/cgroup"

// enclosure is a memory cgroup that holds this process, all that it starts, and their page cache.
type enclosure struct {
	v1        bool
	dir, home string // home is where this process came from
}

// enclose must come before Warren starts. It adds to hostd's flags what puts the VMMs inside too.
func (r *run) enclose() (_ *enclosure, err error) {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	e, name := &enclosure{}, fmt.Sprint("warren-bench-", os.Getpid())
	for line := range strings.Lines(string(own)) {
		switch f := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(f) < 3 || e.v1:
		case f[1] == "memory":
			e.v1, e.home = true, filepath.Join(cgroupRoot, "memory", f[2])
		case f[1] == "":
			e.home = filepath.Join(cgroupRoot, f[2])
		}
	}
	// On v1 a relative parent is beneath hostd's own cgroup, and on v2 beneath the root.
	if e.dir = filepath.Join(cgroupRoot, name); e.v1 {
		if _, err := os.Stat(e.home); err != nil { // a container, whose own cgroup is the root of the mount
			e.home = filepath.Join(cgroupRoot, "memory")
		}
		e.dir, r.config.HostFlags["cgroup-parent"] = filepath.Join(e.home, name), name
	} else {
		r.config.HostFlags["cgroup-parent"] = name + "/vms"
		// hostd would do this too, but only after the daemons have taken memory.
		_ = os.WriteFile(filepath.Join(cgroupRoot, "cgroup.subtree_control"), []byte("+memory"), 0)
	}
	daemons := filepath.Join(e.dir, "daemons")
	if err = os.MkdirAll(daemons, 0o755); err == nil {
		err = join(daemons)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make a memory cgroup: %w", err), e.remove())
	}
	return e, nil
}

func join(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(os.Getpid())), 0)
}

// remove follows the end of Warren.
func (e *enclosure) remove() error {
	return errors.Join(join(e.home), os.Remove(filepath.Join(e.dir, "daemons")), os.Remove(e.dir))
}

// memoryUse is in MiB. The total also has the kernel's own memory.
type memoryUse struct{ total, anonymous, pageCache, swap float64 }

func (e *enclosure) read() (use memoryUse, err error) {
	usage, stats := "memory.current", map[string]*float64{"anon": &use.anonymous, "file": &use.pageCache}
	if e.v1 {
		usage, stats = "memory.usage_in_bytes", map[string]*float64{"total_rss": &use.anonymous, "total_cache": &use.pageCache, "total_swap": &use.swap}
	}
	mib := func(text string) float64 {
		n, _ := strconv.ParseFloat(strings.TrimSpace(text), 64) // the kernel wrote it
		return n / (1 << 20)
	}
	total, noTotal := os.ReadFile(filepath.Join(e.dir, usage))
	stat, noStat := os.ReadFile(filepath.Join(e.dir, "memory.stat"))
	swap, _ := os.ReadFile(filepath.Join(e.dir, "memory.swap.current")) // only on v2, and with swap
	use.total, use.swap = mib(string(total)), mib(string(swap))
	for line := range strings.Lines(string(stat)) {
		if name, value, _ := strings.Cut(line, " "); stats[name] != nil {
			*stats[name] = mib(value)
		}
	}
	return use, errors.Join(noTotal, noStat)
}
