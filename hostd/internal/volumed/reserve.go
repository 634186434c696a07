package volumed

import (
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/layer"
)

const (
	reserveBytes = 128 << 20
	// reserveDelay is how long the server must have had no request before it refills.
	reserveDelay = time.Second
	reserveStep  = 2 << 20
	// reserveTime is how long the reserve is kept after the last start or capture, and how long the
	// server does without it after the host was short of memory.
	reserveTime = 90 * time.Second
)

// reserve is memory that has been touched, and is freed as a capture begins.
//
// A host that is itself a VM may report its free pages to its hypervisor, and then pays a fault
// there for each that it uses again. That makes writing a capture into the page cache five times
// slower. The kernel first hands out the pages that were freed last, which are the reserve's.
type reserve struct {
	memory []byte // nil on other hosts
	timer  *time.Timer
	busy   layer.Activity // since the timer was last set

	mu      sync.Mutex
	touched int
	filling bool
	wanted  time.Time // by the last fillSoon; zero once that has expired
	forgone time.Time
}

func newReserve(needed bool) *reserve {
	r := &reserve{}
	if needed {
		// Captures work without it, so errors are ignored throughout.
		r.memory, _ = unix.Mmap(-1, 0, reserveBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		_ = unix.Madvise(r.memory, unix.MADV_HUGEPAGE)
	}
	r.timer = time.AfterFunc(reserveDelay, func() {
		for r.touchMore() {
		}
	})
	return r
}

// reportsFreePages says whether this machine has a virtio balloon with free page reporting.
func reportsFreePages() bool {
	const reportingBit = 5
	files, _ := filepath.Glob("/sys/bus/virtio/drivers/virtio_balloon/virtio*/features")
	for _, file := range files {
		if bits, _ := os.ReadFile(file); len(bits) > reportingBit && bits[reportingBit] == '1' {
			return true
		}
	}
	return false
}

// fillSoon says that a capture may come.
func (r *reserve) fillSoon() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.wanted = time.Now(); !r.filling && r.wanted.Sub(r.forgone) > reserveTime {
		r.filling = true
		r.busy.Take()
		r.timer.Reset(reserveDelay)
	}
}

func (r *reserve) touchMore() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.filling || r.touched == len(r.memory) {
		return false
	}
	if r.busy.Take() {
		r.timer.Reset(reserveDelay)
		return false
	}
	for end := r.touched + reserveStep; r.touched < end; r.touched += os.Getpagesize() {
		r.memory[r.touched] = 1
	}
	return true
}

// spend frees the pages, until the next fillSoon.
func (r *reserve) spend() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.free()
}

// expire frees the pages if no fillSoon has come for reserveTime, and says so once.
func (r *reserve) expire(now time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.wanted.IsZero() || now.Sub(r.wanted) < reserveTime {
		return false
	}
	r.wanted = time.Time{}
	r.free()
	return true
}

// forgo frees the pages, and ignores fillSoon for reserveTime.
func (r *reserve) forgo(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.forgone = now
	r.free()
}

func (r *reserve) free() {
	_ = unix.Madvise(r.memory[:r.touched], unix.MADV_DONTNEED)
	r.touched, r.filling = 0, false
}

func (r *reserve) close() {
	r.timer.Stop()
	r.mu.Lock()
	defer r.mu.Unlock()
	_ = unix.Munmap(r.memory)
	r.memory, r.touched = nil, 0
}
