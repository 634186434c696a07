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

// memoryCgroup is a memory cgroup that holds this process, all that it starts, and their page cache.
type memoryCgroup struct {
	v1        bool
	dir, home string // home is the cgroup that this process was in before
}

// enterCgroup moves this process into a new memory cgroup, and sets hostd's flags so that the VMMs
// are in it too. Call it before Warren starts.
func (r *run) enterCgroup() (_ *memoryCgroup, err error) {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	cg, name := &memoryCgroup{}, fmt.Sprint("warren-bench-", os.Getpid())
	for line := range strings.Lines(string(own)) {
		switch f := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(f) < 3 || cg.v1:
		case f[1] == "memory":
			cg.v1, cg.home = true, filepath.Join(cgroupRoot, "memory", f[2])
		case f[1] == "":
			cg.home = filepath.Join(cgroupRoot, f[2])
		}
	}
	// On v1 a relative parent is beneath hostd's own cgroup, and on v2 beneath the root.
	if cg.dir = filepath.Join(cgroupRoot, name); cg.v1 {
		if _, err := os.Stat(cg.home); err != nil { // a container, whose own cgroup is the root of the mount
			cg.home = filepath.Join(cgroupRoot, "memory")
		}
		cg.dir, r.config.HostFlags["cgroup-parent"] = filepath.Join(cg.home, name), name
	} else {
		r.config.HostFlags["cgroup-parent"] = name + "/vms"
		// hostd would do this too, but only after the daemons have taken memory.
		_ = os.WriteFile(filepath.Join(cgroupRoot, "cgroup.subtree_control"), []byte("+memory"), 0)
	}
	daemons := filepath.Join(cg.dir, "daemons")
	if err = os.MkdirAll(daemons, 0o755); err == nil {
		err = join(daemons)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make a memory cgroup: %w", err), cg.remove())
	}
	return cg, nil
}

func join(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(os.Getpid())), 0)
}

// remove moves this process back and deletes the cgroup. Warren must have stopped.
func (cg *memoryCgroup) remove() error {
	return errors.Join(join(cg.home), os.Remove(filepath.Join(cg.dir, "daemons")), os.Remove(cg.dir))
}

// memoryUse is in MiB. The total also has the kernel's own memory.
type memoryUse struct{ total, anonymous, pageCache, swap float64 }

func (cg *memoryCgroup) read() (use memoryUse, err error) {
	usage, stats := "memory.current", map[string]*float64{"anon": &use.anonymous, "file": &use.pageCache}
	if cg.v1 {
		usage, stats = "memory.usage_in_bytes", map[string]*float64{"total_rss": &use.anonymous, "total_cache": &use.pageCache, "total_swap": &use.swap}
	}
	mib := func(text string) float64 {
		n, _ := strconv.ParseFloat(strings.TrimSpace(text), 64) // the kernel wrote it
		return n / (1 << 20)
	}
	total, noTotal := os.ReadFile(filepath.Join(cg.dir, usage))
	stat, noStat := os.ReadFile(filepath.Join(cg.dir, "memory.stat"))
	swap, _ := os.ReadFile(filepath.Join(cg.dir, "memory.swap.current")) // only on v2, and with swap
	use.total, use.swap = mib(string(total)), mib(string(swap))
	for line := range strings.Lines(string(stat)) {
		if name, value, _ := strings.Cut(line, " "); stats[name] != nil {
			*stats[name] = mib(value)
		}
	}
	return use, errors.Join(noTotal, noStat)
}
