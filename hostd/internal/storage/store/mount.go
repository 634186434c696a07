package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/await"
)

const (
	// maxCalls bounds the calls that are in the file system at once, each of which holds a thread.
	maxCalls = 512
	// maxStuckKeys is how many keys may have abandoned calls before the whole file system counts as hung.
	maxStuckKeys = 32
	// cancelGrace is how long a cancelled call is waited for, so that on a healthy file system none outlives its caller.
	cancelGrace = 2 * time.Second
)

// errHung is the error of a call that its caller stopped waiting for.
var errHung = errors.New("the file system does not answer")

// mount is a directory whose file system may hang, as NFS does without its server. A system call cannot be cancelled, so
// each call runs in a goroutine that its caller abandons when its context ends.
type mount struct {
	dir directory
	// stallLimit is how long a listing, which may rightly take very long, may go without progress.
	stallLimit time.Duration
	calls      chan struct{}

	mu        sync.Mutex
	abandoned map[string]int // by key, the abandoned calls that have not returned
	returned  await.Signal
}

func newMount(dir string, stallLimit time.Duration) *mount {
	return &mount{dir: directory(dir), stallLimit: stallLimit, calls: make(chan struct{}, maxCalls), abandoned: map[string]int{}}
}

// admit waits, without a thread, until a call may begin. None begins behind an abandoned call for the same key: retries would
// each cost a thread, and a late write or delete could undo a newer one.
func (m *mount) admit(ctx context.Context, key string) bool {
	for ctx.Err() == nil {
		m.mu.Lock()
		var room chan<- struct{}
		var returned <-chan struct{}
		if m.abandoned[key] == 0 && len(m.abandoned) < maxStuckKeys {
			room = m.calls
		} else {
			returned = m.returned.Next()
		}
		m.mu.Unlock()
		select {
		case room <- struct{}{}:
			return true
		case <-returned:
		case <-ctx.Done():
		}
	}
	return false
}

// call returns what work does, or an error once ctx has ended. In that case work may still be running.
func call[T any](ctx context.Context, m *mount, key string, work func() (T, error)) (none T, _ error) {
	if !m.admit(ctx, key) {
		return none, gaveUp(ctx)
	}
	var result T
	var err error
	done := make(chan struct{})
	go func() {
		result, err = work()
		<-m.calls
		close(done)
	}()
	select {
	case <-done:
		return result, err
	case <-ctx.Done():
	}
	if !errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
		select {
		case <-done:
			return result, err
		case <-time.After(cancelGrace):
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.abandoned[key]++
	go func() {
		<-done
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.abandoned[key]--; m.abandoned[key] == 0 {
			delete(m.abandoned, key)
			m.returned.Raise()
		}
	}()
	return none, gaveUp(ctx)
}

func gaveUp(ctx context.Context) error {
	if cause := context.Cause(ctx); errors.Is(cause, context.DeadlineExceeded) {
		return fmt.Errorf("%w: %w", errHung, cause)
	}
	return ctx.Err()
}

// do is call for work that has no result.
func (m *mount) do(ctx context.Context, key string, work func() error) error {
	_, err := call(ctx, m, key, func() (struct{}, error) { return struct{}{}, work() })
	return err
}

func (m *mount) location() string { return string(m.dir) }

func (m *mount) put(ctx context.Context, key string, data []byte) error {
	return m.do(ctx, key, func() error { return m.dir.put(ctx, key, data) })
}

func (m *mount) create(ctx context.Context, key string, data []byte) error {
	return m.do(ctx, key, func() error { return m.dir.create(ctx, key, data) })
}

func (m *mount) remove(ctx context.Context, key string) error {
	return m.do(ctx, key, func() error { return m.dir.remove(key) })
}

func (m *mount) get(ctx context.Context, key string, maxBytes int64) ([]byte, error) {
	return call(ctx, m, key, func() ([]byte, error) { return m.dir.get(key, maxBytes) })
}

var readBuffers = sync.Pool{New: func() any { return new([]byte) }}

// readAt reads through a buffer of its own, since an abandoned read must not write to p once that holds something else.
func (m *mount) readAt(ctx context.Context, key string, p []byte, off int64) error {
	buf, err := call(ctx, m, key, func() (*[]byte, error) {
		buf := readBuffers.Get().(*[]byte)
		*buf = slices.Grow((*buf)[:0], len(p))[:len(p)]
		return buf, m.dir.readAt(key, *buf, off)
	})
	if err == nil {
		copy(p, *buf)
		readBuffers.Put(buf)
	}
	return err
}

// A file system has no way to delete many files at once.
func (m *mount) removeMany(_ context.Context, objects []Object) ([]Object, error) {
	return objects, nil
}

// listPage gives all in one page.
func (m *mount) listPage(ctx context.Context, prefix, _ string) (_ []Object, next string, _ error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	limit := m.stallLimit
	stalled := time.AfterFunc(limit, func() { cancel(context.DeadlineExceeded) })
	defer stalled.Stop()
	objects, err := call(ctx, m, prefix, func() ([]Object, error) {
		return m.dir.list(prefix, func() error {
			stalled.Reset(limit)
			return ctx.Err()
		})
	})
	return objects, "", err
}

func (m *mount) nearlyFull(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	full, _ := call(ctx, m, ".", func() (bool, error) { return m.dir.nearlyFull(), nil })
	return full
}
