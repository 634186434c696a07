// Package cgroup limits the CPU, memory and processes of sandboxes, on cgroup v1 and v2.
package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// controllers are the ones that Limits needs.
var controllers = []string{"cpu", "memory", "pids"}

// node is one cgroup: a directory for each controller. On v2 they are all the same.
type node struct {
	version int
	dirs    map[string]string
}

// distinct lists each directory once.
func (n node) distinct() []string {
	var dirs []string
	for _, c := range controllers {
		if !slices.Contains(dirs, n.dirs[c]) {
			dirs = append(dirs, n.dirs[c])
		}
	}
	return dirs
}

func (n node) child(path string) node {
	c := node{version: n.version, dirs: map[string]string{}}
	for controller, dir := range n.dirs {
		c.dirs[controller] = filepath.Join(dir, path)
	}
	return c
}

// Parent is the cgroup that holds the sandboxes' groups.
type Parent struct {
	node
	base node   // exists already
	path string // from base
}

// Open creates or opens a parent. An absolute path starts at the root of the hierarchy. On v1 a
// relative one starts at the caller's own cgroup, so that limits on the caller bind its sandboxes
// too. On v2, where a cgroup with processes cannot have limited children, it starts at the root.
// The default is "warren".
func Open(parent string) (*Parent, error) {
	if parent == "" {
		parent = "warren"
	}
	path := strings.TrimLeft(parent, "/")
	if !filepath.IsLocal(path) || filepath.Clean(path) == "." {
		return nil, fmt.Errorf("cgroup parent %q: want a path such as warren or /warren", parent)
	}
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return nil, fmt.Errorf("find the cgroup hierarchy: %w", err)
	}
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, fmt.Errorf("find this process's cgroup: %w", err)
	}
	base, err := locate(string(mounts), string(own), !filepath.IsAbs(parent))
	if err != nil {
		return nil, err
	}
	p := &Parent{node: base.child(path), base: base, path: filepath.Clean(path)}
	if err := p.create(); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Parent) create() error {
	for _, dir := range p.distinct() {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return fmt.Errorf("create the parent cgroup: %w", err)
		}
	}
	if p.version == 1 {
		return nil
	}
	dir := p.base.dirs["cpu"]
	for _, step := range strings.Split("./"+p.path, "/") {
		dir = filepath.Join(dir, step)
		if err := enableControllers(dir); err != nil {
			return err
		}
	}
	return nil
}

func enableControllers(dir string) error {
	enabled, err := read(dir, "cgroup.subtree_control")
	if err != nil {
		return err
	}
	for _, c := range controllers {
		if slices.Contains(strings.Fields(enabled), c) {
			continue
		}
		switch err := write(dir, "cgroup.subtree_control", "+"+c); {
		case errors.Is(err, unix.EBUSY):
			return fmt.Errorf("cgroup %s has processes, so its children cannot have limits: choose another --cgroup-parent", dir)
		case err != nil:
			return fmt.Errorf("enable the %s controller: %w", c, err)
		}
	}
	return nil
}

// Group creates or opens the group with the given name.
func (p *Parent) Group(name string) (*Group, error) {
	if !filepath.IsLocal(name) || name == "." || strings.ContainsAny(name, "/\n") {
		return nil, fmt.Errorf("%q cannot name a cgroup", name)
	}
	g := &Group{p.child(name)}
	for _, dir := range g.distinct() {
		err := unix.Mkdir(dir, 0o755)
		if errors.Is(err, unix.ENOENT) {
			// Another hostd shares the parent, and removed it while it was empty.
			if err = p.create(); err == nil {
				err = unix.Mkdir(dir, 0o755)
			}
		}
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return nil, fmt.Errorf("create cgroup %s: %w", dir, err)
		}
	}
	return g, nil
}

// Remove removes the parent if it is empty. One that is in use stays, without an error.
func (p *Parent) Remove() error {
	for _, dir := range p.distinct() {
		if err := unix.Rmdir(dir); err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("remove cgroup %s: %w", dir, err)
		}
	}
	return nil
}

func read(dir, file string) (string, error) {
	data, err := os.ReadFile(filepath.Join(dir, file))
	return strings.TrimSpace(string(data)), err
}

func write(dir, file, value string) error {
	f, err := os.OpenFile(filepath.Join(dir, file), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}
