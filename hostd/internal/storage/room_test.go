package storage

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

const (
	smallDiskBytes = 24 * mib
	// greedyBytes is more than twice what that holds.
	greedyBytes = 56 * mib
)

// onSmallDisk gives the host a disk that is much smaller than its cache may be.
func onSmallDisk(h *host) { mountSized(h.t, h.local(""), smallDiskBytes) }

func (h *host) freeBytes() int64 {
	var fs unix.Statfs_t
	ensure.NoError(h.t, unix.Statfs(h.local(""), &fs))
	return int64(fs.Bavail) * fs.Bsize
}

func (h *host) awaitDisk(what string, holds func(storageapi.Disk) bool) {
	h.t.Helper()
	ensure.Eventually(h.t, what, func() bool { return holds(h.stats().Disk) })
}

func (h *host) awaitHeld(slots int) {
	h.t.Helper()
	h.awaitDisk(fmt.Sprint(slots, " slots wait"), func(d storageapi.Disk) bool { return d.Held == slots })
}

func (h *host) wantNoFault() {
	h.t.Helper()
	for _, s := range h.status().Slots {
		if s.Fault != "" {
			h.t.Fatalf("a slot has the fault %q", s.Fault)
		}
	}
}

// writeInBackground fills the start of the drive with noise.
func (v *vm) writeInBackground(size int) <-chan error {
	return v.writeAllInBackground(noise(v.rand.Uint64(), size))
}

func (v *vm) writeAllInBackground(data []byte) <-chan error {
	f, result := v.open("disk0", os.O_WRONLY), make(chan error, 1)
	copy(v.now.disk, data)
	go func() {
		var err error
		for off := 0; off < len(data) && err == nil; off += 128 << 10 {
			_, err = f.WriteAt(data[off:min(off+128<<10, len(data))], int64(off))
		}
		result <- err
	}()
	return result
}

func (h *host) greedy(from *snapshot) *vm {
	return h.attach(from, storageapi.AttachRequest{DiskBytes: greedyBytes})
}

func TestASlotWritesMoreThanTheDiskHoldsAndNoCollectionTakesIt(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk)
	other := startHost(t, sharing(h))
	template := h.template()
	v := h.greedy(template)
	for done, written := false, v.writeInBackground(greedyBytes); !done; {
		select {
		case err := <-written:
			ensure.NoError(t, err)
			done = true
		default:
		}
		ensure.Value(collect(func() []string { return nil }, other, h))
	}
	if moved := h.stats().Disk.MovedBytes; moved < greedyBytes-smallDiskBytes {
		t.Errorf("%d bytes were moved", moved)
	}
	v.wantFiles()
	paused := h.waitDurable(v.pause())
	other.wantCapture(paused)
	h.wantEmpty()
}

func TestCapturesAreOfOneInstantWhileDataIsMoved(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk)
	v := h.greedy(h.template())
	v.work()
	sealed := v.seal()
	// The guest runs on before the commit, and writes until the disk is short.
	written := v.writeInBackground(14 * mib)
	ensure.NoError(t, <-written)
	h.awaitDisk("the disk is short", func(d storageapi.Disk) bool { return d.Level >= storageapi.DiskMoving })
	call(h, storageapi.AskRoom, rpc.Empty{}) // which waits for a round
	ensure.NoError(t, v.commit(sealed))
	h.awaitDisk("data has been moved", func(d storageapi.Disk) bool { return d.MovedBytes > 0 })
	h.wantCapture(sealed)
	v.wantFiles()
}

func TestWithTheStoreDownOnlyTheLargestWriterWaits(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk)
	template := h.template()
	greedy, bystander := h.greedy(template), h.restore(template)
	bystander.wantFiles()
	restore := h.hideStore()
	written := greedy.writeInBackground(greedyBytes)
	h.awaitHeld(1)
	if disk := h.status().Stats.Disk; disk.Level != storageapi.DiskHolding {
		t.Errorf("the disk is %+v", disk)
	}

	bystander.write(0, noise(1, mib))
	bystander.wantFiles() // from what is left of the cache
	paused := bystander.pause()
	fails(h, storageapi.ReserveRoom, storageapi.ReserveRequest{Slot: greedy.slot, Bytes: mib}, rpc.Unavailable, "store")

	// A VMM stops its guest only once the writes in flight have ended.
	before := h.freeBytes()
	greedy.begin()
	ensure.Eventually(t, "a write ends", func() bool { return h.freeBytes() < before })
	call(h, storageapi.AbortCapture, greedy.slot)
	h.awaitHeld(1)

	restore()
	ensure.NoError(t, <-written)
	h.wantNoFault()
	greedy.wantFiles()
	h.wantCapture(h.waitDurable(paused))
}

func TestNothingIsMovedToAStoreOnTheSameDisk(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk, func(h *host) { h.config.Store = h.local("store") })
	template := h.template()
	greedy, bystander := h.greedy(template), h.restore(template)
	written := greedy.writeAllInBackground(bytes.Repeat([]byte("text"), greedyBytes/4)) // so that a move would show, by succeeding
	h.awaitHeld(1)
	h.wantCapture(h.waitDurable(bystander.pause()))
	if moved := h.stats().Disk.MovedBytes; moved > 0 {
		t.Fatalf("%d bytes were moved", moved)
	}
	greedy.remove()
	ensure.Error(t, <-written, nil, "")
}

func TestRemovingAHeldSlotEndsItsWaitAndFreesTheDisk(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk)
	v := h.greedy(h.template())
	defer h.hideStore()()
	written := v.writeInBackground(greedyBytes)
	h.awaitHeld(1)
	version := h.status().Version
	v.remove()
	ensure.Error(t, <-written, nil, "")
	h.awaitDisk("there is room", func(d storageapi.Disk) bool { return d.Level == storageapi.DiskNormal && d.Held == 0 })
	call(h, storageapi.Watch, storageapi.WatchRequest{Version: version})
}

func TestAWriteWaitsWhileAnotherProgramFillsTheDisk(t *testing.T) {
	t.Parallel()
	first := startHost(t)
	template := first.template()
	h := startHost(t, sharing(first), onSmallDisk)
	v := h.restore(template)
	free := fill(t, h.local(""))
	written := v.writeInBackground(4 * mib)
	h.awaitHeld(1)
	h.awaitDisk("the disk is full", func(d storageapi.Disk) bool { return d.Level == storageapi.DiskFull })
	fails(h, storageapi.AskRoom, rpc.Empty{}, rpc.Busy, "no room")
	fails(h, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot}, rpc.Internal, "no space left on device")
	free()
	ensure.NoError(t, <-written)
	h.wantNoFault()
	v.wantFiles()
}

// Running out of inodes is a lack of room that no reading shows.
func TestAWriteThatTheFileSystemRefusesIsTriedAgain(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk)
	v := h.restore(h.template())
	ensure.Eventually(t, "the uploaded layers' files are gone", func() bool { return len(files(h.local("layers"))) == 0 })
	ensure.NoError(t, unix.Mount("", h.local(""), "", unix.MS_REMOUNT, "nr_inodes=64"))
	for i := 0; os.WriteFile(h.local(fmt.Sprint("filler", i)), nil, 0o600) == nil; i++ {
	}
	written := v.writeInBackground(mib)
	h.awaitHeld(1)
	ensure.NoError(t, unix.Mount("", h.local(""), "", unix.MS_REMOUNT, "nr_inodes=1000"))
	ensure.NoError(t, <-written)
	h.wantNoFault()
	v.wantFiles()
}

func TestTheCacheLeavesRoomAndGivesItBack(t *testing.T) {
	t.Parallel()
	first := startHost(t)
	large := first.waitDurable(first.importDisk(noise(1, smallDiskBytes+4*mib)))
	h := startHost(t, sharing(first), onSmallDisk)
	h.wantCapture(large)
	if cached, free := h.stats().CacheBytes, h.freeBytes(); cached < smallDiskBytes/2 || free < smallDiskBytes/3 {
		t.Fatalf("%d bytes are cached, and %d are free", cached, free)
	}
	ensure.NoError(t, os.WriteFile(h.local("filler"), make([]byte, smallDiskBytes/3), 0o600))
	ensure.Eventually(t, "the cache has shrunk", func() bool { return h.freeBytes() > smallDiskBytes/5 })
	h.wantCapture(large)

	ensure.NoError(t, os.Remove(h.local("filler")))
	ensure.Eventually(t, "the cache has grown again", func() bool {
		h.wantCapture(large)
		return h.stats().CacheBytes > smallDiskBytes/2
	})
}

func TestAnImportMayBeLargerThanTheDisk(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk)
	c := h.waitDurable(h.importDisk(noise(1, greedyBytes)))
	h.collect()
	h.verify(c)
	h.wantCapture(c)
}

func TestAReservationFreesRoomForACapture(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk)
	template := h.template()
	writer, pausing := h.greedy(template), h.restore(template)
	ensure.NoError(t, <-writer.writeInBackground(smallDiskBytes/2))
	const wanted = smallDiskBytes * 3 / 4
	call(h, storageapi.ReserveRoom, storageapi.ReserveRequest{Slot: pausing.slot, Bytes: wanted})
	if free := h.freeBytes(); free < wanted {
		t.Errorf("%d bytes are free", free)
	}
	pausing.pause()
	h.awaitDisk("the reservation has gone with its slot", func(d storageapi.Disk) bool { return d.AvailableBytes > smallDiskBytes/2 })
	writer.wantFiles()
	fails(h, storageapi.ReserveRoom, storageapi.ReserveRequest{Slot: writer.slot, Bytes: -1}, rpc.Invalid, "reservation")
	fails(h, storageapi.ReserveRoom, storageapi.ReserveRequest{Slot: h.addSlot(), Bytes: mib}, rpc.Conflict, "not attached")
}

func TestHostdsFilesGetRoomThatTheCacheHadButNotAllOfIt(t *testing.T) {
	t.Parallel()
	h := startHost(t, onSmallDisk)
	image := h.waitDurable(h.importDisk(noise(1, smallDiskBytes)))
	h.wantCapture(image)
	file := ensure.Value(os.Create(h.local("spool")))
	defer file.Close()
	room, piece, size := storageapi.FileRoom{Storage: h.client}, make([]byte, 64<<10), 0
	var err error
	for err = room.Take(context.Background(), len(piece)); err == nil; err = room.Take(context.Background(), len(piece)) {
		size += ensure.Value(file.Write(piece))
	}
	if ensure.Error(t, err, rpc.Busy, "no room"); size < smallDiskBytes*2/3 {
		t.Errorf("the file got only %d bytes", size)
	}
	v := h.restore(image)
	v.write(0, noise(2, mib))
	call(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: v.pause().id})
}

func TestAFailedCommitGivesItsRoomBackAtOnce(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	template := h.template()
	v := h.restore(template)
	noFiles := func() bool { return len(files(h.local("layers"))) == 0 }
	taken := v.seal()
	taken.id = template.id
	ensure.Error(t, v.commit(taken), rpc.Conflict, "has been used")
	ensure.Eventually(t, "the memory that the VMM wrote is gone", noFiles)

	writer := v.beginLayer()
	ensure.NoError(t, writer.Write(firstBlock, noise(1, 4096)))
	call(h, storageapi.Seal, v.slot)
	fails(h, storageapi.Commit, storageapi.CommitRequest{Slot: v.slot, Capture: template.id, BlockMap: writer.Finish()}, rpc.Conflict, "has been used")
	ensure.Eventually(t, "the memory that hostd copied is gone", noFiles)
}
