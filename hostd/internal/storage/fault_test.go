package storage

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// spoil changes a byte in every kibibyte of a file.
func spoil(t testing.TB, name string) {
	t.Helper()
	data := ensure.Value(os.ReadFile(name))
	for i := 100; i < len(data); i += 1024 {
		data[i] ^= 1
	}
	ensure.NoError(t, os.WriteFile(name, data, 0o600))
}

// mountSmall puts a file system of a few mebibytes at dir.
func mountSmall(t testing.TB, dir string) { mountSized(t, dir, 16*mib) }

func mountSized(t testing.TB, dir string, bytes int) {
	t.Helper()
	ensure.NoError(t, os.MkdirAll(dir, 0o700))
	ensure.NoError(t, unix.Mount("small", dir, "tmpfs", 0, fmt.Sprint("size=", bytes)))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
}

// fill uses up the file system of dir, and returns what frees it.
func fill(t testing.TB, dir string) (free func()) {
	t.Helper()
	name := filepath.Join(dir, "filler")
	ensure.Error(t, os.WriteFile(name, make([]byte, 32*mib), 0o600), unix.ENOSPC, "")
	return func() { ensure.NoError(t, os.Remove(name)) }
}

// awaitBlocked waits until a thread is in a system call on a descriptor.
func awaitBlocked(t testing.TB, thread, number int, fd uintptr) {
	t.Helper()
	ensure.Eventually(t, "the read waits", func() bool {
		text, _ := os.ReadFile("/proc/" + strconv.Itoa(thread) + "/syscall")
		return strings.HasPrefix(string(text), fmt.Sprintf("%d %#x ", number, fd))
	})
}

func TestReadWaitsOutAnOutageThroughSignals(t *testing.T) {
	t.Parallel()
	h := startHost(t, outageLimit(time.Hour))
	c := h.template()
	h.restartCold()
	v := h.restore(c)
	restore := h.hideStore()

	f, got := v.open("disk0", os.O_RDONLY), make([]byte, mib)
	thread, result := make(chan int), make(chan error)
	go func() {
		runtime.LockOSThread()
		thread <- unix.Gettid()
		_, err := unix.Pread(int(f.Fd()), got, 0) // which, unlike package os, does not retry
		result <- err
	}()
	tid := <-thread
	awaitBlocked(t, tid, unix.SYS_PREAD64, f.Fd())
	ensure.NoError(t, unix.Tgkill(os.Getpid(), tid, unix.SIGURG))
	memory := v.readInBackground("mem", c.memory)

	// A VMM that is killed meanwhile must be able to exit.
	victim := exec.Command("dd", "bs=1M")
	victim.Stdin = v.open("disk0", os.O_RDONLY)
	ensure.NoError(t, victim.Start())
	awaitBlocked(t, victim.Process.Pid, unix.SYS_READ, 0)
	ensure.NoError(t, victim.Process.Kill())
	_ = victim.Wait()

	v.write(3*mib, noise(5, 4096))
	during := v.capture()
	restore()
	ensure.NoError(t, <-result)
	ensure.NoError(t, differ(got, c.disk[:mib]))
	ensure.NoError(t, <-memory)
	if fault := h.status().Slots[0].Fault; fault != "" {
		t.Errorf("the slot has the fault %q", fault)
	}
	h.verify(h.waitDurable(during))
}

func TestLongOutageFaultsOnlyTheSlotsThatRead(t *testing.T) {
	t.Parallel()
	h := startHost(t, outageLimit(200*time.Millisecond))
	image := h.importDisk(noise(1, mib))
	v := h.attach(image, storageapi.AttachRequest{BlankMemoryBytes: mib})
	c := v.pause()
	ensure.Eventually(t, "the capture is durable", func() bool {
		_, err := try(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.id})
		return err == nil
	})
	h.restartCold()
	bystander := h.attach(c, storageapi.AttachRequest{Copying: true}) // so that nothing is fetched ahead
	readers := map[string]*vm{"disk0": h.restore(c), "mem": h.restore(c)}
	restore := h.hideStore()
	for name, v := range readers {
		result := v.readInBackground(name, map[string][]byte{"disk0": c.disk, "mem": c.memory}[name])
		if fault := h.awaitFault(v.slot); !strings.Contains(fault, "read "+name+": the store has been unavailable") {
			t.Errorf("the fault is %q", fault)
		}
		v.begin()
		fails(h, storageapi.Seal, v.slot, rpc.Unavailable, "store")
		v.remove()
		if err := <-result; err == nil || strings.Contains(err.Error(), "differ") {
			t.Errorf("reading %s gave %v", name, err)
		}
	}
	pending := h.importDisk(noise(2, mib))
	fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: pending.id}, rpc.Unavailable, "owner record")
	fails(h, storageapi.Describe, hostrpc.CaptureRef{Capture: "other"}, rpc.Unavailable, "unavailable")
	fails(h, hostrpc.Verify, hostrpc.CaptureList{Captures: []string{c.id}}, rpc.Unavailable, "unavailable")
	h.wantCapture(pending)
	restore()
	if fault := h.status().Slots[0].Fault; fault != "" {
		t.Errorf("the bystander has the fault %q", fault)
	}
	bystander.wantFiles()
}

func TestDamagedCacheIsFetchedAgain(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	c := h.waitDurable(h.importDisk(noise(1, 2*mib)))
	wantFetched := func(some bool) {
		t.Helper()
		before := h.stats().FetchedBytes
		h.wantCapture(c)
		if got := h.stats().FetchedBytes - before; got >= 2*mib != some {
			t.Fatalf("fetched %d bytes", got)
		}
	}
	wantFetched(false)
	spoil(t, h.local("cache/chunks.v1"))
	wantFetched(true)
	h.kill()
	h.start()
	wantFetched(false)
	h.stop()
	spoil(t, h.local("cache/chunks.v1"))
	h.start()
	wantFetched(true)
	h.stop()
	ensure.NoError(t, os.WriteFile(h.local("cache/table.v1"), noise(3, 4000), 0o600))
	h.start()
	wantFetched(true)
}

func TestDamagedStoreIsReportedAndNeverRead(t *testing.T) {
	t.Parallel()
	remove := func(t testing.TB, name string) { ensure.NoError(t, os.Remove(name)) }
	cut := func(t testing.TB, name string) { ensure.NoError(t, os.Truncate(name, 60)) }
	for how, damage := range map[string]func(testing.TB, string){"spoiled": spoil, "missing": remove, "cut": cut} {
		for what, pattern := range map[string]string{"pack": "layers/*.pack", "index": "layers/*.index", "manifest": "captures/*"} {
			t.Run(how+" "+what, func(t *testing.T) {
				t.Parallel()
				h := startHost(t)
				c := h.waitDurable(h.importDisk(noise(1, mib)))
				h.forget(c)
				name := ensure.Value(filepath.Glob(filepath.Join(h.config.Store, pattern)))[0]
				damage(t, name)
				key := ensure.Value(filepath.Rel(h.config.Store, name))
				problems := call(h, hostrpc.Verify, hostrpc.CaptureList{Captures: []string{c.id}}).Problems
				if len(problems) != 1 || problems[0].Object != key || problems[0].Capture != c.id {
					t.Errorf("Verify gave %+v, want a problem with %s", problems, key)
				}
				h.restartCold()
				if what == "pack" {
					v := h.restore(c)
					result := v.readInBackground("disk0", c.disk)
					if fault := h.awaitFault(v.slot); !strings.Contains(fault, key) {
						t.Errorf("the fault is %q", fault)
					}
					v.remove()
					ensure.Error(t, <-result, unix.EIO, "")
				} else {
					fails(h, storageapi.Attach, storageapi.AttachRequest{Slot: h.addSlot(), Capture: c.id}, rpc.Damaged, c.id)
				}
				h.wantEmpty()
			})
		}
	}
}

func TestFullDiskFailsACaptureAndNothingElse(t *testing.T) {
	t.Parallel()
	first := startHost(t)
	c := first.template()
	h := startHost(t, sharing(first), func(h *host) { mountSmall(t, h.local("")) })
	v := h.restore(c)
	v.write(0, noise(7, 8192))

	free := fill(t, h.local(""))
	v.wantFiles() // with no room to cache
	v.begin()
	_, err := v.open("mem.out", os.O_WRONLY).WriteAt(noise(8, 4096), 0)
	ensure.Error(t, err, unix.ENOSPC, "")
	fails(h, storageapi.Seal, v.slot, rpc.Internal, "no space left on device")
	free()

	failed := v.seal()
	copy(v.now.memory, v.from.memory)
	free = fill(t, h.local(""))
	ensure.Error(t, v.commit(failed), rpc.Internal, "no space left on device")
	if held := h.status().Captures; len(held) > 0 {
		t.Errorf("the failed capture is held: %v", held)
	}
	v.wantFiles()
	free()
	good := h.waitDurable(v.capture())
	first.wantCapture(good)
}

func TestUploadOutlastsAFullStore(t *testing.T) {
	t.Parallel()
	h := startHost(t, outageLimit(200*time.Millisecond), func(h *host) { mountSmall(t, h.config.Store) })
	free := fill(t, h.config.Store)
	c := h.importDisk(noise(1, mib))
	fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.id}, rpc.Unavailable, "no space left on device")
	free()
	ensure.Eventually(t, "the capture is durable", func() bool { return h.status().Captures[0].Durable })
	h.verify(c)
	h.wantEmpty()
}

func TestSmallCacheStaysInItsBound(t *testing.T) {
	t.Parallel()
	const bound = 2 * mib
	h := startHost(t, func(h *host) { h.config.CacheBytes = bound })
	restore := h.hideStore()
	c := h.importDisk(noise(1, 10*bound))
	h.wantCapture(c) // nothing that is only here has been evicted
	restore()
	h.waitDurable(c)
	var results []<-chan error
	for range 4 {
		results = append(results, h.restore(c).readInBackground("disk0", c.disk))
	}
	for _, result := range results {
		ensure.NoError(t, <-result)
		var size int64
		for name := range files(h.local("cache")) {
			size += ensure.Value(os.Stat(h.local("cache/" + name))).Size()
		}
		if cached := h.stats().CacheBytes; size > bound || cached > bound || cached < bound/2 {
			t.Errorf("the cache holds %d bytes in files of %d", cached, size)
		}
	}
	ensure.Eventually(t, "only the cache is left", func() bool { return len(files(h.local("layers"))) == 0 })
}
