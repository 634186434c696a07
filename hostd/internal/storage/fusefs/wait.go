package fusefs

import (
	"context"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/await"
)

const (
	// faultDelay is how long after a slot's fault its VMM is kept from seeing an error. A guest
	// that saw one might carry on with a wrong result, so hostd gets time to end it first.
	faultDelay = 5 * time.Second
	// killCheck is how often an interrupted request asks whether its caller is being killed.
	killCheck = 20 * time.Millisecond
)

// noWait is the interrupt channel of a request that must not wait. It gets the status mustWait instead.
var noWait = make(<-chan struct{})

const mustWait = fuse.Status(unix.EINPROGRESS)

// request is a read or a write that could not be answered at once.
type request struct {
	node      *node
	handle    uint64
	thread    uint32
	interrupt <-chan struct{}
	action    string
}

// doWaiting serves a request that may wait for the store or for room on the disk, and deals with its failure.
func (h *handler) doWaiting(r request, do func(context.Context) error) fuse.Status {
	if r.interrupt == noWait {
		return mustWait
	}
	dirs, parent := []*Dir{r.node.dir}, h.ctx
	if r.node.memory != nil {
		dirs = h.readers(r.node.memory, r.handle)
	}
	if len(dirs) == 0 {
		return fuse.EIO
	} else if len(dirs) == 1 {
		parent = dirs[0].ctx
	}
	ctx, cancel := context.WithCancel(parent)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer cancel()
	watcher.Go(func() {
		defer cancel()
		awaitKill(ctx, r.interrupt, r.thread)
	})

	err := dirs[0].Fault()
	if err == nil || len(dirs) > 1 { // a slot does not wait out an outage twice
		err = do(ctx)
	}
	switch {
	case err == nil:
		return fuse.OK
	case r.node.output != nil:
		return r.node.refuse(r.action, err)
	case ctx.Err() != nil:
		return fuse.EIO
	}
	var latest time.Time
	for _, d := range dirs {
		if d.setFault(r.action, r.node.name, err); d.fault.Load().at.After(latest) {
			latest = d.fault.Load().at
		}
	}
	await.Sleep(ctx, time.Until(latest.Add(faultDelay)))
	return fuse.EIO
}

// awaitKill returns when ctx ends, or when the thread that made a request is being killed, which
// cannot finish until the request is answered.
//
// The kernel interrupts a request once, for the first signal of any kind. Giving up then would turn
// a VMM's routine signal into a failed read, or into SIGBUS.
func awaitKill(ctx context.Context, interrupt <-chan struct{}, thread uint32) {
	select {
	case <-interrupt:
	case <-ctx.Done():
		return
	}
	for !dying(thread) {
		if !await.Sleep(ctx, killCheck) {
			return
		}
	}
}

func dying(thread uint32) bool {
	if thread == 0 { // in another PID namespace
		return false
	}
	text, err := os.ReadFile("/proc/" + strconv.FormatUint(uint64(thread), 10) + "/status")
	if err != nil {
		return false
	}
	_, rest, _ := strings.Cut(string(text), "\nSigPnd:\t")
	mask, _, _ := strings.Cut(rest, "\n")
	pending, err := strconv.ParseUint(mask, 16, 64)
	return err == nil && pending&(1<<(unix.SIGKILL-1)) != 0
}
