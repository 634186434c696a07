package storage

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func onEachFrontEnd(t *testing.T, test func(*testing.T, *host)) {
	t.Parallel()
	for _, block := range []storageapi.Block{storageapi.FUSE, storageapi.Ublk} {
		t.Run(string(block), func(t *testing.T) { test(t, startHost(t, frontEnd(t, block))) })
	}
}

func TestSmallSequentialReadsAreFetchedAhead(t *testing.T) {
	onEachFrontEnd(t, func(t *testing.T, h *host) {
		c := h.waitDurable(h.importDisk(noise(1, 4*mib)))
		h.restartCold()
		f, p := h.restore(c).open("disk0", os.O_RDONLY|unix.O_DIRECT), aligned(t, 4096)
		for off := 0; off < mib; off += len(p) {
			ensure.Value(f.ReadAt(p, int64(off)))
			ensure.NoError(t, differ(p, c.disk[off:][:len(p)]))
		}
		ensure.Eventually(t, "data past the reader has been fetched", func() bool { return h.stats().FetchedBytes > mib*3/2 })
	})
}

func TestDiscardedBlocksLeaveTheNextCapture(t *testing.T) {
	onEachFrontEnd(t, func(t *testing.T, h *host) {
		image := h.importDisk(noise(1, 3*mib))
		composed := &snapshot{id: newID(), disk: image.disk}
		call(h, storageapi.Compose, storageapi.ComposeRequest{
			Capture: composed.id, From: image.id, Drives: []storageapi.DriveSource{{Index: 1, Capture: image.id, ReadOnly: true}},
		})
		v := h.restore(composed)
		for _, index := range []int{-1, 1, storageapi.Drives} {
			fails(h, storageapi.MarkDrive, storageapi.Drive{Slot: v.slot, Index: index}, rpc.Invalid, "no writable drive")
		}

		v.write(mib, noise(2, 2*mib))
		drive := storageapi.Drive{Slot: v.slot}
		mark := call(h, storageapi.MarkDrive, drive)
		v.write(2*mib, noise(3, mib))
		req := storageapi.DiscardRequest{Drive: drive, Mark: mark.ID, Free: [][2]uint32{{0, 3 * mib / 4096}}}
		if got := call(h, storageapi.Discard, req); mark.OwnBytes != 2*mib || got.Bytes != mib {
			t.Errorf("discarded %d of %d bytes, want 1 of 2 MiB", got.Bytes, mark.OwnBytes)
		}
		fails(h, storageapi.Discard, req, rpc.Conflict, "mark")

		next := &snapshot{id: newID(), disk: v.now.disk}
		clear(next.disk[mib : 2*mib])
		begun := call(h, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot, DiskOnly: true})
		ensure.NoError(t, storageapi.Flush(v.path(""), begun.Devices))
		call(h, storageapi.Seal, v.slot)
		ensure.NoError(t, v.commit(next))
		h.wantCapture(next)
	})
}
