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

	"github.com/warren-vm/warren/hostd/internal/vm/vmm/guestmem"
	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/testkit/ensure"
)

const guestPages = 3 * groupPages

// guest is a private mapping of a file in the test's own process, as QEMU has of its memory.
type guest struct {
	memory  []byte
	mapping guestmem.Memory
	digests digests
	saved   guestmem.File // a copy of the file, with every capture applied
	pages   atomic.Int64
}

func newGuest(t *testing.T) *guest {
	create := func(name string) *os.File {
		f := ensure.Value(os.Create(filepath.Join(t.TempDir(), name)))
		t.Cleanup(func() { _ = f.Close() })
		ensure.Value(f.Write(bytes.Repeat([]byte{0xAA}, guestPages*guestmem.PageBytes)))
		return f
	}
	f, g := create("mem"), &guest{saved: guestmem.File{File: create("saved")}}
	g.memory = ensure.Value(unix.Mmap(int(f.Fd()), 0, guestPages*guestmem.PageBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE))
	t.Cleanup(func() { _ = unix.Munmap(g.memory) })
	g.mapping = ensure.Value(guestmem.FindWhole(os.Getpid(), f.Name()))
	return g
}

func (g *guest) page(i int) []byte { return g.memory[i*guestmem.PageBytes:][:guestmem.PageBytes] }

func (g *guest) Write(runs []guestmem.Run, data []byte) error {
	g.pages.Add(int64(consecutive.Total(runs)))
	return g.saved.Write(runs, data)
}

func (g *guest) Zero(runs []guestmem.Run) error {
	g.pages.Add(int64(consecutive.Total(runs)))
	return g.saved.Zero(runs)
}

// capture returns the number of pages written, and checks that the result is the memory.
func (g *guest) capture(t *testing.T) int {
	t.Helper()
	ensure.NoError(t, g.digests.copyChanged(t.Context(), g.mapping, g, false))
	if !bytes.Equal(ensure.Value(os.ReadFile(g.saved.Name())), g.memory) {
		t.Fatal("the captures do not add up to the memory")
	}
	return int(g.pages.Swap(0))
}

func TestCaptureWritesExactlyThePagesThatChanged(t *testing.T) {
	g, random := newGuest(t), rand.New(rand.NewPCG(1, 2))
	for round := range 20 {
		changed := map[int]bool{}
		for range random.IntN(200) {
			i := random.IntN(guestPages)
			changed[i] = true
			binary.NativeEndian.PutUint64(g.page(i)[random.IntN(guestmem.PageBytes/8)*8:], random.Uint64())
		}
		if got := g.capture(t); got != len(changed) {
			t.Fatalf("round %d wrote %d pages, want %d", round, got, len(changed))
		}
	}
}

func TestCaptureWritesZerosAndStartsOverWithoutItsDigests(t *testing.T) {
	g := newGuest(t)
	clear(g.page(groupPages - 1))
	clear(g.page(groupPages))
	first, second := g.capture(t), g.capture(t)
	g.digests = nil
	if third := g.capture(t); first != 2 || second != 0 || third != 2 {
		t.Errorf("wrote %d, %d and %d pages, want 2, 0 and 2", first, second, third)
	}
}
