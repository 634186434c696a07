package process

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// listed is a process as /proc describes it.
type listed struct {
	pid, parent, group int
	name               string
	// started is in clock ticks since the boot.
	started int
}

func procPath(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

// allPIDs returns nothing if root in the guest has unmounted /proc.
func allPIDs() (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, e := range entries {
		if pid, err := strconv.Atoi(e.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// describeProcess reports false if the process has gone.
func describeProcess(pid int) (listed, bool) {
	// The indexes of fields after the name, which is in parentheses and can hold any character.
	const parent, group, started = 1, 2, 19
	text, _ := os.ReadFile(procPath(pid, "stat"))
	_, stat, _ := strings.Cut(string(text), "(")
	end := strings.LastIndexByte(stat, ')')
	fields := strings.Fields(stat[end+1:])
	if end < 0 || len(fields) <= started {
		return listed{}, false
	}
	number := func(i int) int {
		n, _ := strconv.Atoi(fields[i]) // the kernel wrote it
		return n
	}
	return listed{pid: pid, parent: number(parent), group: number(group), name: stat[:end], started: number(started)}, true
}

// userSwitchers run a program in a process group of its own, and pass on to it the signals that they can catch.
var userSwitchers = []string{"su", "runuser", "sudo"}

// foregroundGroups returns a process group, and those in which its userSwitchers run programs.
func foregroundGroups(first int) []int {
	byPID := map[int]listed{}
	for _, pid := range allPIDs() {
		if p, ok := describeProcess(pid); ok {
			byPID[pid] = p
		}
	}
	groups := []int{first}
	for i := 0; i < len(groups); i++ {
		for _, p := range byPID {
			parent := byPID[p.parent]
			if parent.group == groups[i] && slices.Contains(userSwitchers, parent.name) && p.group > 1 && !slices.Contains(groups, p.group) {
				groups = append(groups, p.group)
			}
		}
	}
	return groups
}
