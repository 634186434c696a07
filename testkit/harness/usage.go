package harness

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

// Process is one of an instance's processes.
type Process struct {
	PID  int
	Name string
	// Cgroups are its directories beneath the instance's parent: none for a daemon, and one for
	// each hierarchy for a VMM.
	Cgroups []string
}

// instanceVariable is put in the environment of an instance's daemons, so that they can be found.
func instanceVariable(dir string) string { return "WARREN_TEST_INSTANCE=" + dir }

// Processes lists the instance's daemons and VMMs.
func (d *Dev) Processes() []Process { return processes(d.dir, d.CgroupParent) }

func processes(instanceDir, cgroupParent string) []Process {
	member := map[string][]string{}
	for _, dir := range testnet.Cgroups(cgroupParent) {
		procs, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		for pid := range strings.FieldsSeq(string(procs)) {
			member[pid] = append(member[pid], dir)
		}
	}
	var found []Process
	entries, _ := os.ReadDir("/proc")
	for _, e := range entries {
		pid, err := strconv.Atoi(e.Name())
		if err != nil {
			continue
		}
		if member[e.Name()] != nil || slices.Contains(strings.Split(procFile(pid, "environ"), "\x00"), instanceVariable(instanceDir)) {
			found = append(found, Process{PID: pid, Name: strings.TrimSpace(procFile(pid, "comm")), Cgroups: member[e.Name()]})
		}
	}
	return found
}

// procFile returns a file in /proc/PID, or "" if the process has ended.
func procFile(pid int, name string) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(data)
}

func mounts(dir string) []string {
	var found []string
	for line := range strings.Lines(procFile(os.Getpid(), "mountinfo")) {
		if f := strings.Fields(line); len(f) > 4 && strings.HasPrefix(f[4], dir+"/") {
			found = append(found, f[4])
		}
	}
	return found
}

// removeLeaks removes what a stopped instance left behind, so that it cannot disturb later tests, and returns it as an error.
func (d *Dev) removeLeaks() error {
	var errs []error
	for _, p := range d.Processes() {
		errs = append(errs, fmt.Errorf("warren dev left process %d, %s", p.PID, p.Name))
		_ = syscall.Kill(p.PID, syscall.SIGKILL)
	}
	for _, path := range slices.Backward(mounts(d.dir)) {
		errs = append(errs, fmt.Errorf("warren dev left the mount %s", path))
		_ = syscall.Unmount(path, syscall.MNT_DETACH)
	}
	for _, dir := range testnet.Cgroups(d.CgroupParent) {
		errs = append(errs, fmt.Errorf("warren dev left the cgroup %s", dir))
	}
	return errors.Join(errs...)
}

// Usage counts what an instance holds of the machine, by kind.
type Usage map[string]int

// Usage counts processes, mounts, network namespaces, veths, cgroups and each daemon's descriptors.
// Veths are counted for all running instances together.
func (d *Dev) Usage(t testing.TB) Usage {
	t.Helper()
	processes := d.Processes()
	u := Usage{"processes": len(processes), "mounts": len(mounts(d.dir)), "cgroups": len(testnet.Cgroups(d.CgroupParent)), "veths": 0}
	namespaces := map[string]bool{}
	for _, p := range processes {
		links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.PID))
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/ns/net", p.PID))
		for _, link := range append(links, threads...) {
			if target, _ := os.Readlink(link); strings.HasPrefix(target, "net:[") {
				namespaces[target] = true
			}
		}
	}
	u["namespaces"] = len(namespaces)
	for _, child := range []Child{Server, Hostd, Volumes} {
		fds, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", d.PID(t, child)))
		ensure.NoError(t, err)
		u[string(child)+" descriptors"] = len(fds)
	}
	links, err := net.Interfaces()
	ensure.NoError(t, err)
	for _, l := range links {
		if strings.HasPrefix(l.Name, "warren-") {
			u["veths"]++
		}
	}
	return u
}

// Within returns an error that names each count above the baseline's.
func (u Usage) Within(baseline Usage) error {
	var errs []error
	for kind, count := range u {
		// The leader asks for activity every few seconds. If that falls into another call, it leaves one more idle connection.
		spare := 0
		if kind == string(Server)+" descriptors" || kind == string(Hostd)+" descriptors" {
			spare = 1
		}
		if count > baseline[kind]+spare {
			errs = append(errs, fmt.Errorf("%d %s, against a baseline of %d", count, kind, baseline[kind]))
		}
	}
	return errors.Join(errs...)
}
