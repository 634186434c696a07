package cgroup

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// locate finds the root of the hierarchy, given the caller's mountinfo and cgroup files. With
// beneathOwn, on v1, it finds the caller's own cgroup instead.
func locate(mountinfo, own string, beneathOwn bool) (node, error) {
	v1 := node{version: 1, dirs: map[string]string{}}
	var unified string
	for line := range strings.Lines(mountinfo) {
		before, after, _ := strings.Cut(line, " - ")
		mount, fs := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(fs) < 3 {
			continue
		}
		root, dir := mount[3], mount[4]
		if fs[0] == "cgroup2" && unified == "" {
			unified = dir
		}
		for _, c := range controllers {
			if fs[0] != "cgroup" || v1.dirs[c] != "" || !slices.Contains(strings.Split(fs[2], ","), c) {
				continue
			}
			v1.dirs[c] = dir
			if beneathOwn {
				// A container sees only the part of the hierarchy from root down.
				path, err := filepath.Rel(root, ownPath(own, c))
				if err != nil || !filepath.IsLocal(path) {
					return node{}, fmt.Errorf("this process's %s cgroup is not under %s: give an absolute --cgroup-parent", c, dir)
				}
				v1.dirs[c] = filepath.Join(dir, path)
			}
		}
	}
	if len(v1.dirs) == 0 {
		if unified == "" {
			return node{}, errors.New("no cgroup file system is mounted: mount -t cgroup2 none /sys/fs/cgroup")
		}
		return node{version: 2, dirs: map[string]string{"cpu": unified, "memory": unified, "pids": unified}}, nil
	}
	for _, c := range controllers {
		if v1.dirs[c] == "" {
			return node{}, fmt.Errorf("cgroup v1 is in use, but its %s controller is not mounted", c)
		}
	}
	return v1, nil
}

func ownPath(own, controller string) string {
	for line := range strings.Lines(own) {
		if f := strings.SplitN(strings.TrimSpace(line), ":", 3); len(f) == 3 && slices.Contains(strings.Split(f[1], ","), controller) {
			return f[2]
		}
	}
	return "/"
}
