package sandbox

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/sandbox/pressure"
	"github.com/warren-vm/warren/hostd/internal/sandbox/usage"
	"github.com/warren-vm/warren/hostd/internal/vm/microvm"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// instance is one epoch of a sandbox: starting, running or ended.
type instance struct {
	id          hostrpc.VM
	cancelStart context.CancelCauseFunc

	// op is held through each operation, and to change vm or end.
	op     sync.Mutex
	env    map[string]string // what the guest was last given; nil if unknown
	record record            // as it is on disk

	lease  vmLease
	closed atomic.Bool // to traffic
	// digest is that of the last settings, if they were applied whole and by this hostd.
	digest atomic.Uint64
	// pauseWanted asks the control plane for a pause, whatever the state of the host's memory.
	pauseWanted atomic.Bool

	// usage is set before the instance runs.
	usage  atomic.Pointer[usage.Run]
	meter  meter
	called atomic.Bool // since the meter last looked

	activity   activity
	freezer    freezer
	configured atomic.Int64 // bytes of memory
	ownMemory  bool         // no later start will map its memory file; set before it runs

	mu       sync.Mutex
	vm       *microvm.VM
	end      *hostrpc.End
	held     chan struct{} // closed when traffic may pass again; nil if it may now
	requests int
	// passed counts the requests that holdTraffic is not holding. quiet, if not nil, is closed when that reaches 0.
	passed   int
	quiet    chan struct{}
	lastUsed time.Time
	evict    hostrpc.Eviction
}

func newInstance(id hostrpc.VM, cancelStart context.CancelCauseFunc) *instance {
	return &instance{id: id, cancelStart: cancelStart}
}

func (in *instance) setRunning(vm *microvm.VM) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.vm, in.lastUsed = vm, time.Now()
}

func (in *instance) setEnded(end hostrpc.End) {
	in.endUsage()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.vm, in.end = nil, &end
}

func (in *instance) running() *microvm.VM {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.vm
}

// interrupt kills the VM, once its guest has told of its last commands. That makes any operation on it return soon.
func (in *instance) interrupt() {
	in.cancelStart(microvm.ErrDestroyed)
	if vm := in.running(); vm != nil {
		in.endUsageAsking(vm)
		vm.Destroy()
	}
}

func (in *instance) status() (status hostrpc.VMStatus, started bool) {
	length := in.lease.get()
	in.mu.Lock()
	defer in.mu.Unlock()
	status = hostrpc.VMStatus{VM: in.id, End: in.end, Lease: length, Closed: in.closed.Load(), Digest: in.digest.Load()}
	if in.vm != nil && in.requests == 0 {
		status.IdleFor = time.Since(in.lastUsed)
	}
	if in.vm != nil && (in.evict != hostrpc.EvictIdle || status.IdleFor >= pressure.MinIdle) {
		status.Evict = in.evict
	}
	if in.vm != nil && in.pauseWanted.Load() {
		status.Evict = hostrpc.EvictBusy
	}
	return status, in.vm != nil || in.end != nil
}

func (in *instance) touch() {
	in.noteCall()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.lastUsed = time.Now()
}

// holdTraffic makes new requests wait until release is called. The caller holds op.
func (in *instance) holdTraffic() (release func()) {
	held := make(chan struct{})
	in.mu.Lock()
	defer in.mu.Unlock()
	in.held = held
	return func() {
		in.mu.Lock()
		defer in.mu.Unlock()
		in.held = nil
		close(held)
	}
}

// enter counts a request in, and returns the VM to send it to, or nil. Call leave in both cases.
func (in *instance) enter(ctx context.Context) *microvm.VM {
	in.noteCall()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.requests++
	in.called.Store(true)
	for in.held != nil && ctx.Err() == nil {
		held := in.held
		in.mu.Unlock()
		select {
		case <-held:
		case <-ctx.Done():
		}
		in.mu.Lock()
	}
	in.passed++
	if ctx.Err() != nil || in.vm == nil || in.closed.Load() || in.vm.Life().Err() != nil {
		return nil
	}
	return in.vm
}

func (in *instance) leave() {
	in.noteCall()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.requests--
	in.lastUsed = time.Now()
	if in.passed--; in.passed == 0 && in.quiet != nil {
		close(in.quiet)
		in.quiet = nil
	}
}

// awaitQuiet waits, no longer than limit, for the requests that passed before holdTraffic to end.
func (in *instance) awaitQuiet(limit time.Duration) {
	in.mu.Lock()
	if in.passed == 0 || limit == 0 {
		in.mu.Unlock()
		return
	}
	quiet := make(chan struct{})
	in.quiet = quiet
	in.mu.Unlock()
	select {
	case <-quiet:
	case <-time.After(limit):
	}
}
