package diskroom

import (
	"context"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"
)

// Source is the drives of one slot, or of one import.
type Source interface {
	// LocalBytes is the size of what has been written and is not in the store. Of that, unfrozen is in heads.
	LocalBytes() (all, unfrozen int64)
	// Move makes one attempt to put some of it in the store, and returns how much it has.
	Move(ctx context.Context) (bytes int64, err error)
}

// Writer admits the writes to a Source. It implements layered.Gate.
type Writer struct {
	governor *Governor
	name     string
	source   Source
	ctx      context.Context // of moves
	cancel   context.CancelFunc

	// allowance is the bytes that may be written until the governor's next round.
	allowance atomic.Int64
	capturing atomic.Bool
	waiting   atomic.Int32 // requests
	refused   atomic.Int32 // those of them that the file system has refused

	// Guarded by governor.mu:
	granted       int64 // the allowance, as the last round set it
	local         int64
	moving        int64 // local bytes when the running move began, or 0
	held          bool
	reserved      int64
	reservedUntil time.Time
}

// Add starts to govern a source. The name is for the log.
func (g *Governor) Add(name string, source Source) *Writer {
	w := &Writer{governor: g, name: name, source: source}
	w.ctx, w.cancel = context.WithCancel(g.ctx)
	g.mu.Lock()
	defer g.mu.Unlock()
	w.grant(g.latest.allowance(0, len(g.writers)))
	g.writers[w] = true
	return w
}

// Close ends the writer's move and its reservation. It does not wait.
func (w *Writer) Close() {
	w.cancel()
	w.governor.mu.Lock()
	defer w.governor.mu.Unlock()
	delete(w.governor.writers, w)
}

func (w *Writer) grant(bytes int64) {
	w.granted = bytes
	w.allowance.Store(bytes)
}

// Admit returns once so many bytes may be written, or with ctx's error. While the writer has an allowance it takes
// no lock and allocates nothing.
func (w *Writer) Admit(ctx context.Context, bytes int64) error {
	if w.allowance.Load() <= 0 {
		if err := w.await(ctx, func() bool { return w.allowance.Load() > 0 }); err != nil {
			return err
		}
	}
	w.allowance.Add(-bytes)
	return nil
}

// AwaitRoom is called when the file system has refused a write. It returns when another try may succeed.
func (w *Writer) AwaitRoom(ctx context.Context) error {
	w.refused.Add(1)
	defer w.refused.Add(-1)
	since := time.Now()
	return w.await(ctx, func() bool { return time.Since(since) >= leastInterval })
}

func (w *Writer) await(ctx context.Context, done func() bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w.waiting.Add(1)
	defer w.waiting.Add(-1)
	return w.governor.await(ctx, done)
}

// BeginCapture gives the writer a small allowance even if it would be held, until EndCapture, because a VMM cannot stop its
// guest before the writes in flight have ended. It returns ENOSPC if there is no room for those either.
func (w *Writer) BeginCapture() error {
	if w.waiting.Load() > 0 {
		g := w.governor
		g.mu.Lock()
		r := g.latest
		g.mu.Unlock()
		if w.refused.Load() > 0 || r.available+r.reserved < fullSteps*r.step() {
			return fmt.Errorf("the guest's writes wait for room on the host's disk: %w", syscall.ENOSPC)
		}
		defer g.wake()
	}
	w.capturing.Store(true)
	return nil
}

// EndCapture undoes BeginCapture.
func (w *Writer) EndCapture() { w.capturing.Store(false) }
