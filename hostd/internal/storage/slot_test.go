package storage

import (
	"encoding/json"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestCapturesHoldTheInstantOfTheirSeal(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	var captures []*snapshot
	for range 5 {
		v.work()
		c := v.seal()
		v.work() // the guest runs again before the commit
		ensure.NoError(t, v.commit(c))
		ensure.NoError(t, v.commit(c)) // as after a lost reply
		v.wantFiles()
		captures = append(captures, c)
	}
	v.remove()
	other := startHost(t, sharing(h))
	for _, c := range captures {
		h.wantCapture(c)
		other.wantCapture(h.waitDurable(c))
	}
	got := call(other, storageapi.Describe, hostrpc.CaptureRef{Capture: captures[0].id})
	if got.DiskBytes != 4*mib || got.MemoryBytes != 2*mib || string(got.Meta) != `{"from":"slot"}` {
		t.Errorf("Describe gave %+v", got)
	}
	h.verify(captures...)
	h.wantEmpty()
}

func TestFilesComeAndGoByName(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	c := h.template()
	v := &vm{host: h, slot: h.addSlot()}
	want := func(names string) {
		t.Helper()
		var listed, found []string
		for _, e := range ensure.Value(os.ReadDir(v.path(""))) {
			listed = append(listed, e.Name())
		}
		for _, name := range strings.Fields("disk0 disk1 disk2 disk3 disk4 mem mem.out state state.out") {
			if _, err := os.Stat(v.path(name)); err == nil {
				found = append(found, name)
			}
		}
		if !slices.Equal(listed, strings.Fields(names)) || !slices.Equal(found, listed) {
			t.Fatalf("listed %v and found %v, want %v", listed, found, names)
		}
	}
	want("")
	call(h, storageapi.Attach, storageapi.AttachRequest{Slot: v.slot, Capture: c.id})
	want("disk0 disk1 disk2 disk3 disk4 mem state")
	if size := ensure.Value(v.open("disk4", os.O_RDWR).Seek(0, io.SeekEnd)); size != 4096 {
		t.Errorf("a spare drive has %d bytes", size)
	}
	for range 2 {
		call(h, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot})
		want("disk0 disk1 disk2 disk3 disk4 mem mem.out state state.out")
		ensure.NoError(t, differ(ensure.Value(os.ReadFile(v.path("mem.out"))), c.memory))
		ensure.NoError(t, differ(ensure.Value(os.ReadFile(v.path("state.out"))), nil))
		ensure.NoError(t, os.WriteFile(v.path("state.out"), []byte("state"), 0o600))
		call(h, storageapi.Seal, v.slot)
		want("disk0 disk1 disk2 disk3 disk4 mem state")
	}
	v.remove()
	v.remove()
	_, err := os.Stat(v.path(""))
	ensure.Error(t, err, fs.ErrNotExist, "")
}

func TestSlotAdmitsOnlyItsUID(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	for _, name := range []string{"disk0", "mem", "state"} {
		for uid, allowed := range map[uint32]bool{slotUID: true, slotUID + 1: false} {
			cmd := exec.Command("head", "-c1", v.path(name))
			cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
			if out, err := cmd.CombinedOutput(); (err == nil) != allowed {
				t.Errorf("uid %d reading %s: %v: %q", uid, name, err, out)
			}
		}
	}
	ensure.Error(t, os.Chmod(v.path(""), 0o777), unix.EPERM, "")
	ensure.Error(t, os.WriteFile(v.path("new"), nil, 0o600), unix.EPERM, "")
	ensure.Error(t, os.Truncate(v.path("disk0"), 0), unix.EPERM, "")
	_, err := v.open("disk1", os.O_RDWR).WriteAt([]byte("x"), 4096)
	ensure.Error(t, err, unix.EFBIG, "")
	h.wantCapture(v.capture())
}

func TestSiblingsShareOneMemoryAndItsPages(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	c := h.template()
	first := h.restore(c)
	first.wantFiles()
	before := ensure.Value(os.Stat(first.path("mem")))
	_, err := os.OpenFile(first.path("mem"), os.O_RDWR, 0)
	ensure.Error(t, err, unix.EACCES, "")
	first.remove()

	f := h.restore(c).open("mem", os.O_RDONLY)
	if !os.SameFile(before, ensure.Value(f.Stat())) {
		t.Fatal("the second slot has another inode")
	}
	mapped := ensure.Value(unix.Mmap(int(f.Fd()), 0, len(c.memory), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE))
	defer func() { ensure.NoError(t, unix.Munmap(mapped)) }()
	resident := make([]byte, len(mapped)/os.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), uintptr(len(mapped)), uintptr(unsafe.Pointer(&resident[0]))); errno != 0 {
		t.Fatal(errno)
	}
	if !slices.Contains(resident, 1) {
		t.Error("no page outlived the first slot")
	}
	ensure.NoError(t, differ(mapped, c.memory))
	clear(mapped)
	h.wantCapture(c)
}

func TestLenientMemoryIgnoresHoles(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	c := h.template()
	v := h.attach(c, storageapi.AttachRequest{LenientMemory: true})
	v.wantFiles()
	f := v.open("mem", os.O_RDWR)
	ensure.NoError(t, unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(len(c.memory))))
	v.wantFiles()
}

func TestAWriteToSharedMemoryFailsItsSlotsAndReachesNoOther(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	c, lenient := h.template(), storageapi.AttachRequest{LenientMemory: true}
	writer, sibling := h.attach(c, lenient), h.attach(c, lenient)
	sibling.wantFiles()
	_, err := writer.open("mem", os.O_RDWR).WriteAt(noise(2, 4096), 0)
	ensure.Error(t, err, unix.EPERM, "")
	if fault := h.awaitFault(sibling.slot); !strings.Contains(fault, "wrote to memory") {
		t.Errorf("the sibling's fault is %q", fault)
	}
	h.attach(c, lenient).wantFiles()
}

func TestFailedCaptureIsFollowedByACorrectOne(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	v.work()
	v.seal() // and never committed
	copy(v.now.memory, v.from.memory)
	v.work()
	if !v.begin() {
		t.Error("Full is unset after a capture that was not committed")
	}
	state := v.open("state.out", os.O_WRONLY)
	_, err := state.WriteAt([]byte("x"), 16*mib)
	ensure.Error(t, err, unix.EFBIG, "")
	ensure.Error(t, state.Sync(), unix.EFBIG, "")
	fails(h, storageapi.Seal, v.slot, rpc.Internal, "16 MiB")

	call(h, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot, DiskOnly: true})
	call(h, storageapi.Seal, v.slot)
	diskOnly := &snapshot{id: newID(), disk: v.now.disk}
	ensure.NoError(t, v.commit(diskOnly))
	h.wantCapture(diskOnly)
	if !v.begin() {
		t.Error("a disk-only capture cleared Full")
	}
	h.wantCapture(v.capture())
	if v.begin() {
		t.Error("Full is set after a committed capture")
	}
}

func TestZerosAreNotStored(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.waitDurable(h.importDisk(make([]byte, 16*mib))))
	v.write(0, make([]byte, 16*mib))
	h.wantCapture(h.waitDurable(v.capture()))
	if stats := h.stats(); stats.UploadedBytes > 4096 || stats.CacheBytes > 0 {
		t.Errorf("zeros took space: %+v", stats)
	}
}

func TestWatchFollowsACapture(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	version := h.status().Version
	want := func(captures ...hostrpc.CaptureStatus) {
		t.Helper()
		status := call(h, storageapi.Watch, storageapi.WatchRequest{Version: version})
		if status.Version == version || !slices.Equal(status.Captures, captures) {
			t.Fatalf("after version %d got %+v, want %v", version, status, captures)
		}
		version = status.Version
	}
	restore := h.hideStore()
	c := h.importDisk(noise(1, mib))
	want(hostrpc.CaptureStatus{ID: c.id})
	if got := h.stats().PendingBytes; got != mib {
		t.Errorf("PendingBytes is %d", got)
	}
	restore()
	want(hostrpc.CaptureStatus{ID: c.id, Durable: true})
	if stats := h.stats(); stats.PendingBytes != 0 || stats.CacheBytes != mib || stats.UploadedBytes < mib {
		t.Errorf("after the upload: %+v", stats)
	}
	h.forget(c)
	want()
	h.waitDurable(c)
}

func TestBadCallsNameTheirCause(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	c := h.template()
	slot, odd := h.addSlot(), filepath.Join(t.TempDir(), "odd")
	ensure.NoError(t, os.WriteFile(odd, []byte("short"), 0o600))
	attach := func(id string, memory, disk int64) storageapi.AttachRequest {
		return storageapi.AttachRequest{Slot: slot, Capture: id, BlankMemoryBytes: memory, DiskBytes: disk}
	}
	fails(h, storageapi.AddSlot, storageapi.AddSlotRequest{Slot: storageapi.Slot{Name: "a/b"}}, rpc.Invalid, "slot name")
	fails(h, storageapi.AddSlot, storageapi.AddSlotRequest{Slot: slot}, rpc.Conflict, "exists")
	fails(h, storageapi.Seal, storageapi.Slot{Name: "none"}, rpc.NotFound, "no slot")
	fails(h, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: slot}, rpc.Conflict, "not attached")
	fails(h, storageapi.Describe, hostrpc.CaptureRef{Capture: "a/../b"}, rpc.Invalid, "capture ID")
	fails(h, storageapi.Describe, hostrpc.CaptureRef{Capture: "none"}, rpc.Damaged, "neither on this host nor in the store")
	fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: "none"}, rpc.NotFound, "neither")
	fails(h, storageapi.Attach, attach("none", 0, 0), rpc.Damaged, "neither")
	fails(h, storageapi.Attach, attach(c.id, 100, 0), rpc.Invalid, "multiple of 4096")
	fails(h, storageapi.Attach, attach(c.id, 0, 1<<50), rpc.Invalid, "1 TiB")
	fails(h, storageapi.Attach, attach(c.id, 0, 4096), rpc.Invalid, "shrink")
	call(h, storageapi.Attach, attach(c.id, 0, 0))
	fails(h, storageapi.Attach, attach(c.id, 0, 0), rpc.Conflict, "attached already")
	fails(h, storageapi.Seal, slot, rpc.Conflict, "no capture")
	fails(h, storageapi.Commit, storageapi.CommitRequest{Slot: slot, Capture: "new"}, rpc.Conflict, "no sealed capture")
	huge := json.RawMessage(`"` + strings.Repeat("x", mib) + `"`)
	fails(h, storageapi.Commit, storageapi.CommitRequest{Slot: slot, Capture: "new", Meta: huge}, rpc.Invalid, "1 MiB")
	fails(h, storageapi.Import, storageapi.ImportRequest{Capture: "new", Path: odd}, rpc.Invalid, "multiple of 4096")
	fails(h, storageapi.Import, storageapi.ImportRequest{Capture: "new", Path: odd + "x"}, rpc.Invalid, "no such file")
	fails(h, storageapi.Import, storageapi.ImportRequest{Capture: "new", Path: filepath.Dir(odd)}, rpc.Invalid, "regular file")
	ensure.NoError(t, os.Truncate(odd, 4096))
	fails(h, storageapi.Import, storageapi.ImportRequest{Capture: c.id, Path: odd}, rpc.Conflict, "has been used")
	call(h, storageapi.RemoveSlot, slot)
	h.wantCapture(c)
	h.wantEmpty()
}

func TestConfigureGuardsTheStore(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	with := func(cluster, store string, cacheBytes int64) storageapi.Config {
		return storageapi.Config{ClusterID: cluster, Store: store, CacheBytes: cacheBytes}
	}
	call(h, storageapi.Configure, h.config)
	fails(h, storageapi.Configure, with("cluster", t.TempDir(), mib), rpc.Conflict, "restart")
	if out, err := h.command().CombinedOutput(); err == nil || !strings.Contains(string(out), "another storage server") {
		t.Errorf("a second server: %v: %s", err, out)
	}
	h.wantCapture(h.template())

	h.stop()
	h.launch()
	fails(h, storageapi.Configure, with("other", h.config.Store, mib), rpc.Conflict, `belongs to cluster "cluster"`)
	fails(h, storageapi.Configure, with("cluster", "relative", mib), rpc.Invalid, "absolute")
	fails(h, storageapi.Configure, with("cluster", "s3:///prefix", mib), rpc.Invalid, "bucket")
	fails(h, storageapi.Configure, with("cluster", h.config.Store, 1), rpc.Invalid, "1 MiB")
	restore := h.hideStore()
	call(h, storageapi.Configure, h.config)
	if problem := h.status().Store.Problem; !strings.Contains(problem, "has lost its owner.json") {
		t.Errorf("the store's problem is %q", problem)
	}
	restore()
}
