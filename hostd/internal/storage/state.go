package storage

import (
	"context"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/capture"
)

var errStateSize = fmt.Errorf("device state is limited to 16 MiB: %w", unix.EFBIG)

// stateBuffer is the file that a VMM writes its device state to. It is small, so it stays in
// memory until the commit.
type stateBuffer struct {
	mu   sync.Mutex
	data []byte
}

func (b *stateBuffer) Size() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return int64(len(b.data))
}

func (b *stateBuffer) ReadAt(_ context.Context, p []byte, off int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	clear(p[copy(p, b.data[min(off, int64(len(b.data))):]):])
	return nil
}

func (b *stateBuffer) WriteAt(_ context.Context, p []byte, off int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if off > capture.MaxStateBytes-int64(len(p)) {
		return errStateSize
	}
	b.resize(max(len(b.data), int(off)+len(p)))
	copy(b.data[off:], p)
	return nil
}

func (b *stateBuffer) Truncate(size int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if size > capture.MaxStateBytes {
		return errStateSize
	}
	b.resize(int(size))
	return nil
}

func (b *stateBuffer) resize(size int) {
	b.data = append(b.data, make([]byte, max(0, size-len(b.data)))...)[:size]
}

// take empties the buffer, and returns what it held.
func (b *stateBuffer) take() []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	data := b.data
	b.data = nil
	return data
}
