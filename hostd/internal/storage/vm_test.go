package storage

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/testkit/ensure"
)

const slotUID = 1234

// snapshot is a capture, and what it must hold.
type snapshot struct {
	id                  string
	disk, memory, state []byte
}

// vm uses a slot's files as a VMM does, and knows what they must hold.
type vm struct {
	*host
	slot storageapi.Slot
	now  snapshot
	from *snapshot
	rand *rand.Rand

	devices []int // as of the last begin
}

// noise returns incompressible bytes that depend only on the seed.
func noise(seed uint64, n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(p)
	return p
}

// importDisk imports an image, with holes where whole mebibytes are zeros.
func (h *host) importDisk(disk []byte) *snapshot {
	h.t.Helper()
	f := ensure.Value(os.Create(filepath.Join(h.t.TempDir(), "image")))
	defer f.Close()
	ensure.NoError(h.t, f.Truncate(int64(len(disk))))
	for off := 0; off < len(disk); off += mib {
		if part := disk[off:min(off+mib, len(disk))]; bytes.Count(part, []byte{0}) < len(part) {
			ensure.Value(f.WriteAt(part, int64(off)))
		}
	}
	c := &snapshot{id: newID(), disk: disk}
	call(h, storageapi.Import, storageapi.ImportRequest{Capture: c.id, Path: f.Name(), Meta: json.RawMessage(`{"from":"image"}`)})
	return c
}

// template returns a durable capture with memory, made as a build makes one.
func (h *host) template() *snapshot {
	h.t.Helper()
	image := h.importDisk(slices.Concat(noise(1, mib), make([]byte, mib), bytes.Repeat([]byte("text"), mib/4)))
	v := h.attach(image, storageapi.AttachRequest{BlankMemoryBytes: 2 * mib, DiskBytes: 4 * mib})
	defer v.remove()
	v.work()
	c := v.seal()
	call(h, storageapi.Commit, storageapi.CommitRequest{Slot: v.slot, Capture: c.id, Shared: true})
	h.forget(h.waitDurable(c), h.waitDurable(image)) // or the image's manifest would be stored only by chance
	return c
}

func (h *host) addSlot() storageapi.Slot {
	h.t.Helper()
	slot := storageapi.Slot{Name: "slot-" + newID()}
	call(h, storageapi.AddSlot, storageapi.AddSlotRequest{Slot: slot, UID: slotUID, Block: h.block})
	return slot
}

func (h *host) attach(c *snapshot, req storageapi.AttachRequest) *vm {
	h.t.Helper()
	req.Slot, req.Capture = h.addSlot(), c.id
	call(h, storageapi.Attach, req)
	from := *c
	if req.BlankMemoryBytes > 0 {
		from.memory, from.state = make([]byte, req.BlankMemoryBytes), nil
	}
	disk := append(slices.Clone(c.disk), make([]byte, max(0, int(req.DiskBytes)-len(c.disk)))...)
	return &vm{
		host: h, slot: req.Slot, from: &from, now: snapshot{disk: disk, memory: slices.Clone(from.memory)},
		rand: rand.New(rand.NewPCG(uint64(len(c.state)), 1)),
	}
}

func (h *host) restore(c *snapshot) *vm {
	h.t.Helper()
	return h.attach(c, storageapi.AttachRequest{})
}

// wantCapture checks every byte of a capture.
func (h *host) wantCapture(c *snapshot) {
	h.t.Helper()
	v := h.restore(c)
	v.wantFiles()
	v.remove()
}

func (v *vm) remove() { call(v.host, storageapi.RemoveSlot, v.slot) }

func (v *vm) path(name string) string {
	return filepath.Join(v.dir, storageapi.MountName, v.slot.Name, name)
}

func (v *vm) open(name string, flag int) *os.File {
	v.t.Helper()
	f, err := os.OpenFile(v.path(name), flag, 0o600)
	ensure.NoError(v.t, err)
	v.t.Cleanup(func() { _ = f.Close() })
	return f
}

func (v *vm) wantFiles() {
	v.t.Helper()
	for name, want := range map[string][]byte{"disk0": v.now.disk, "mem": v.from.memory, "state": v.from.state} {
		got, err := os.ReadFile(v.path(name))
		if want == nil && os.IsNotExist(err) {
			continue
		}
		ensure.NoError(v.t, err)
		if err := differ(got, want); err != nil {
			v.t.Fatalf("%s: %v", name, err)
		}
	}
}

func (v *vm) write(off int, p []byte) {
	v.t.Helper()
	f := v.open("disk0", os.O_RDWR)
	defer f.Close()
	_, err := f.WriteAt(p, int64(off))
	ensure.NoError(v.t, err)
	ensure.NoError(v.t, f.Sync())
	copy(v.now.disk[off:], p)
}

// work changes some sectors of the disk, and discards others.
func (v *vm) work() {
	v.t.Helper()
	f := v.open("disk0", os.O_RDWR)
	defer f.Close()
	for _, mode := range []uint32{0, 0, unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE, 0, unix.FALLOC_FL_ZERO_RANGE, 0} {
		n := 512 * (1 + v.rand.IntN(200))
		off := 512 * v.rand.IntN((len(v.now.disk)-n)/512+1)
		if mode == 0 {
			v.write(off, noise(v.rand.Uint64(), n))
		} else {
			ensure.NoError(v.t, unix.Fallocate(int(f.Fd()), mode, int64(off), int64(n)))
			clear(v.now.disk[off : off+n])
		}
	}
}

// dump writes device state and some changed pages, some of them zeros, as Firecracker does.
func (v *vm) dump() {
	v.t.Helper()
	state := v.open("state.out", os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	defer state.Close()
	v.now.state = noise(v.rand.Uint64(), 1+v.rand.IntN(60000))
	ensure.Value(state.Write(v.now.state))
	ensure.NoError(v.t, state.Sync())
	memory := v.open("mem.out", os.O_WRONLY|os.O_CREATE)
	defer memory.Close()
	ensure.NoError(v.t, memory.Truncate(int64(len(v.now.memory))))
	for i := range 6 {
		p := noise(v.rand.Uint64(), 4096*(1+v.rand.IntN(32)))
		if i%3 == 2 {
			clear(p)
		}
		off := 4096 * v.rand.IntN((len(v.now.memory)-len(p))/4096+1)
		ensure.Value(memory.WriteAt(p, int64(off)))
		copy(v.now.memory[off:], p)
	}
	ensure.NoError(v.t, memory.Sync())
}

func (v *vm) begin() (full bool) {
	v.t.Helper()
	begun := call(v.host, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot, DiskOnly: v.now.memory == nil})
	v.devices = begun.Devices
	return begun.Full
}

// seal takes a capture up to its commit.
func (v *vm) seal() *snapshot {
	v.t.Helper()
	if v.begin(); v.now.memory != nil {
		v.dump()
	}
	ensure.NoError(v.t, storageapi.Flush(v.path(""), v.devices))
	call(v.host, storageapi.Seal, v.slot)
	return &snapshot{id: newID(), disk: slices.Clone(v.now.disk), memory: slices.Clone(v.now.memory), state: v.now.state}
}

func (v *vm) commit(c *snapshot) error {
	_, err := try(v.host, storageapi.Commit, storageapi.CommitRequest{Slot: v.slot, Capture: c.id, Meta: json.RawMessage(`{"from":"slot"}`)})
	return err
}

func (v *vm) capture() *snapshot {
	v.t.Helper()
	c := v.seal()
	ensure.NoError(v.t, v.commit(c))
	return c
}

// pause changes the disk, captures, and removes the slot.
func (v *vm) pause() *snapshot {
	v.t.Helper()
	v.work()
	defer v.remove()
	return v.capture()
}

// readInBackground reads a whole file, and compares it if that succeeds.
func (v *vm) readInBackground(name string, want []byte) <-chan error {
	result := make(chan error, 1)
	go func() {
		got, err := os.ReadFile(v.path(name))
		if !bytes.HasPrefix(want, got) || err == nil {
			err = differ(got, want)
		}
		result <- err
	}()
	return result
}
