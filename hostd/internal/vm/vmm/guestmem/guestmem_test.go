package guestmem

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/testkit/ensure"
)

const regionPages = 1500

// guest is a file that the test's own process maps privately in two regions, as Firecracker does above 3 GiB.
type guest struct {
	Memory
	regions [2][]byte
	saved   []byte // the file, with every capture applied
	copied  atomic.Int64
}

func newGuest(t *testing.T) *guest {
	g := &guest{saved: bytes.Repeat([]byte{0xAA}, 2*regionPages*PageBytes)}
	f := ensure.Value(os.Create(filepath.Join(t.TempDir(), "mem")))
	defer f.Close()
	ensure.NoError(t, ensure.ErrorOf(f.Write(g.saved)), f.Sync())
	for i := range g.regions {
		ensure.Error(t, ensure.ErrorOf(FindWhole(os.Getpid(), f.Name())), nil, "does not map all")
		g.regions[i] = ensure.Value(unix.Mmap(int(f.Fd()), int64(i*regionPages*PageBytes), regionPages*PageBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE))
		t.Cleanup(func() { _ = unix.Munmap(g.regions[i]) })
	}
	g.Memory = ensure.Value(FindWhole(os.Getpid(), f.Name()))
	return g
}

func (g *guest) page(i int) []byte {
	return g.regions[i/regionPages][i%regionPages*PageBytes:][:PageBytes]
}

// free maps new memory over a page, as Firecracker does when the balloon reports it.
func (g *guest) free(i int) {
	ensure.Value(unix.MmapPtr(-1, 0, unsafe.Pointer(&g.page(i)[0]), PageBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_FIXED|unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
}

func (g *guest) Write(runs []Run, data []byte) error {
	g.copied.Add(int64(len(data) / PageBytes))
	for _, run := range runs {
		data = data[copy(g.saved[run.First*PageBytes:run.End()*PageBytes], data):]
	}
	return nil
}

func (g *guest) Zero(runs []Run) error {
	for _, run := range runs {
		clear(g.saved[run.First*PageBytes : run.End()*PageBytes])
	}
	return nil
}

// save returns the number of pages that it copied as data, and checks that the result is the memory.
func (g *guest) save(t *testing.T, c Changes) int {
	t.Helper()
	ensure.NoError(t, g.Zero(c.Freed), g.Copy(t.Context(), c.Written, g, nil))
	if !bytes.Equal(g.saved, slices.Concat(g.regions[:]...)) {
		t.Fatal("the captures do not add up to the memory")
	}
	return int(g.copied.Swap(0))
}

func (g *guest) track(t *testing.T) Tracker {
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, 1|unix.O_CLOEXEC, 0, 0)
	if errno != 0 {
		t.Skipf("needs userfaultfd: %v", errno)
	}
	tracker := Tracker{Memory: g.Memory, Userfault: os.NewFile(fd, "userfaultfd")}
	t.Cleanup(func() { _ = tracker.Userfault.Close() })
	err := tracker.Start()
	if errors.Is(err, unix.EINVAL) {
		t.Skip(err)
	}
	ensure.NoError(t, err)
	return tracker
}

func TestPrivatePagesAreThoseWrittenWhereverTheyAre(t *testing.T) {
	g := newGuest(t)
	g.save(t, Changes{}) // which maps the file's own pages
	want := []Run{{First: 0, Count: 1}, {First: 100, Count: 300}, {First: regionPages - 1, Count: 2}, {First: 2*regionPages - 1, Count: 1}}
	for _, run := range want {
		for i := run.First; i < run.End(); i++ {
			g.page(i)[PageBytes-1] = byte(i % 100)
		}
	}
	clear(g.page(200))
	got := ensure.Value(g.Private())
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if copied := g.save(t, Changes{Written: got}); copied != consecutive.Total(want)-1 {
		t.Errorf("copied %d pages as data, want all but the one of zeros", copied)
	}
}

func TestTrackerFindsExactlyWhatWasWrittenOrFreedSinceItsMark(t *testing.T) {
	g, random := newGuest(t), rand.New(rand.NewPCG(1, 2))
	tracker := g.track(t)
	for round := range 40 {
		written := map[int]bool{}
		for range random.IntN(3000) { // often more runs than one scan returns
			if i := random.IntN(2 * regionPages); random.IntN(20) == 0 {
				g.free(i)
				delete(written, i)
			} else {
				binary.NativeEndian.PutUint64(g.page(i)[random.IntN(PageBytes/8)*8:], random.Uint64()|1)
				written[i] = true
			}
		}
		unmarked := ensure.Value(tracker.Changes())
		marked := ensure.Value(tracker.Mark())
		if !slices.Equal(unmarked.Written, marked.Written) {
			t.Fatalf("round %d: Changes and Mark disagree", round)
		}
		if got := g.save(t, marked); got != len(written) {
			t.Fatalf("round %d copied %d pages, want %d", round, got, len(written))
		}
	}
}

func TestPagesInSwapAreCopiedAndKeepTheirMarks(t *testing.T) {
	if swaps, _ := os.ReadFile("/proc/swaps"); bytes.Count(swaps, []byte("\n")) < 2 {
		t.Skip("needs swap, which the lab has")
	}
	g := newGuest(t)
	tracker := g.track(t)
	writeAndSwap := func(pages int) {
		for i := range pages {
			g.page(i)[0]++
		}
		ensure.Eventually(t, "all is in swap", func() bool {
			ensure.NoError(t, unix.Madvise(g.regions[0], unix.MADV_PAGEOUT))
			return consecutive.Total(ensure.Value(g.pages(func(entry uint64) bool { return entry&entrySwapped != 0 }))) >= 256
		})
	}
	for _, pages := range []int{256, 10} {
		writeAndSwap(pages)
		if private := ensure.Value(g.Private()); !slices.Equal(private, []Run{{Count: 256}}) {
			t.Errorf("the private pages are %v", private)
		}
		if got := g.save(t, ensure.Value(tracker.Mark())); got != pages {
			t.Errorf("copied %d pages, want %d", got, pages)
		}
	}
}

func TestEvictingKeepsWhatWasWritten(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	g := newGuest(t)
	g.page(7)[0] = 1
	g.save(t, Changes{Written: []Run{{First: 7, Count: 1}}})
	ensure.NoError(t, g.EvictUnchanged())
	if private := ensure.Value(g.Private()); !slices.Equal(private, []Run{{First: 7, Count: 1}}) {
		t.Errorf("the private pages are %v", private)
	}
	// The kernel passes over a page that it is busy with.
	if mapped := consecutive.Total(ensure.Value(g.pages(func(entry uint64) bool { return entry&entryOfFile != 0 }))); mapped > regionPages {
		t.Errorf("%d of the file's pages are still mapped", mapped)
	}
	g.save(t, Changes{})
}
