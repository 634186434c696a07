package slot

import (
	"context"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
)

const (
	// adviceBytes is the most that the kernel reads for one piece of advice.
	adviceBytes = 128 << 10
	// A read-ahead waits for its requests after each queuedRequests. All slots share one queue, and a guest's
	// page fault must not stand behind thousands.
	queuedRequests = 64
)

// readAhead fills the page cache with what a restore will probably read, while the VMM gets ready and the guest
// begins to run. The storage server must not use its own mount, so this is done here. A failure costs only time.
func (f ServedFiles) readAhead(ctx context.Context, slot storageapi.Slot) {
	ranges, _ := storageapi.FirstPages.Call(ctx, f.Client, slot)
	for f.readRanges(slot, ranges) == nil {
		if ranges, _ = storageapi.OwnPages.Call(ctx, f.Client, slot); len(ranges) == 0 {
			return
		}
	}
}

func (f ServedFiles) readRanges(slot storageapi.Slot, ranges []storageapi.Range) error {
	if len(ranges) == 0 {
		return nil
	}
	fd, err := unix.Open(filepath.Join(f.Path(slot.Name), storageapi.MemoryFile), unix.O_RDONLY|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	_ = unix.Fadvise(fd, 0, 0, unix.FADV_RANDOM) // so that the waits read nothing more
	requests := 0
	for _, r := range ranges {
		for off, end := r[0], r[0]+r[1]; off < end; off += adviceBytes {
			_ = unix.Fadvise(fd, off, min(adviceBytes, end-off), unix.FADV_WILLNEED)
			if requests++; requests%queuedRequests == 0 {
				if _, err := unix.Pread(fd, make([]byte, 1), off); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
