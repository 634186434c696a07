package hostcheck

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

func kernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

func checkKernel(release string) Result {
	const upgrade = "upgrade to Linux 6.1 or later"
	switch v, _ := findVersion(release); {
	case v.before(version{5, 10}):
		return Result{"kernel", Fail, "Linux " + release + " is older than Firecracker's minimum, 5.10", upgrade}
	case v.before(version{6, 1}):
		return Result{"kernel", Warn, "Linux " + release + " is older than any that Warren is tested on", upgrade}
	}
	return Result{"kernel", OK, "Linux " + release, ""}
}

// checkDevice opens a module's device, since the node can exist without its driver.
func checkDevice(module, path string) Result {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return Result{module, Fail, err.Error(), fmt.Sprintf("sudo modprobe %s; in a container, pass %s in", module, path)}
	}
	_ = f.Close()
	return Result{module, OK, path + " opens", ""}
}

// checkCgroups looks in a mount table for the controllers that limit a sandbox.
func checkCgroups(mountTable string) Result {
	const fix = "mount cgroups writable with the cpu, memory and pids controllers; some kernels need cgroup_enable=memory"
	table, err := os.ReadFile(mountTable)
	if err != nil {
		return Result{"cgroups", Fail, err.Error(), fix}
	}
	controllers := map[string][]string{} // by version
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) < 4 {
			continue
		}
		dir, kind, options := fields[1], fields[2], strings.Split(fields[3], ",")
		switch {
		case slices.Contains(options, "ro"):
		case kind == "cgroup":
			controllers["v1"] = append(controllers["v1"], options...)
		case kind == "cgroup2":
			list, _ := os.ReadFile(filepath.Join(dir, "cgroup.controllers"))
			controllers["v2"] = append(controllers["v2"], strings.Fields(string(list))...)
		}
	}
	for _, v := range []string{"v2", "v1"} {
		if has := controllers[v]; slices.Contains(has, "cpu") && slices.Contains(has, "memory") && slices.Contains(has, "pids") {
			return Result{"cgroups", OK, v + ", with the cpu, memory and pids controllers", ""}
		}
	}
	return Result{"cgroups", Fail, "no writable hierarchy offers cpu, memory and pids", fix}
}

// checkNamespaces looks for a container that would take the VMMs with it. The kernel gives its first
// namespaces fixed inode numbers.
func checkNamespaces(dir string) Result {
	for _, first := range [][2]string{{"pid", "4026531836"}, {"cgroup", "4026531835"}} {
		if link, err := os.Readlink(filepath.Join(dir, first[0])); err == nil && link != first[0]+":["+first[1]+"]" {
			return Result{"namespaces", Warn, "the " + first[0] + " namespace is not the machine's, so sandboxes may end with this container",
				"run hostd in the machine's PID and cgroup namespaces, as examples/docker and examples/kubernetes do"}
		}
	}
	return Result{"namespaces", OK, "sandboxes can outlive hostd", ""}
}

// checkDiskSpace measures the file system that holds dir, or will once it is made.
func checkDiskSpace(dir string) Result {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	for errors.Is(err, fs.ErrNotExist) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
		err = unix.Statfs(dir, &stat)
	}
	if err != nil {
		return Result{"disk space", Warn, fmt.Sprintf("%s: %v", dir, err), "choose another directory with --assets-dir"}
	}
	return judgeDiskSpace(dir, float64(stat.Bavail)*float64(stat.Bsize)/(1<<30))
}

func judgeDiskSpace(dir string, freeGiB float64) Result {
	const fix = "free some space: setup needs 1 GiB, and captures and sandboxes' disks need more"
	detail := fmt.Sprintf("%.1f GiB free in %s", freeGiB, dir)
	switch {
	case freeGiB < 1:
		return Result{"disk space", Fail, detail, fix}
	case freeGiB < 10:
		return Result{"disk space", Warn, detail, fix}
	}
	return Result{"disk space", OK, detail, ""}
}
