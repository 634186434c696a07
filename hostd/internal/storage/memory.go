package storage

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/await"
)

const (
	trimInterval = 10 * time.Second
	// unreadTime is how long data that is also on the disk stays in the host's memory without being read.
	unreadTime = time.Minute
	// heapTime is how often pooled buffers are let go. A server that is never idle would otherwise keep
	// as many as its busiest moment needed, and as much again in garbage.
	heapTime = time.Minute
)

// trimMemory gives back the memory that a busy spell has left behind, until ctx ends.
func (s *server) trimMemory(ctx context.Context) {
	for ticks := 1; await.Sleep(ctx, trimInterval); ticks++ {
		if st := s.storage.Load(); st != nil {
			st.cache.Trim(uint32(unreadTime / trimInterval))
		}
		if ticks%int(heapTime/trimInterval) == 0 {
			freeHeap()
		}
	}
}

// uncacheLater drops a file's pages from the page cache after unreadTime.
func uncacheLater(path string) {
	time.AfterFunc(unreadTime, func() {
		if f, err := os.Open(path); err == nil {
			_ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) // only advice
			_ = f.Close()
		}
	})
}

func freeHeap() {
	runtime.GC() // pooled buffers outlast one collection
	debug.FreeOSMemory()
}
