package cgroup

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// removeTimeout bounds the wait for killed processes, which can be stuck in the kernel.
const removeTimeout = 30 * time.Second

// Group holds one sandbox's processes.
type Group struct{ node }

// Enter makes the next process that the calling thread starts with attr begin in the group. The thread must be locked, and
// be thrown away afterwards. Call done after the start.
//
// Moving a process later would take a lock that the whole machine shares, and on which KVM waits when it creates any other
// VM.
func (g *Group) Enter(attr *syscall.SysProcAttr) (done func(), err error) {
	if g.version == 2 {
		dir, err := os.Open(g.dirs["cpu"])
		if err != nil {
			return nil, fmt.Errorf("enter a cgroup: %w", err)
		}
		attr.UseCgroupFD, attr.CgroupFD = true, int(dir.Fd())
		return func() { _ = dir.Close() }, nil
	}
	// On v1 a thread can move by itself, without that lock, and its children inherit its groups.
	for _, dir := range g.distinct() {
		if err := write(dir, "tasks", "0"); err != nil {
			return nil, fmt.Errorf("enter a cgroup: %w", err)
		}
	}
	return func() {}, nil
}

// PIDs lists the group's processes in ascending order. A removed group has none.
func (g *Group) PIDs() ([]int, error) {
	var pids []int
	for _, dir := range g.distinct() {
		text, err := read(dir, "cgroup.procs")
		if err != nil && !errors.Is(err, os.ErrNotExist) && !errors.Is(err, unix.ENODEV) {
			return nil, fmt.Errorf("list a cgroup's processes: %w", err)
		}
		for field := range strings.FieldsSeq(text) {
			// A process of another PID namespace shows as 0, and this one until a thread that called Enter has ended.
			if pid, err := strconv.Atoi(field); err == nil && pid > 0 && pid != os.Getpid() {
				pids = append(pids, pid)
			}
		}
	}
	slices.Sort(pids)
	return slices.Compact(pids), nil
}

// OOMKills counts the group's processes that the kernel killed for lack of memory. It is 0 if the
// count cannot be read.
func (g *Group) OOMKills() int {
	file := "memory.events"
	if g.version == 1 {
		file = "memory.oom_control"
	}
	text, _ := read(g.dirs["memory"], file)
	for line := range strings.SplitSeq(text, "\n") {
		if value, ok := strings.CutPrefix(line, "oom_kill "); ok {
			count, _ := strconv.Atoi(value)
			return count
		}
	}
	return 0
}

// Remove kills what is left in the group, waits for it to end, and removes the group. Removing a
// group that is gone succeeds.
func (g *Group) Remove() error {
	deadline := time.Now().Add(removeTimeout)
	for _, dir := range g.distinct() {
		// Cgroup v1 cannot announce that a group is empty.
		for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
			err := unix.Rmdir(dir)
			if err == nil || errors.Is(err, unix.ENOENT) {
				break
			}
			if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
				return fmt.Errorf("remove cgroup %s: %w", dir, err)
			}
			if err := g.kill(); err != nil {
				return err
			}
			time.Sleep(pause)
		}
	}
	return nil
}

func (g *Group) kill() error {
	if g.version == 2 && write(g.dirs["pids"], "cgroup.kill", "1") == nil {
		return nil
	}
	listed, err := g.PIDs()
	if err != nil {
		return err
	}
	// A listed process may have ended, and its PID been reused. So take a handle on each first, and signal it only if its
	// PID is still in the group.
	handles := map[int]*os.Process{}
	for _, pid := range listed {
		if p, err := os.FindProcess(pid); err == nil {
			handles[pid] = p
		}
	}
	listed, err = g.PIDs()
	for pid, p := range handles {
		if slices.Contains(listed, pid) {
			_ = p.Kill()
		}
		_ = p.Release()
	}
	return err
}
