package process

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// systemd moves processes out of a command's cgroup: pam_systemd has that done for su, runuser and sudo, and so does
// systemd-run --scope. To find them, each command gets a time namespace, which its descendants keep wherever they go. Its
// clocks have no offsets, so it changes nothing else, and the clone that starts the command also makes it.

// sessionsCgroup holds the login sessions. It lies beside the commands' cgroup.
const sessionsCgroup = "user.slice"

// movedProcesses keeps track of the commands' processes that systemd has moved. A nil one knows of none.
type movedProcesses struct {
	// ownNamespace is the agent's time namespace, or empty if commands cannot have their own.
	ownNamespace string
	// commandsLine is how /proc/PID/cgroup names a cgroup of a command, up to its number.
	commandsLine string
	sessionsDir  string

	memoryKills, refusedForks sessionCounter
}

func newMovedProcesses(commandsDir string) *movedProcesses {
	sessions := filepath.Join(filepath.Dir(commandsDir), sessionsCgroup)
	m := &movedProcesses{
		commandsLine: "/" + filepath.Base(commandsDir) + "/",
		sessionsDir:  sessions,
		memoryKills:  sessionCounter{path: sessions + "/memory.events", name: "oom_kill", fd: -1},
		refusedForks: sessionCounter{path: sessions + "/pids.events", name: "max", fd: -1},
	}
	var kernel unix.Utsname
	var major, minor int
	_ = unix.Uname(&kernel) // cannot fail
	// Before Linux 6.2, a child that borrows its parent's memory, as Go's do, cannot safely get a time namespace.
	if _, err := fmt.Sscanf(unix.ByteSliceToString(kernel.Release[:]), "%d.%d", &major, &minor); err == nil && (major > 6 || major == 6 && minor >= 2) {
		m.ownNamespace = timeNamespace(os.Getpid())
	}
	return m
}

// timeNamespace is empty for a process that has ended, and under a kernel without time namespaces.
func timeNamespace(pid int) string {
	name, _ := os.Readlink(procPath(pid, "ns/time"))
	return name
}

func cgroupsOf(pid int) string {
	text, _ := os.ReadFile(procPath(pid, "cgroup")) // the process may have gone
	return string(text)
}

// cloneFlags returns those with which a command starts.
func (m *movedProcesses) cloneFlags() uintptr {
	if m == nil || m.ownNamespace == "" {
		return 0
	}
	return syscall.CLONE_NEWTIME
}

// killDescendants calls killCommand, and then kills the moved processes of the command, whose own process must still run.
// In the other order, a script would go on after its su.
func (m *movedProcesses) killDescendants(command int, killCommand func()) {
	if m.cloneFlags() == 0 {
		killCommand()
		return
	}
	// While it is open, no new namespace can get its name.
	held, err := os.Open(procPath(command, "ns/time"))
	self, ok := describeProcess(command)
	if killCommand(); err != nil {
		return
	}
	defer held.Close()
	namespace, err := os.Readlink(fmt.Sprint("/proc/self/fd/", held.Fd()))
	if err != nil || !ok || namespace == m.ownNamespace {
		return
	}
	members := func() []int {
		return slices.DeleteFunc(allPIDs(), func(pid int) bool { return timeNamespace(pid) != namespace })
	}
	// The command can have joined the namespace of others, as nsenter does. They are older than it then.
	for _, pid := range members() {
		if p, ok := describeProcess(pid); ok && p.started < self.started {
			return
		}
	}
	killListed(func() []int {
		// What is in a command's cgroup has been killed already, or is another's that has joined this namespace.
		return slices.DeleteFunc(members(), func(pid int) bool { return strings.Contains(cgroupsOf(pid), m.commandsLine) })
	})
}

// killSessions kills what any command has left in a login session.
func (m *movedProcesses) killSessions() {
	if m.cloneFlags() == 0 {
		return
	}
	killListed(func() (pids []int) {
		_ = filepath.WalkDir(m.sessionsDir, func(path string, _ fs.DirEntry, _ error) error { // sessions come and go
			if filepath.Base(path) != "cgroup.procs" {
				return nil
			}
			list, _ := os.ReadFile(path)
			for field := range strings.FieldsSeq(string(list)) {
				if pid, err := strconv.Atoi(field); err == nil && pid > 1 && timeNamespace(pid) != m.ownNamespace {
					pids = append(pids, pid)
				}
			}
			return nil
		})
		return pids
	})
}

// killListed lists again until it finds no new process, since one can fork just before it is killed.
func killListed(list func() []int) {
	killed := map[int]bool{}
	for known, deadline := -1, time.Now().Add(deathTimeout); len(killed) > known && time.Now().Before(deadline); {
		known = len(killed)
		for _, pid := range list() {
			killed[pid] = true
			_ = unix.Kill(pid, unix.SIGKILL) // it may have gone
		}
	}
}

// sessionCounter is a line in an events file of sessionsCgroup, which systemd can make and remove at any time.
type sessionCounter struct {
	path, name string

	mu sync.Mutex
	fd int // -1 while the file is not open
}

func (c *sessionCounter) read() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	count, ok := counter(c.fd, c.name)
	if !ok {
		closeAll(c.fd)
		c.fd, _ = unix.Open(c.path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		count, _ = counter(c.fd, c.name)
	}
	return count
}

// shortages counts those of the commands and of the login sessions.
func (s *Service) shortages() shortages {
	counts := s.cgroups.shortages()
	if m := s.moved; m != nil {
		counts.memoryKills += m.memoryKills.read()
		counts.refusedForks += m.refusedForks.read()
	}
	return counts
}

func (m *movedProcesses) close() {
	if m != nil {
		closeAll(m.memoryKills.fd, m.refusedForks.fd)
	}
}
