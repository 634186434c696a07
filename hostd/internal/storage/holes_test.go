package storage

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestSeekingFindsAMemorysHoles(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	c := h.template()
	size := int64(len(c.memory))
	v := h.restore(c)
	v.begin()
	want := make([]byte, size)
	want[mib+5000] = 1
	ensure.Value(v.open("mem.out", os.O_WRONLY).WriteAt(want, 0))
	call(h, storageapi.Seal, v.slot)
	id := newID()
	call(h, storageapi.Commit, storageapi.CommitRequest{Slot: v.slot, Capture: id, Meta: []byte("{}")})
	child := storageapi.Slot{Name: newID()}
	call(h, storageapi.AddSlot, storageapi.AddSlotRequest{Slot: child})
	call(h, storageapi.Attach, storageapi.AttachRequest{Slot: child, Capture: id})
	f := ensure.Value(os.Open(filepath.Join(h.dir, storageapi.MountName, child.Name, storageapi.MemoryFile)))
	defer f.Close()

	got := []int64{ensure.Value(f.Seek(0, unix.SEEK_HOLE)), ensure.Value(f.Seek(0, unix.SEEK_DATA)), ensure.Value(f.Seek(mib, unix.SEEK_HOLE))}
	if want := []int64{0, mib, mib + 256<<10}; !slices.Equal(got, want) {
		t.Errorf("a hole, data and a hole begin at %v, want %v", got, want)
	}
	_, err := f.Seek(got[2], unix.SEEK_DATA)
	ensure.Error(t, err, unix.ENXIO, "")
}
