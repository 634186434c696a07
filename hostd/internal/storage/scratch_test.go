package storage

import (
	"os"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/testkit/ensure"
)

// Usage adds up what each recorded capture has added, and a diff's capture is never recorded.
func TestAScratchCaptureLeavesItsBytesToTheNext(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.importDisk(noise(1, 2*mib)))
	ensure.Value(v.open("disk0", os.O_RDWR).WriteAt(noise(2, mib), 0))
	for _, id := range []string{storageapi.NewScratchID(), newID()} {
		call(h, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot, DiskOnly: true})
		call(h, storageapi.Seal, v.slot)
		if size := call(h, storageapi.Commit, storageapi.CommitRequest{Slot: v.slot, Capture: id}); !storageapi.IsScratch(id) && size.AddedBytes != mib {
			t.Errorf("the next capture has added %d bytes, want %d", size.AddedBytes, mib)
		}
	}
}
