package microvm

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelink"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// VM is a running guest. Capture and Configure must not overlap; the rest is safe at any time.
type VM struct {
	// Meta goes into the VM's next capture.
	Meta Meta

	host      *Host
	slot      *slot.Slot
	process   *vmm.Process
	transport *Transport
	links     links
	authority []byte // that the guest trusts for its header rules
	// rateLimits are those that the VMM has. It is nil if that is not known, as after a restore.
	rateLimits *hostrpc.RateLimits

	// life ends, with an *EndedError or ErrDestroyed as its cause, when the VM does.
	life    context.Context
	end     context.CancelCauseFunc
	watched chan struct{}
	once    sync.Once

	answered sync.Once
}

func newVM(h *Host, s *slot.Slot, meta Meta) *VM {
	v := &VM{Meta: meta, host: h, slot: s, process: s.VM.Process(), watched: make(chan struct{})}
	v.life, v.end = context.WithCancelCause(context.Background())
	v.transport = NewTransport(v.dial)
	go func() {
		defer close(v.watched)
		// Firecracker keeps running after its guest has halted or powered off.
		if v.process.Console.WaitFor(v.life, kernelShutdown) == nil {
			v.process.Kill()
		}
		select {
		case <-v.process.Done():
			v.end(&EndedError{v.diagnose()})
		case <-v.life.Done():
		}
	}()
	return v
}

// Slot returns the name under which slot.Maker.Recover finds the VM.
func (v *VM) Slot() string { return v.slot.Name }

// Life ends when the VM does. Its cause is an *EndedError or ErrDestroyed.
func (v *VM) Life() context.Context { return v.life }

// Answered says that a request has ended. The first call lets the pool replace the slot, which it puts off so as not to
// slow the start.
func (v *VM) Answered() { v.answered.Do(v.host.Slots.Refill) }

// endGrace is how long a failed call waits to learn whether the VM's end was the cause.
const endGrace = 250 * time.Millisecond

// during runs f with a context that also ends with the VM. If the VM has ended, that is the error.
func (v *VM) during(ctx context.Context, f func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(v.life, func() { cancel(context.Cause(v.life)) })()
	return v.Explain(f(ctx))
}

// Explain replaces the error of a call to the guest with the VM's end, if it has ended.
func (v *VM) Explain(err error) error {
	if err == nil {
		return nil
	}
	select {
	case <-v.process.Done():
		<-v.life.Done()
	case <-v.life.Done():
	case <-time.After(endGrace):
		return err
	}
	return context.Cause(v.life)
}

// Destroy kills the guest, breaks its connections and frees its slot.
func (v *VM) Destroy() {
	v.end(ErrDestroyed)
	v.process.Kill()
	v.close(func() { v.host.Slots.Release(v.slot) })
}

// Abandon lets go of the guest and leaves it running, for the next hostd.
func (v *VM) Abandon() {
	v.end(fmt.Errorf("%w: %w", ErrDestroyed, volumelink.ErrGuestKeepsRunning))
	v.close(v.slot.Abandon)
}

func (v *VM) close(release func()) {
	v.once.Do(func() {
		<-v.watched
		v.host.untrack(v)
		v.link(hostrpc.VM{}, nil)
		v.transport.CloseIdleConnections()
		release()
	})
}
