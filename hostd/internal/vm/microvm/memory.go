package microvm

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/linux/sparse"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// keptZeroBytes is how much of a shared memory's holes may stay in the host's page cache. Every
// start writes to some of them, and would have to read them again.
const keptZeroBytes = 64 << 20

// PrivateBytes returns the VMM's anonymous memory: what the guest has written, and the VMM's heap.
func (v *VM) PrivateBytes() (int64, error) {
	var size, resident, ofFiles int64
	err := v.scanProc("statm", "%d %d %d", &size, &resident, &ofFiles)
	return (resident - ofFiles) * int64(os.Getpagesize()), err
}

// IOBytes returns how much the VMM has read and written, which is mostly the guest's drives and network.
func (v *VM) IOBytes() (int64, error) {
	var read, written int64
	err := v.scanProc("io", "rchar: %d\nwchar: %d", &read, &written)
	return read + written, err
}

func (v *VM) scanProc(file, format string, values ...any) error {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", v.process.PID, file))
	if err == nil {
		_, err = fmt.Sscanf(string(text), format, values...)
	}
	return err
}

// DropGuestCache has the guest free its page cache, which its balloon returns over the next seconds.
func (v *VM) DropGuestCache(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	return v.during(ctx, func(ctx context.Context) error {
		_, err := callAgent(ctx, v, agentapi.DropCache, rpc.Empty{})
		return err
	})
}

// DropHostCache frees pages of the memory file that no VMM maps. A guest's first write to a page
// reads it from there, and leaves the original behind. If the file is shared, later starts need its
// data, and only the zeros go. If not, the pages that this VMM has mapped and not changed go too.
func (v *VM) DropHostCache(shared bool) error {
	path := filepath.Join(v.slot.Jail.FilesDir, storageapi.MemoryFile)
	if !shared {
		// A page fault also maps those of its neighbours that were read ahead, which the guest may never use.
		memory, err := guestmem.Find(v.process.PID, path)
		if err == nil {
			err = memory.EvictUnchanged()
		}
		if err != nil {
			return fmt.Errorf("unmap the memory file's pages: %w", err)
		}
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	fd, spans := int(f.Fd()), []span{{}} // a length of 0 means all
	if shared {
		if spans, err = cachedHoles(fd); err != nil {
			return fmt.Errorf("find the zeros in the guest's memory: %w", err)
		}
	}
	for _, s := range spans {
		if err := unix.Fadvise(fd, s.offset, s.length, unix.FADV_DONTNEED); err != nil {
			return fmt.Errorf("drop the memory file's pages: %w", err)
		}
	}
	return nil
}

type span struct{ offset, length int64 }

// cachedHoles returns a file's holes if more than keptZeroBytes of them are in the page cache.
func cachedHoles(fd int) ([]span, error) {
	size, err := unix.Seek(fd, 0, unix.SEEK_END)
	if err != nil {
		return nil, err
	}
	cached, err := cachedPages(fd, size)
	if err != nil {
		return nil, err
	}
	var holes []span
	var zeros int64
	page := int64(os.Getpagesize())
	err = sparse.Walk(fd, size, func(start, end int64, data bool) error {
		if !data {
			holes = append(holes, span{start, end - start})
			for _, state := range cached[start/page : end/page] {
				zeros += int64(state&1) * page
			}
		}
		return nil
	})
	if err != nil || zeros <= keptZeroBytes {
		return nil, err
	}
	return holes, nil
}

// cachedPages returns a byte for each page of a file, which is odd if the page is in the page cache.
func cachedPages(fd int, size int64) ([]byte, error) {
	mapped, err := unix.Mmap(fd, 0, int(size), unix.PROT_NONE, unix.MAP_PRIVATE)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Munmap(mapped) }()
	pages := make([]byte, len(mapped)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), uintptr(size), uintptr(unsafe.Pointer(&pages[0])))
	if errno != 0 {
		return nil, errno
	}
	return pages, nil
}
