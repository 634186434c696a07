package qemu

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

// guest is a private mapping of a file in the test's own process, as QEMU has of its memory.
type guest struct {
	memory  []byte
	mapping mapping
	tracker pageTracker
	saved   []byte // the file, with every capture applied
}

func newGuest(t *testing.T) *guest {
	g := &guest{saved: bytes.Repeat([]byte{0xAA}, 3*stripeSize)}
	path := filepath.Join(t.TempDir(), "mem")
	if err := os.WriteFile(path, g.saved, 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	if g.memory, err = unix.Mmap(int(f.Fd()), 0, len(g.saved), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(g.memory) })
	if g.mapping, err = findMapping(os.Getpid(), path); err != nil {
		t.Fatal(err)
	}
	return g
}

func (g *guest) page(i int) []byte { return g.memory[i*pageSize:][:pageSize] }

type countingWriter struct {
	to    []byte
	bytes atomic.Int64
}

func (w *countingWriter) WriteAt(p []byte, off int64) (int, error) {
	w.bytes.Add(int64(len(p)))
	return copy(w.to[off:], p), nil
}

// capture returns the number of pages written, and checks that the result is the memory.
func (g *guest) capture(t *testing.T) int {
	t.Helper()
	out := &countingWriter{to: g.saved}
	if err := g.tracker.writeChanged(t.Context(), g.mapping, out, false); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(g.saved, g.memory) {
		t.Fatal("the captures do not add up to the memory")
	}
	return int(out.bytes.Load() / pageSize)
}

func TestCaptureWritesExactlyThePagesThatChanged(t *testing.T) {
	g, random := newGuest(t), rand.New(rand.NewPCG(1, 2))
	for round := range 20 {
		changed := map[int]bool{}
		for range random.IntN(200) {
			i := random.IntN(3 * stripePages)
			changed[i] = true
			binary.NativeEndian.PutUint64(g.page(i)[random.IntN(pageSize/8)*8:], random.Uint64())
		}
		if got := g.capture(t); got != len(changed) {
			t.Fatalf("round %d wrote %d pages, want %d", round, got, len(changed))
		}
	}
}

func TestCaptureFindsALonePageWhereverItIs(t *testing.T) {
	for _, lone := range []int{0, stripePages - 1, stripePages, 2*stripePages + 7, 3*stripePages - 1} {
		g := newGuest(t)
		if got := g.capture(t); got != 0 { // which also maps the file's own pages
			t.Errorf("wrote %d pages of an untouched memory", got)
		}
		g.page(lone)[0] = 1
		if got := g.capture(t); got != 1 {
			t.Errorf("wrote %d pages for page %d", got, lone)
		}
	}
}

func TestCaptureMendsWhatWasCopiedAhead(t *testing.T) {
	g := newGuest(t)
	g.page(1)[0] = 1
	g.capture(t)
	g.page(1)[0], g.page(2)[0], g.page(3)[0] = 2, 2, 2
	ahead := &countingWriter{to: g.saved}
	if err := g.tracker.writeChanged(t.Context(), g.mapping, ahead, true); err != nil {
		t.Fatal(err)
	}
	g.page(3)[0], g.page(4)[0] = 0xAA, 3
	if early, late := ahead.bytes.Load()/pageSize, g.capture(t); early != 2 || late != 3 {
		t.Errorf("wrote %d pages ahead and then %d, want 2 and 3", early, late)
	}
}

func TestCaptureWritesZerosAndStartsOverAfterForget(t *testing.T) {
	g := newGuest(t)
	clear(g.page(stripePages - 1))
	clear(g.page(stripePages))
	first, second := g.capture(t), g.capture(t)
	g.tracker.forget()
	if third := g.capture(t); first != 2 || second != 0 || third != 2 {
		t.Errorf("wrote %d, %d and %d pages, want 2, 0 and 2", first, second, third)
	}
}

func TestCaptureWritesPagesThatAreInSwap(t *testing.T) {
	if swaps, _ := os.ReadFile("/proc/swaps"); bytes.Count(swaps, []byte("\n")) < 2 {
		t.Skip("needs swap, which the lab has")
	}
	g := newGuest(t)
	for i := range stripePages {
		g.page(i)[0] = 1
	}
	if err := unix.Madvise(g.memory, unix.MADV_PAGEOUT); err != nil {
		t.Fatal(err)
	}
	pagemap, err := os.Open("/proc/self/pagemap")
	if err != nil {
		t.Fatal(err)
	}
	defer pagemap.Close()
	var entry [8]byte
	if _, err := pagemap.ReadAt(entry[:], int64(g.mapping.start/pageSize*8)); err != nil || binary.NativeEndian.Uint64(entry[:])&pageSwapped == 0 {
		t.Fatalf("the first page is not in swap: %v", err)
	}
	if got := g.capture(t); got != stripePages {
		t.Errorf("wrote %d pages, want %d", got, stripePages)
	}
}
