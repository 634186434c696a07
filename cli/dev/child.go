package dev

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// teardown makes hostd stop its VMs and clean up the host before it exits.
	teardown = syscall.SIGUSR1

	stopTimeout = time.Minute
	minBackoff  = 100 * time.Millisecond
	maxBackoff  = 5 * time.Second
)

// child keeps one program running.
type child struct {
	cluster *Cluster
	name    string
	// signal ends the program, both in stop and when the supervisor dies.
	signal syscall.Signal
	args   atomic.Pointer[[]string]

	stopping chan struct{}
	done     chan error
}

func (c *Cluster) supervise(name string, signal syscall.Signal, args []string) *child {
	ch := &child{cluster: c, name: name, signal: signal, stopping: make(chan struct{}), done: make(chan error, 1)}
	ch.setArgs(args)
	go func() {
		// The kernel sends the parent-death signal when the thread that forked ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		ch.done <- ch.keepRunning()
	}()
	return ch
}

// setArgs sets the command line of the next start.
func (ch *child) setArgs(args []string) { ch.args.Store(&args) }

// stop ends the program for good.
func (ch *child) stop() error {
	close(ch.stopping)
	return <-ch.done
}

func (ch *child) keepRunning() error {
	log, err := openLog(filepath.Join(ch.cluster.cfg.DataDir, "logs", ch.name+".log"), prefixed{ch.cluster.cfg.Log, ch.name})
	if err != nil {
		ch.cluster.giveUp(err)
		return nil
	}
	defer log.close()

	backoff := minBackoff
	for {
		began := time.Now()
		log.clearTail()
		stopped, err := ch.runOnce(log)
		log.copy()
		if stopped {
			return err
		}
		// Being killed from outside says nothing about whether the program can start.
		if !diedOf(err, syscall.SIGKILL) && ch.cluster.giveUp(fmt.Errorf("%s could not start (%w)%s", ch.name, err, log.tail())) {
			return nil
		}
		if time.Since(began) > 2*maxBackoff {
			backoff = minBackoff
		}
		ch.cluster.log.Warn("restarting a child", "child", ch.name, "error", err, "after", backoff)
		select {
		case <-time.After(backoff):
		case <-ch.stopping:
			// VMs outlive hostd, so a hostd that is down must start once more to end them.
			if ch.signal != teardown {
				return nil
			}
		}
		backoff = min(2*backoff, maxBackoff)
	}
}

// runOnce returns when the program has exited. Unless it was stopped, err says how.
func (ch *child) runOnce(log *logFile) (stopped bool, err error) {
	args := *ch.args.Load()
	cmd := exec.Command(args[0], args[1:]...) // ended by terminate
	cmd.Env = childEnv()
	cmd.Stdout, cmd.Stderr = log.file, log.file
	cmd.SysProcAttr = ChildAttr(ch.signal)
	if err := cmd.Start(); err != nil {
		select {
		case <-ch.stopping:
			return true, err
		default:
			return false, err
		}
	}
	ch.cluster.recordPID(ch.name, cmd.Process.Pid)

	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	tick := time.NewTicker(logPoll)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			log.copy()
		case err := <-exited:
			if err == nil {
				err = errors.New("exit status 0")
			}
			return false, err
		case <-ch.stopping:
			return true, ch.terminate(cmd, exited)
		}
	}
}

func (ch *child) terminate(cmd *exec.Cmd, exited <-chan error) error {
	_ = cmd.Process.Signal(ch.signal) // fails only if the process has exited
	// A Go program that has only just started drops SIGUSR1, so that one is repeated.
	var again <-chan time.Time
	if ch.signal == teardown {
		again = time.Tick(250 * time.Millisecond)
	}
	timeout := time.After(stopTimeout)
	for {
		select {
		case err := <-exited:
			if err != nil && !diedOf(err, ch.signal) {
				return fmt.Errorf("stop %s: %w", ch.name, err)
			}
			return nil
		case <-again:
			_ = cmd.Process.Signal(ch.signal)
		case <-timeout:
			_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
			<-exited
			return fmt.Errorf("%s did not stop within %v and was killed", ch.name, stopTimeout)
		}
	}
}

func diedOf(err error, signal syscall.Signal) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return false
	}
	status, ok := exit.Sys().(syscall.WaitStatus)
	return ok && status.Signaled() && status.Signal() == signal
}
