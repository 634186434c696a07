package process

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// killGrace is how long a stream waits for a timed-out command to die and for its last output.
const killGrace = 2 * time.Second

// outputGrace is how long a command in an entrypoint waits, after its exit, for others that hold its output open.
const outputGrace = 2 * time.Second

// result is the part of a command that outlives it.
type result struct {
	pid    int
	tag    string
	output *output
	// One of these is set before the output is closed.
	exit    envd.Exit
	failure error
}

// command is a process that the agent started, from then until its output ends.
type command struct {
	*result
	service *Service
	config  envd.ProcessConfig
	// exact and inEntrypoint are the request's fields of those names.
	exact, inEntrypoint bool
	stdio               *stdio
	child               *child
	cgroup              *cgroup
	before              shortages
	timer               *time.Timer

	// Only the entrypoint has these. Its output also goes to log. onExit is called once its process has exited, and onEnd
	// once its output has ended too.
	log           *output
	onExit, onEnd func()

	killOnce sync.Once
	killed   chan struct{} // closed once the agent has sent SIGKILL
	timedOut error         // guarded by the reaper's lock, and fixed once the child is reaped
}

// spawn starts the process. The caller must then run supervise.
func (s *Service) spawn(user string, req envd.StartRequest) (*command, error) {
	req.Exact = req.Exact || req.InEntrypoint
	l, err := plan(s.accounts, user, req)
	if err != nil {
		return nil, err
	}
	c := &command{service: s, config: req.Process, killed: make(chan struct{}), before: s.shortages()}
	c.exact, c.inEntrypoint = req.Exact, req.InEntrypoint
	if c.stdio, err = openStdio(req, l.user, s.null); err != nil {
		return nil, err
	}
	defer c.stdio.closeChildSide()
	if c.cgroup, err = s.cgroups.take(); err != nil {
		c.stdio.close()
		return nil, err
	}
	sys := &syscall.SysProcAttr{
		Setsid:     true,
		Cloneflags: s.moved.cloneFlags(),
		Setctty:    c.stdio.pty,
		Credential: &syscall.Credential{Uid: l.user.UID, Gid: l.user.GID, Groups: l.groups, NoSetGroups: !privileged},
	}
	if c.cgroup != nil {
		sys.UseCgroupFD, sys.CgroupFD = true, c.cgroup.fd
	}
	c.child, err = s.reaper.start(l.path, l.argv, &syscall.ProcAttr{Dir: l.dir, Env: l.env, Files: c.stdio.childFDs, Sys: sys})
	if err != nil {
		c.stdio.close()
		s.cgroups.release(c.cgroup, false)
		return nil, l.explain(err)
	}
	c.result = &result{pid: c.child.pid, tag: req.Tag, output: newOutput()}
	return c, nil
}

var privileged = os.Geteuid() == 0

// supervise copies the output and publishes the result. A command ends when its process has exited
// and its output is closed. A terminal, a build's step, or a command that was killed, does not wait
// for other processes that hold the output open.
func (c *command) supervise() {
	pumped := make(chan struct{})
	go func() {
		defer close(pumped)
		c.stdio.pump(c.write)
	}()
	<-c.child.reaped
	if c.onExit != nil {
		c.onExit()
	}
	if c.stdio.pty || c.tag == agentapi.StepTag {
		c.stdio.cutOff()
	}
	var graceOver <-chan time.Time
	if c.inEntrypoint {
		graceOver = time.After(outputGrace)
	}
	survivors := true
	select {
	case <-pumped:
		survivors = c.wasKilled()
	case <-c.killed:
	case <-graceOver:
	}
	if survivors {
		c.stdio.cutOff()
		<-pumped
	}
	if c.timer != nil {
		c.timer.Stop()
	}
	c.exit, c.failure = c.describeExit(), c.timedOut
	c.service.retire(c)
	c.output.close()
	if c.onEnd != nil {
		c.onEnd()
	}

	// On some kernels, a cgroup that was once killed also kills what is later started in it.
	c.service.cgroups.release(c.cgroup, c.timedOut == nil)
	if survivors && !c.stdio.pty {
		c.stdio.closeInput()
		c.stdio.discard()
	}
	c.stdio.close()
}

func (c *command) write(k kind, data []byte) {
	if c.output.write(k, data); c.log != nil {
		c.log.write(k, data)
	}
}

func (c *command) wasKilled() bool {
	select {
	case <-c.killed:
		return true
	default:
		return false
	}
}

func (c *command) markKilled() { c.killOnce.Do(func() { close(c.killed) }) }

func (c *command) describeExit() envd.Exit {
	status := c.child.status
	exit := envd.Exit{Code: status.ExitStatus(), Exited: status.Exited(), Status: "exit status " + strconv.Itoa(status.ExitStatus())}
	if status.Signaled() {
		exit.Status = "signal: " + status.Signal().String()
		if c.exact {
			exit.Signal = envd.Signal(status.Signal())
		}
	}
	if exit.Code == 0 {
		return exit
	}
	exit.Error = exit.Status
	after := c.service.shortages()
	if kills := after.memoryKills - c.before.memoryKills; kills > 0 && !c.wasKilled() {
		exit.Error += fmt.Sprintf("; the sandbox ran out of memory while the command ran (processes killed: %d)", kills)
	}
	if refused := after.refusedForks - c.before.refusedForks; refused > 0 {
		exit.Error += fmt.Sprintf("; the sandbox ran out of PIDs while the command ran (forks refused: %d)", refused)
	}
	return exit
}

// expire handles a command's timeout. It kills the whole process tree, unless the command's own process has exited:
// background processes of a finished command are meant to stay. In both cases it calls endStream.
func (c *command) expire(timeout time.Duration, endStream context.CancelCauseFunc) {
	c.service.reaper.inspect(c.child, func(running bool) {
		if !running {
			err := envd.Errorf(envd.DeadlineExceeded, "the command exited, but its output was still open at its timeout of %s; "+
				"what it left in the background keeps running, and should have its output redirected", timeout)
			endStream(err)
			return
		}
		err := envd.Errorf(envd.DeadlineExceeded, "the command was killed at its timeout of %s", timeout)
		c.timedOut = err
		c.markKilled()
		c.service.moved.killDescendants(c.pid, func() {
			c.cgroup.kill()
			_ = syscall.Kill(-c.pid, syscall.SIGKILL) // it may have moved itself to another cgroup
		})
		time.AfterFunc(killGrace, func() { endStream(err) })
	})
}

// signal signals the process. SIGKILL, which the process cannot pass on, goes to its process group and to what su
// or sudo runs there. Any signal goes to the process group once the process has exited.
func (c *command) signal(signal syscall.Signal) (err error) {
	c.service.reaper.inspect(c.child, func(running bool) {
		if signal == syscall.SIGKILL {
			c.markKilled()
		}
		switch {
		case running && signal != syscall.SIGKILL:
			err = syscall.Kill(c.pid, signal)
		case running:
			err = signalGroup(c.pid, signal)
		case syscall.Kill(c.pid, 0) != nil: // no new process has the PID, so a group of that number is still the command's
			_ = signalGroup(c.pid, signal) // the group may be empty
		}
	})
	return err
}

func signalGroup(group int, signal syscall.Signal) error {
	if signal != syscall.SIGKILL {
		return syscall.Kill(-group, signal)
	}
	groups := foregroundGroups(group)
	err := syscall.Kill(-group, signal) // first, so that no script goes on after its su
	for _, other := range groups[1:] {
		_ = syscall.Kill(-other, signal) // it may have just ended
	}
	return err
}
