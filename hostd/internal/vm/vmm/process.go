package vmm

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/machine/nsexec"
)

// Files in a jail's directory through which a restarted hostd finds the VMM.
const (
	pidFile     = "pid"
	consoleFile = "console"
)

// exitGrace is how long a VMM that has closed its sockets may take to finish exiting.
const exitGrace = time.Second

// Process is a VMM's process. It is held by a pidfd, so a reused PID is never signalled.
type Process struct {
	PID     int
	Console *Console

	pidfd, fifo *os.File
	done        chan struct{}
	status      string // valid after done
	fault       atomic.Pointer[string]
}

// Command says how to launch a VMM.
type Command struct {
	Path string
	Args []string
	// Dir is the working directory, or empty for the root.
	Dir string
	// Files become descriptors 3 and up.
	Files []*os.File
	// Before runs on the thread that forks, which is thrown away afterwards.
	Before func() error
	// Userfault is for a jailer that execs the VMM with no other descriptors. See Process.Userfault.
	Userfault bool
}

// Launch starts a VMM in the jail's network namespace and cgroup, and in a PID namespace and
// session of its own, so that it outlives hostd.
func Launch(jail Jail, c Command) (*Process, error) {
	// The VMM holds both ends of its console, so it gets no SIGPIPE while hostd is away.
	path := filepath.Join(jail.Dir, consoleFile)
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return nil, fmt.Errorf("make the console: %w", err)
	}
	out, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer out.Close()
	nothing, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer nothing.Close()

	// Where huge pages are the host's default, one touched byte would cost 2 MiB, and the kernel would
	// refill what a guest has given back. The setting is this process's, and the VMM inherits it.
	if err := unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0); err != nil {
		return nil, fmt.Errorf("turn off transparent huge pages: %w", err)
	}

	var child *os.Process
	err = nsexec.Do(func() (err error) {
		child, err = start(jail, c, []*os.File{cmp.Or(jail.Input, nothing), out, out})
		return err
	})
	var p *Process
	if err == nil {
		p, err = track(jail, child.Pid)
	}
	if err != nil {
		if child != nil {
			_ = child.Kill()
			_, _ = child.Wait()
		}
		return nil, fmt.Errorf("start %s: %w", c.Path, err)
	}
	_ = child.Release() // p reaps it
	return p, nil
}

// start runs on a thread of its own. It can return both a process and an error.
func start(jail Jail, c Command, stdio []*os.File) (*os.Process, error) {
	attr := &syscall.SysProcAttr{Setsid: true, Cloneflags: syscall.CLONE_NEWPID, Ptrace: c.Userfault}
	done, err := jail.Enter(attr)
	if err != nil {
		return nil, err
	}
	defer done()
	if c.Before != nil {
		if err := c.Before(); err != nil {
			return nil, err
		}
	}
	child, err := os.StartProcess(c.Path, append([]string{c.Path}, c.Args...), &os.ProcAttr{
		Dir: cmp.Or(c.Dir, "/"), Env: []string{}, Files: append(stdio, c.Files...), Sys: attr,
	})
	if err == nil && c.Userfault {
		// If it has exited, its console says why.
		if err := giveUserfault(child.Pid); err != nil && !errors.Is(err, errExited) {
			return child, fmt.Errorf("give it a userfaultfd: %w", err)
		}
	}
	return child, err
}

func track(jail Jail, pid int) (*Process, error) {
	id, err := identify(pid)
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(jail.Dir, pidFile), []byte(id), 0o600); err != nil {
		return nil, err
	}
	return FindProcess(jail.Dir)
}

// identify returns a text that no other process has had since the host booted, or will have after
// it boots again.
func identify(pid int) (string, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return "", err
	}
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", err
	}
	const startTime = 19 // counted from the field after the command's name
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= startTime {
		return "", fmt.Errorf("read the start time of process %d", pid)
	}
	return fmt.Sprintf("%d %s %s", pid, fields[startTime], boot), nil
}

func openPidfd(dir string) (int, *os.File, error) {
	want, err := os.ReadFile(filepath.Join(dir, pidFile))
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil, ErrGone
	} else if err != nil {
		return 0, nil, err
	}
	first, _, _ := strings.Cut(string(want), " ")
	pid, err := strconv.Atoi(first)
	if err != nil {
		return 0, nil, ErrGone
	}
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return 0, nil, ErrGone
	} else if err != nil {
		return 0, nil, fmt.Errorf("open process %d: %w", pid, err)
	}
	pidfd := os.NewFile(uintptr(fd), "pidfd")
	if got, _ := identify(pid); got != string(want) {
		pidfd.Close()
		return 0, nil, ErrGone
	}
	return pid, pidfd, nil
}

// FindProcess returns the VMM that was launched with dir as its Jail.Dir, or ErrGone.
func FindProcess(dir string) (*Process, error) {
	pid, pidfd, err := openPidfd(dir)
	if err != nil {
		return nil, err
	}
	fifo, err := os.OpenFile(filepath.Join(dir, consoleFile), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		pidfd.Close()
		return nil, err
	}
	p := &Process{PID: pid, Console: newConsole(), pidfd: pidfd, fifo: fifo, done: make(chan struct{})}
	go p.watch()
	return p, nil
}

// watch collects the console and the exit. Both wait in the runtime's poller and hold no thread.
func (p *Process) watch() {
	p.Console.drain(p.fifo)
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return
	}
	err = raw.Read(func(fd uintptr) bool {
		for {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return n > 0
			}
		}
	})
	if err != nil {
		return // closed while it still runs
	}
	var ws unix.WaitStatus
	switch pid, _ := unix.Wait4(p.PID, &ws, unix.WNOHANG, nil); {
	case pid != p.PID:
		p.status = "exited" // an adopted process is not our child
	case ws.Signaled():
		p.status = "was killed by " + unix.SignalName(ws.Signal())
	default:
		p.status = fmt.Sprintf("exited with status %d", ws.ExitStatus())
	}
	close(p.done)
}

// Done is closed once the process has exited and its console is complete.
func (p *Process) Done() <-chan struct{} { return p.done }

// Status says how the process ended, in words that follow "the VMM": "was killed by SIGKILL". Call it after Done.
func (p *Process) Status() string { return p.status }

// Kill sends SIGKILL and does not wait.
func (p *Process) Kill() {
	if raw, err := p.pidfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	}
}

// copyDescriptor returns a descriptor for a file that the process has open.
func (p *Process) copyDescriptor(theirs int) (fd int, err error) {
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return 0, err
	}
	if closed := raw.Control(func(pidfd uintptr) { fd, err = unix.PidfdGetfd(int(pidfd), theirs, 0) }); closed != nil {
		return 0, closed
	}
	return fd, os.NewSyscallError("pidfd_getfd", err)
}

// Fail kills a VMM that must not go on. The first reason is kept for Fault.
func (p *Process) Fail(reason string) {
	p.fault.CompareAndSwap(nil, &reason)
	p.Kill()
}

// Fault returns the reason given to Fail, if any.
func (p *Process) Fault() string {
	if reason := p.fault.Load(); reason != nil {
		return *reason
	}
	return ""
}

// Explain adds the end of the console to a call's error, if the VMM has exited.
func (p *Process) Explain(ctx context.Context, err error) error {
	ctx, cancel := context.WithTimeout(ctx, exitGrace)
	defer cancel()
	select {
	case <-p.done:
		return fmt.Errorf("%w: the VMM %s: %s", err, p.status, p.Console.Last(5))
	case <-ctx.Done():
		return err
	}
}

// Close lets go of the process and leaves it as it is.
func (p *Process) Close() {
	p.fifo.Close()
	p.pidfd.Close()
}

// JailsDir is the directory, in a host's data directory, that has the Jail.Dir of each slot.
const JailsDir = "slots"

// Signal signals the VMM that was launched with dir as its Jail.Dir, or returns ErrGone. Unlike
// FindProcess it leaves the console alone, so any process may call it.
func Signal(dir string, sig unix.Signal) error {
	_, pidfd, err := openPidfd(dir)
	if err != nil {
		return err
	}
	defer pidfd.Close()
	if err = unix.PidfdSendSignal(int(pidfd.Fd()), sig, nil, 0); errors.Is(err, unix.ESRCH) {
		return ErrGone
	}
	return err
}
