package process

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const maxSpareCgroups = 8

// deathTimeout bounds the wait for killed processes, which can be stuck in the kernel.
const deathTimeout = 2 * time.Second

// cgroups gives each command a cgroup, which its children cannot leave by forking or starting a session. The groups have no
// controllers, which makes them cheap: the limits are on their parent. With a nil *cgroups, commands get none.
type cgroups struct {
	dir                     string
	memoryEvents, pidEvents int // -1 without the controller

	mu        sync.Mutex
	made      int
	killed    int // the cgroups with numbers up to this one have been killed
	spare     []*cgroup
	lingering []string // still in use by what an ended command left running
	sweepAt   int
}

type cgroup struct {
	number     int
	path       string
	fd, events int
}

func openCgroups(dir string) (*cgroups, error) {
	if dir == "" {
		return nil, nil // a nil *cgroups works
	}
	c := &cgroups{dir: dir}
	c.memoryEvents, _ = unix.Open(filepath.Join(dir, "memory.events"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	c.pidEvents, _ = unix.Open(filepath.Join(dir, "pids.events"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	first, err := c.take() // made now, so that the first command finds it in the capture
	if err != nil {
		return nil, err
	}
	c.spare = append(c.spare, first)
	return c, nil
}

func (c *cgroups) take() (*cgroup, error) {
	if c == nil {
		return nil, nil // the command runs without one
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if n := len(c.spare) - 1; n >= 0 {
		g := c.spare[n]
		c.spare = c.spare[:n]
		return g, nil
	}
	c.made++
	g := &cgroup{number: c.made, path: filepath.Join(c.dir, strconv.Itoa(c.made))}
	err := os.MkdirAll(g.path, 0o755)
	if err != nil {
		return nil, fmt.Errorf("make the command's cgroup: %w", err)
	}
	if g.fd, err = unix.Open(g.path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
		return nil, fmt.Errorf("open the command's cgroup: %w", err)
	}
	if g.events, err = unix.Openat(g.fd, "cgroup.events", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
		closeAll(g.fd)
		return nil, fmt.Errorf("open the events of the command's cgroup: %w", err)
	}
	return g, nil
}

// release takes a cgroup back. It is used again only if it is empty and reusable is set.
func (c *cgroups) release(g *cgroup, reusable bool) {
	if g == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if populated, ok := counter(g.events, "populated"); ok && populated == 0 && reusable && g.number > c.killed && len(c.spare) < maxSpareCgroups {
		c.spare = append(c.spare, g)
		return
	}
	closeAll(g.fd, g.events)
	c.lingering = append(c.lingering, g.path)
	if len(c.lingering) >= c.sweepAt {
		c.lingering = slices.DeleteFunc(c.lingering, func(path string) bool { return !errors.Is(unix.Rmdir(path), unix.EBUSY) })
		c.sweepAt = 2 * len(c.lingering)
	}
}

func (c *cgroups) close() {
	if c == nil {
		return
	}
	for _, g := range c.spare {
		c.release(g, false)
	}
	closeAll(c.memoryEvents, c.pidEvents)
}

// killAll kills the processes of all commands, also of ended ones, and waits until they have gone.
func (c *cgroups) killAll() {
	if c == nil {
		return
	}
	events, err := unix.Open(filepath.Join(c.dir, "cgroup.events"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		events = -1
	}
	defer closeAll(events)
	empty := func() bool {
		populated, ok := counter(events, "populated")
		return ok && populated == 0
	}
	if empty() {
		return
	}
	c.mu.Lock()
	for _, g := range c.spare {
		closeAll(g.fd, g.events)
		c.lingering = append(c.lingering, g.path)
	}
	c.spare, c.killed = nil, c.made
	entries, _ := os.ReadDir(c.dir) // root in the guest can have removed it
	for _, e := range entries {
		if e.IsDir() {
			(&cgroup{path: filepath.Join(c.dir, e.Name())}).kill()
		}
	}
	c.mu.Unlock()
	for deadline := time.Now().Add(deathTimeout); !empty() && time.Now().Before(deadline); {
		// The kernel reports a change of the file as urgent data.
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(events), Events: unix.POLLPRI}}, int(time.Until(deadline).Milliseconds())+1)
	}
}

// kill ends every process in the cgroup.
func (g *cgroup) kill() {
	if g == nil || os.WriteFile(filepath.Join(g.path, "cgroup.kill"), []byte("1"), 0o200) == nil {
		return
	}
	// Kernels before 5.14 have no cgroup.kill. Frozen processes cannot fork, and can be killed.
	_ = os.WriteFile(filepath.Join(g.path, "cgroup.freeze"), []byte("1"), 0o200)
	pids, _ := os.ReadFile(filepath.Join(g.path, "cgroup.procs"))
	for field := range strings.FieldsSeq(string(pids)) {
		if pid, err := strconv.Atoi(field); err == nil && pid > 1 {
			_ = unix.Kill(pid, unix.SIGKILL) // it may have gone
		}
	}
}

// shortages counts the times that the commands, together, have run out of something.
type shortages struct{ memoryKills, refusedForks int64 }

func (c *cgroups) shortages() (s shortages) {
	if c != nil {
		s.memoryKills, _ = counter(c.memoryEvents, "oom_kill")
		s.refusedForks, _ = counter(c.pidEvents, "max")
	}
	return s
}

// counter reads one line of a cgroup's events file.
func counter(fd int, name string) (int64, bool) {
	var buf [512]byte
	n, err := unix.Pread(fd, buf[:], 0)
	if err != nil {
		return 0, false
	}
	for line := range bytes.Lines(buf[:n]) {
		if key, value, _ := bytes.Cut(bytes.TrimSpace(line), []byte(" ")); string(key) == name {
			count, err := strconv.ParseInt(string(value), 10, 64)
			return count, err == nil
		}
	}
	return 0, false
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd) // nothing buffered can be lost
		}
	}
}
