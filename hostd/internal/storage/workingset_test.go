package storage

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/testkit/ensure"
)

// touch reads a little of a new slot's memory and disk.
func (h *host) touch(c *snapshot) *vm {
	v := h.restore(c)
	for name, off := range map[string]int64{"mem": mib, "disk0": mib / 2} {
		f := v.open(name, os.O_RDONLY)
		ensure.Value(f.ReadAt(make([]byte, 4096), off))
		ensure.NoError(h.t, f.Close())
	}
	return v
}

func TestAColdHostFetchesWhatRestoresHaveTouched(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	template := h.template()
	copied := h.attach(template, storageapi.AttachRequest{Copying: true, LenientMemory: true})
	copied.wantFiles() // which must not count
	copied.remove()
	v := h.touch(template)
	records := func() []string {
		return ensure.Value(filepath.Glob(filepath.Join(h.config.Store, "layers", "*.touched")))
	}
	child := h.waitDurable(v.capture())
	ensure.Eventually(t, "a running slot's record is stored", func() bool { return len(records()) == 1 })
	v.remove()

	for _, c := range []*snapshot{child, template} {
		cold := startHost(t, sharing(h))
		v := cold.restore(c)
		first := call(cold, storageapi.FirstPages, v.slot)
		if !slices.ContainsFunc(first, func(r storageapi.Range) bool { return r[0] <= mib && mib < r[0]+r[1] && r[1] < mib/2 }) {
			t.Errorf("the first pages are %v", first)
		}
		if again := call(cold, storageapi.FirstPages, cold.restore(c).slot); len(again) > 0 {
			t.Errorf("a sibling is told to read %v too", again)
		}
		// The state, the memory and the disk each have a chunk, unless that part is a hole.
		ensure.Eventually(t, "the disk's block has come unasked", func() bool { return cold.stats().CacheBytes > 64<<10 })
		if got := cold.stats().CacheBytes; c == template && got > mib/2 { // a child's own pages come too
			t.Errorf("%d bytes were fetched", got)
		}
		v.wantFiles()
		cold.stop()
	}

	ensure.NoError(t, os.WriteFile(records()[0], []byte("damaged"), 0o600))
	h.restartCold()
	v = h.restore(template)
	if first := call(h, storageapi.FirstPages, v.slot); len(first) > 0 {
		t.Errorf("a damaged record gave %v", first)
	}
	v.wantFiles()
	v.remove()
	if info := ensure.Value(os.Stat(records()[0])); info.Size() < 32 {
		t.Error("the damaged record was not replaced")
	}
	h.wantEmpty()
}

func TestReadingAheadIsNoFaultOfTheSlot(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	c := h.template()
	h.restartCold()
	v := h.restore(c)
	back := h.hideStore()
	fd := ensure.Value(unix.Open(v.path("mem"), unix.O_RDONLY|unix.O_NOATIME, 0))
	var err error
	for n := 1; n > 0 && err == nil; {
		n, err = unix.Read(fd, make([]byte, mib))
	}
	if ensure.NoError(t, unix.Close(fd)); !errors.Is(err, unix.EIO) {
		t.Errorf("a read of what is not here gave %v", err)
	}
	back()
	v.wantFiles()
	if fault := h.status().Slots[0].Fault; fault != "" {
		t.Errorf("the slot has the fault %q", fault)
	}
}

func TestASandboxsOwnPagesAreFetchedAndNamedOnce(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	writer := v.beginLayer()
	own := []consecutive.Run{{First: 3, Count: 2}, {First: 400, Count: 30}}
	ensure.NoError(t, writer.Write(own, noise(9, 32*4096)), writer.Zero([]consecutive.Run{{First: 100, Count: 50}}))
	c := h.waitDurable(ensure.Value(v.commitLayer(writer)))
	h.restartCold()

	v = h.restore(c)
	want := []storageapi.Range{{3 * 4096, 2 * 4096}, {400 * 4096, 30 * 4096}}
	if got := call(h, storageapi.OwnPages, v.slot); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if more := call(h, storageapi.OwnPages, v.slot); len(more) > 0 {
		t.Errorf("the next call named %v", more)
	}
	defer h.hideStore()()
	got := make([]byte, 4096)
	f := v.open("mem", os.O_RDONLY|unix.O_NOATIME)
	ensure.NoError(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_RANDOM), ensure.ErrorOf(f.ReadAt(got, 429*4096)))
	ensure.NoError(t, differ(got, noise(9, 32*4096)[31*4096:]))
}
