package qemu

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
)

const (
	pageSize = 4096
	// A stripe is the unit of work, and of the tracker's memory.
	stripePages = 256
	stripeSize  = stripePages * pageSize
)

// Bits of an entry in /proc/PID/pagemap.
const (
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
)

// mapping is where a process has the guest's memory.
type mapping struct {
	pid         int
	start, size uintptr
}

// findMapping finds the process's mapping of the whole file at path.
func findMapping(pid int, path string) (mapping, error) {
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil {
		return mapping{}, &os.PathError{Op: "stat", Path: path, Err: err}
	}
	maps, err := os.Open(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return mapping{}, err
	}
	defer maps.Close()
	for lines := bufio.NewScanner(maps); lines.Scan(); {
		var (
			start, end, offset uintptr
			permissions        string
			major, minor       uint32
			inode              uint64
		)
		_, err := fmt.Sscanf(lines.Text(), "%x-%x %s %x %x:%x %d", &start, &end, &permissions, &offset, &major, &minor, &inode)
		if err == nil && inode == st.Ino && unix.Mkdev(major, minor) == st.Dev && offset == 0 && int64(end-start) == st.Size {
			return mapping{pid: pid, start: start, size: end - start}, nil
		}
	}
	return mapping{}, fmt.Errorf("process %d does not map all of %s", pid, path)
}

// digest identifies a page's content.
type digest = xxh3.Uint128

// pageTracker finds the pages that changed since the last capture.
//
// A page that the guest has written since its start is a private copy, in memory or in swap. The
// tracker remembers what each such page held when it was last saved. A page that the guest has
// given to the balloon is private no more and is left out: its content does not matter.
type pageTracker struct {
	saved []*[stripePages]digest // by stripe; nil until the stripe has a private page

	saveUnchanged bool
}

// forget makes the next capture save every private page.
func (t *pageTracker) forget() { t.saved = nil }

var stripeBuffers = sync.Pool{New: func() any { return new([stripeSize]byte) }}

// writeChanged writes each changed page to out, at its offset in the mapping. With onlyNew it leaves
// out those that were saved before, which saves reading them.
//
// The guest may be running. A digest is of what was written, so a later call mends a torn page.
func (t *pageTracker) writeChanged(ctx context.Context, m mapping, out io.WriterAt, onlyNew bool) error {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", m.pid))
	if err != nil {
		return err
	}
	defer pagemap.Close()
	stripes := int64(m.size / stripeSize) // memory comes in whole MiB
	if t.saved == nil {
		t.saved = make([]*[stripePages]digest, stripes)
	}
	var next atomic.Int64
	g, ctx := errgroup.WithContext(ctx)
	for range min(runtime.GOMAXPROCS(0), 4) {
		g.Go(func() error {
			buf := stripeBuffers.Get().(*[stripeSize]byte)
			defer stripeBuffers.Put(buf)
			for i := next.Add(1) - 1; i < stripes && ctx.Err() == nil; i = next.Add(1) - 1 {
				pages, err := privatePages(m, pagemap, i)
				if saved := t.saved[i]; onlyNew && saved != nil {
					pages = slices.DeleteFunc(pages, func(page int) bool { return saved[page] != digest{} })
				}
				if err == nil {
					err = readPages(m, i, pages, buf)
				}
				if err != nil {
					return err
				}
				for first, n := range consecutive.Runs(t.changed(i, pages, buf)) {
					if _, err := out.WriteAt(buf[first*pageSize:][:n*pageSize], i*stripeSize+int64(first*pageSize)); err != nil {
						return err
					}
				}
			}
			return context.Cause(ctx)
		})
	}
	return g.Wait()
}

// privatePages returns the numbers of a stripe's private pages.
func privatePages(m mapping, pagemap *os.File, stripe int64) ([]int, error) {
	base := m.start + uintptr(stripe)*stripeSize
	var entries [stripePages * 8]byte
	if _, err := pagemap.ReadAt(entries[:], int64(base/pageSize*8)); err != nil {
		return nil, fmt.Errorf("read the page map: %w", err)
	}
	var pages []int
	for i := range stripePages {
		e := binary.NativeEndian.Uint64(entries[i*8:])
		if e&pageSwapped != 0 || e&(pagePresent|pageOfFile) == pagePresent {
			pages = append(pages, i)
		}
	}
	return pages, nil
}

// readPages copies some of a stripe's pages to their places in buf.
func readPages(m mapping, stripe int64, pages []int, buf *[stripeSize]byte) error {
	if len(pages) == 0 {
		return nil
	}
	base := m.start + uintptr(stripe)*stripeSize
	var local []unix.Iovec
	var remote []unix.RemoteIovec
	for first, n := range consecutive.Runs(pages) {
		offset, size := first*pageSize, n*pageSize
		local = append(local, unix.Iovec{Base: &buf[offset], Len: uint64(size)})
		remote = append(remote, unix.RemoteIovec{Base: base + uintptr(offset), Len: size})
	}
	n, err := unix.ProcessVMReadv(m.pid, local, remote, 0)
	if err == nil && n != len(pages)*pageSize {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return fmt.Errorf("read the memory of process %d: %w", m.pid, err)
	}
	return nil
}

// changed returns those of a stripe's pages that differ from when they were last saved, and notes
// that they are being saved.
func (t *pageTracker) changed(stripe int64, pages []int, buf *[stripeSize]byte) []int {
	if len(pages) == 0 || t.saveUnchanged {
		return pages
	}
	if t.saved[stripe] == nil {
		t.saved[stripe] = new([stripePages]digest)
	}
	return slices.DeleteFunc(pages, func(i int) bool {
		page, last := buf[i*pageSize:][:pageSize], t.saved[stripe][i]
		t.saved[stripe][i] = xxh3.Hash128(page)
		return t.saved[stripe][i] == last
	})
}
