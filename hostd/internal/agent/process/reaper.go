package process

import (
	"os"
	"os/signal"
	"sync"
	"syscall"
)

// reaper starts children and is the only one to wait for them. Its lock keeps a child from being
// reaped before it is known, and a PID from being signalled after it could have been reused.
type reaper struct {
	orphans bool
	signals chan os.Signal
	done    chan struct{}

	mu       sync.Mutex
	children map[int]*child
	// oomExempt is set by Service.ExemptFromOOM.
	oomExempt bool
}

type child struct {
	pid    int
	reaped chan struct{}
	// These are set before reaped is closed. peakBytes is the most memory that it, or a child that it waited for, had.
	status    syscall.WaitStatus
	peakBytes int64
}

func newReaper(orphans bool) *reaper {
	r := &reaper{orphans: orphans, signals: make(chan os.Signal, 1), done: make(chan struct{}), children: map[int]*child{}}
	signal.Notify(r.signals, syscall.SIGCHLD)
	go func() {
		defer close(r.done)
		for range r.signals {
			r.mu.Lock()
			r.collect()
			r.mu.Unlock()
		}
	}()
	return r
}

func (r *reaper) close() {
	signal.Stop(r.signals)
	close(r.signals)
	<-r.done
}

func (r *reaper) start(path string, argv []string, attr *syscall.ProcAttr) (*child, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.oomExempt {
		setOOMExempt(false)
		defer setOOMExempt(true)
	}
	pid, err := syscall.ForkExec(path, argv, attr)
	if err != nil {
		return nil, err
	}
	c := &child{pid: pid, reaped: make(chan struct{})}
	r.children[pid] = c
	return c, nil
}

// inspect tells f whether c is still running. Nothing is reaped while f runs.
func (r *reaper) inspect(c *child, f func(running bool)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.collect()
	f(r.children[c.pid] == c)
}

func (r *reaper) collect() {
	if r.orphans {
		for r.reap(-1) {
		}
		return
	}
	for pid := range r.children {
		r.reap(pid)
	}
}

func (r *reaper) reap(which int) bool {
	var status syscall.WaitStatus
	var usage syscall.Rusage
	pid, err := syscall.Wait4(which, &status, syscall.WNOHANG, &usage)
	if err != nil || pid <= 0 {
		return false
	}
	// A child that asked to be traced also reports its stops.
	if c := r.children[pid]; c != nil && !status.Stopped() {
		delete(r.children, pid)
		c.status, c.peakBytes = status, usage.Maxrss<<10
		close(c.reaped)
	}
	return true
}
