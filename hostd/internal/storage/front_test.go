package storage

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storage/ublk"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testsize"
)

// noUblk loads the driver only in the lab, which is thrown away.
var noUblk = sync.OnceValue(func() error {
	if testsize.Lab() {
		if out, err := exec.Command("modprobe", "ublk_drv").CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
	}
	return ublk.Check()
})

func frontEnd(t testing.TB, block storageapi.Block) func(*host) {
	if block == storageapi.Ublk && noUblk() != nil {
		if testsize.Lab() {
			t.Fatal(noUblk())
		}
		t.Skipf("the lab runs this: %v", noUblk())
	}
	return func(h *host) { h.block = block }
}

// TestFrontEndsConform holds each front end to a plain array of bytes.
func TestFrontEndsConform(t *testing.T) {
	t.Parallel()
	for _, block := range []storageapi.Block{storageapi.FUSE, storageapi.Ublk} {
		t.Run(string(block), func(t *testing.T) {
			for name, test := range map[string]func(*testing.T, *host){
				"RequestsAndCaptures": conformRequests, "SealUnderWrites": conformSeal, "Access": conformAccess,
				"ExtraDrives": conformDrives, "Outage": conformOutage, "ServerDeath": conformDeath,
			} {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					test(t, startHost(t, frontEnd(t, block)))
				})
			}
		})
	}
}

// aligned returns a buffer that direct I/O accepts.
func aligned(t testing.TB, n int) []byte {
	p := ensure.Value(unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	t.Cleanup(func() { ensure.NoError(t, unix.Munmap(p)) })
	return p
}

// kernelName returns the directory in sysfs of a drive that is a device, and otherwise nothing.
func (v *vm) kernelName(drive string) string {
	var st unix.Stat_t
	ensure.NoError(v.t, unix.Stat(v.path(drive), &st))
	if isDevice := st.Mode&unix.S_IFMT == unix.S_IFBLK; isDevice != (v.block == storageapi.Ublk) {
		v.t.Fatalf("%s has mode %o under %s", drive, st.Mode, v.block)
	} else if !isDevice {
		return ""
	}
	return ensure.Value(filepath.EvalSymlinks(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(st.Rdev), unix.Minor(st.Rdev))))
}

func wantNoDevice(t testing.TB, kernelName string) {
	t.Helper()
	if kernelName == "" {
		return
	}
	for _, path := range []string{kernelName, "/sys/class/ublk-char/" + strings.Replace(filepath.Base(kernelName), "ublkb", "ublkc", 1)} {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s remains: %v", path, err)
		}
	}
}

// conformRequests mixes cached and direct requests, and never syncs: a capture must need no flush
// from the guest.
func conformRequests(t *testing.T, h *host) {
	c := h.waitDurable(h.importDisk(noise(1, 3*mib)))
	h.restartCold()
	buffer := aligned(t, 2*mib)
	for range 2 {
		v := h.attach(c, storageapi.AttachRequest{DiskBytes: int64(len(c.disk)) + mib + 4096})
		name := v.kernelName("disk0")
		files := []*os.File{v.open("disk0", os.O_RDWR), v.open("disk0", os.O_RDWR|unix.O_DIRECT)}
		if size := ensure.Value(files[0].Seek(0, io.SeekEnd)); size != int64(len(v.now.disk)) {
			t.Fatalf("the drive has %d bytes, and should have %d", size, len(v.now.disk))
		}
		var captures []*snapshot
		for i := range 150 {
			n := 512 * (1 + v.rand.IntN([]int{8, 8, 64, len(buffer) / 512}[v.rand.IntN(4)]))
			off := 512 * v.rand.IntN((len(v.now.disk)-n)/512+1)
			f, p, model := files[v.rand.IntN(2)], buffer[:n], v.now.disk[off:off+n]
			switch op := v.rand.IntN(8); op {
			case 0, 1:
				ensure.NoError(t, unix.Fallocate(int(f.Fd()), []uint32{unix.FALLOC_FL_PUNCH_HOLE, unix.FALLOC_FL_ZERO_RANGE}[op]|unix.FALLOC_FL_KEEP_SIZE, int64(off), int64(n)))
				clear(model)
			case 2, 3, 4:
				copy(model, noise(v.rand.Uint64(), n))
				ensure.Value(f.WriteAt(p[:copy(p, model)], int64(off)))
			default:
				ensure.Value(f.ReadAt(p, int64(off)))
				ensure.NoError(t, differ(p, model))
			}
			if i%50 == 49 {
				copy(v.now.disk, noise(v.rand.Uint64(), 100))
				ensure.Value(files[0].WriteAt(v.now.disk[:100], 0))
				captures = append(captures, v.capture())
			}
		}
		if _, err := files[0].WriteAt(buffer[:512], int64(len(v.now.disk))); err == nil {
			t.Error("a write past the end succeeded")
		}
		ensure.NoError(t, files[0].Sync())
		v.wantFiles()
		v.remove()
		if _, err := files[1].ReadAt(buffer[:512], 0); err == nil {
			t.Error("a drive can be read after the removal of its slot")
		}
		wantNoDevice(t, name)
		for _, c = range captures {
			h.wantCapture(c)
		}
	}
}

// conformSeal has writers stamp their own blocks with rising numbers. A capture has, for each, a
// whole stamp that is no older than the seal's start and no newer than its end.
func conformSeal(t *testing.T, h *host) {
	const writers = 8
	v := h.restore(h.importDisk(make([]byte, writers*4096)))
	f := v.open("disk0", os.O_RDWR|unix.O_DIRECT)
	stamp := func(n uint64) []byte { return slices.Repeat(binary.LittleEndian.AppendUint64(nil, n), 512) }
	var done [writers]atomic.Uint64
	var stop atomic.Bool
	var writing sync.WaitGroup
	defer writing.Wait()
	defer stop.Store(true)
	for i := range done {
		p := aligned(t, 4096)
		writing.Go(func() {
			for !stop.Load() {
				if _, err := f.WriteAt(p[:copy(p, stamp(done[i].Load()+1))], int64(i)*4096); err != nil {
					t.Error(err)
					return
				}
				done[i].Add(1)
			}
		})
	}
	progress := func() (all [writers]uint64) {
		for i := range done {
			all[i] = done[i].Load()
		}
		return all
	}
	var after [writers]uint64
	for range 3 {
		ensure.Eventually(t, "the writers go on", func() bool { return done[0].Load() > after[0] })
		before := progress()
		c := v.seal()
		after = progress()
		ensure.NoError(t, v.commit(c))
		disk := ensure.Value(os.ReadFile(h.restore(c).path("disk0")))
		for i, block := range slices.Collect(slices.Chunk(disk, 4096)) {
			if n := binary.LittleEndian.Uint64(block); n < before[i] || n > after[i]+1 || !slices.Equal(block, stamp(n)) {
				t.Errorf("block %d begins with stamp %d, and should be all of one from %d to %d", i, n, before[i], after[i]+1)
			}
		}
	}
}

func conformAccess(t *testing.T, h *host) {
	disk := make([]byte, mib)
	copy(disk[446:], []byte{4: 0x83, 8: 8, 12: 100, 15: 0}) // a partition table, as any guest can write
	copy(disk[510:], []byte{0x55, 0xaa})
	v := h.restore(h.importDisk(disk))
	for uid, allowed := range map[uint32]bool{slotUID: true, slotUID + 1: false} {
		cmd := exec.Command("head", "-c1", v.path("disk0"))
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
		if out, err := cmd.CombinedOutput(); (err == nil) != allowed {
			t.Errorf("uid %d reading the drive: %v: %q", uid, err, out)
		}
	}
	if name := v.kernelName("disk0"); name != "" {
		if found := ensure.Value(filepath.Glob(name + "/*/partition")); len(found) > 0 {
			t.Errorf("the host has read the guest's partition table: %v", found)
		}
	}
}

func conformDrives(t *testing.T, h *host) {
	root, extra := h.importDisk(noise(1, mib)), h.importDisk(noise(2, 2*mib))
	composed := &snapshot{id: newID(), disk: root.disk}
	call(h, storageapi.Compose, storageapi.ComposeRequest{Capture: composed.id, From: root.id, Drives: []storageapi.DriveSource{
		{Index: 1, Capture: extra.id, ReadOnly: true}, {Index: 3, Capture: extra.id},
	}})
	v := h.restore(composed)
	names := []string{v.kernelName("disk1"), v.kernelName("disk3")}
	f, err := os.OpenFile(v.path("disk1"), os.O_RDWR, 0)
	if err == nil {
		_, err = f.WriteAt([]byte("changed"), 0)
		f.Close()
	}
	if mode := ensure.Value(os.Stat(v.path("disk1"))).Mode(); !errors.Is(err, fs.ErrPermission) || mode&0o222 != 0 {
		t.Errorf("the read-only drive has mode %v, and a write gave %v", mode, err)
	}
	ensure.Value(v.open("disk3", os.O_RDWR).WriteAt([]byte("changed"), mib))
	next := h.restore(v.capture())
	v.remove()
	changed := slices.Clone(extra.disk)
	copy(changed[mib:], "changed")
	for name, want := range map[string][]byte{"disk0": root.disk, "disk1": extra.disk, "disk2": make([]byte, 4096), "disk3": changed} {
		ensure.NoError(t, differ(ensure.Value(os.ReadFile(next.path(name))), want))
	}
	for _, name := range names {
		wantNoDevice(t, name)
	}
}

// blockedRead starts a read that must wait for the store, and returns once it is in the kernel.
func (v *vm) blockedRead(f *os.File, p []byte) <-chan error {
	threads, result := make(chan int), make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		threads <- unix.Gettid()
		_, err := f.ReadAt(p, 0)
		result <- err
	}()
	awaitBlocked(v.t, <-threads, unix.SYS_PREAD64, f.Fd())
	return result
}

func conformOutage(t *testing.T, h *host) {
	c := h.waitDurable(h.importDisk(noise(1, mib)))
	h.restartCold()
	v, p, other := h.attach(c, storageapi.AttachRequest{DiskBytes: 2 * mib}), aligned(t, 8192), aligned(t, 4096)
	f := v.open("disk0", os.O_RDWR|unix.O_DIRECT)
	restore := h.hideStore()
	read := v.blockedRead(f, p)
	ensure.Value(f.ReadAt(other, mib)) // a request that waits holds up no other
	restore()
	ensure.NoError(t, <-read)
	ensure.NoError(t, differ(p, c.disk[:len(p)]))

	// Data that is lost is an error and a fault, and never zeros.
	h.restartCold()
	v = h.restore(c)
	for _, pack := range ensure.Value(filepath.Glob(filepath.Join(h.config.Store, "layers", "*.pack"))) {
		ensure.NoError(t, os.Remove(pack))
	}
	f = v.open("disk0", os.O_RDWR|unix.O_DIRECT)
	read = v.blockedRead(f, p)
	if fault := h.awaitFault(v.slot); !strings.Contains(fault, "read disk0") {
		t.Errorf("the fault is %q", fault)
	}
	v.remove()
	ensure.Error(t, <-read, unix.EIO, "")
}

func conformDeath(t *testing.T, h *host) {
	c := h.waitDurable(h.importDisk(noise(1, mib)))
	h.restartCold()
	v := h.restore(c)
	name, cached, direct := v.kernelName("disk0"), v.open("disk0", os.O_RDWR), v.open("disk0", os.O_RDWR|unix.O_DIRECT)
	h.addSlot() // whose device has not started
	restore := h.hideStore()
	read := v.blockedRead(direct, aligned(t, 4096))
	ensure.Value(cached.WriteAt(noise(2, 4096), mib-4096))
	h.kill()
	if err := <-read; err == nil {
		t.Error("a read outlived the server")
	}
	if _, err := direct.WriteAt(aligned(t, 4096), 0); err == nil {
		t.Error("a write succeeded without the server")
	}
	restore()
	h.start()
	wantNoDevice(t, name)
	cached.Close()
	direct.Close()
	h.wantCapture(c)
}

func TestUblkThatCannotBeHadIsAnErrorOrFallsBack(t *testing.T) {
	t.Parallel()
	h := startHost(t, func(h *host) { h.env = append(h.env, "STORAGE_BLOCK=fuse") })
	if got := call(h, storageapi.DescribeBlock, rpc.Empty{}); !strings.Contains(got.NoUblk, "--block fuse") {
		t.Errorf("DescribeBlock gave %+v", got)
	}
	fails(h, storageapi.AddSlot, storageapi.AddSlotRequest{Slot: storageapi.Slot{Name: "a"}, Block: storageapi.Ublk}, rpc.Internal, "--block fuse")
	fails(h, storageapi.AddSlot, storageapi.AddSlotRequest{Slot: storageapi.Slot{Name: "a"}, Block: "nbd"}, rpc.Invalid, "auto, fuse or ublk")
	h.block = storageapi.Auto
	h.wantCapture(h.importDisk(noise(1, mib)))

	if h.stop(); noUblk() != nil {
		h.env = append(h.env, "STORAGE_BLOCK=ublk")
		if out, err := h.command().CombinedOutput(); err == nil || !strings.Contains(string(out), "--block ublk: "+noUblk().Error()) {
			t.Errorf("a server that must have ublk: %v: %s", err, out)
		}
	}
}

// cpuTime returns the nanoseconds that the server has run for.
func (h *host) cpuTime() int64 {
	var t unix.Timespec
	ensure.NoError(h.t, unix.ClockGettime(^int32(h.cmd.Process.Pid)<<3|2, &t)) // as clock_getcpuclockid gives it
	return t.Nano()
}

func BenchmarkFrontEnds(b *testing.B) {
	for _, block := range []storageapi.Block{storageapi.FUSE, storageapi.Ublk} {
		b.Run(string(block), func(b *testing.B) {
			h := startHost(b, frontEnd(b, block))
			f := h.restore(h.waitDurable(h.importDisk(noise(1, 64*mib)))).open("disk0", os.O_RDWR|unix.O_DIRECT)
			for _, action := range []string{"read", "write"} {
				for _, size := range []int{4096, mib} {
					b.Run(fmt.Sprintf("%s%dKiB", action, size>>10), func(b *testing.B) {
						p, do := aligned(b, size), map[string]func([]byte, int64) (int, error){"read": f.ReadAt, "write": f.WriteAt}[action]
						b.SetBytes(int64(copy(p, noise(2, size))))
						before := h.cpuTime()
						for b.Loop() {
							ensure.Value(do(p, int64(size*rand.IntN(64*mib/size))))
						}
						b.ReportMetric(float64(h.cpuTime()-before)/float64(b.N), "server-cpu-ns/op")
					})
				}
			}
		})
	}
}
