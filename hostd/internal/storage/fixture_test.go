package storage

import (
	"bytes"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

var newFixture = flag.String("new-fixture", "", "write the current formats to this new directory under testdata/formats")

// fixtureCaptures returns what every fixture holds: "stored" is in its store, and
// "pending" was only on its host when the server stopped.
func fixtureCaptures() (stored, pending *snapshot) {
	// The disk fills two packs. Its first chunk does not compress, and it has a hole.
	disk := slices.Concat(noise(1, 64<<10), bytes.Repeat([]byte("warren\n\x00"), mib), make([]byte, mib))
	memory := slices.Concat(make([]byte, 8192), noise(2, 4096), make([]byte, 4096))
	stored = &snapshot{id: "stored", disk: disk, memory: memory, state: noise(3, 100)}
	pending = &snapshot{id: "pending", disk: slices.Clone(disk), memory: slices.Clone(memory), state: noise(4, 200)}
	copy(pending.disk, slices.Concat(noise(5, 4096), make([]byte, 8192)))
	copy(pending.memory, noise(6, 4096))
	return stored, pending
}

// A fixture is never changed or removed: what a release has written, every later one must open.
func TestFormatsOfEveryReleaseStillOpen(t *testing.T) {
	t.Parallel()
	if *newFixture != "" {
		writeFixture(t, filepath.Join("testdata", "formats", *newFixture))
	}
	for _, entry := range ensure.Value(os.ReadDir("testdata/formats")) {
		t.Run(entry.Name(), func(t *testing.T) {
			fixture := filepath.Join("testdata", "formats", entry.Name())
			h := startHost(t, func(h *host) {
				ensure.NoError(t, os.CopyFS(h.config.Store, os.DirFS(filepath.Join(fixture, "store"))))
				ensure.NoError(t, os.CopyFS(h.local(""), os.DirFS(filepath.Join(fixture, "host"))))
			})
			stored, pending := fixtureCaptures()
			if !h.holds(stored) || !h.holds(pending) {
				t.Errorf("the server holds %v", h.status().Captures)
			}
			if meta := call(h, storageapi.Describe, hostrpc.CaptureRef{Capture: stored.id}).Meta; string(meta) != `{"from":"slot"}` {
				t.Errorf("the metadata is %s", meta)
			}
			h.wantCapture(stored)
			h.wantCapture(pending)
			h.verify(stored, h.waitDurable(pending))
			h.wantEmpty()
		})
	}
}

func TestOlderReleaseLeavesANewerOnesCapturesAlone(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	restore := h.hideStore()
	c := h.importDisk(noise(1, mib))
	h.stop()
	restore()
	name := h.local("captures/" + c.id + ".pending")
	manifest := ensure.Value(os.ReadFile(name))
	ensure.NoError(t, os.WriteFile(name, bytes.Replace(manifest, []byte("capture 1"), []byte("capture 999"), 1), 0o600))
	h.launch()
	fails(h, storageapi.Configure, h.config, rpc.Damaged, "format version")
	ensure.NoError(t, os.WriteFile(name, manifest, 0o600))
	call(h, storageapi.Configure, h.config)
	h.wantCapture(c)
}

func writeFixture(t *testing.T, dir string) {
	h := startHost(t)
	stored, pending := fixtureCaptures()
	image := h.importDisk(stored.disk)
	v := h.attach(image, storageapi.AttachRequest{BlankMemoryBytes: int64(len(stored.memory))})
	v.begin()
	ensure.Value(v.open("mem.out", os.O_WRONLY).Write(stored.memory))
	ensure.Value(v.open("state.out", os.O_WRONLY).Write(stored.state))
	call(h, storageapi.Seal, v.slot)
	ensure.NoError(t, v.commit(stored))
	h.forget(image)
	h.collect(h.waitDurable(stored))
	restore := h.hideStore()
	v.write(0, pending.disk[:12288])
	writer, state := v.beginLayer(), v.open("state.out", os.O_WRONLY|os.O_TRUNC)
	ensure.NoError(t, writer.Write([]consecutive.Run{{First: 2, Count: 1}, {Count: 1}}, slices.Concat(pending.memory[8192:12288], pending.memory[:4096])),
		writer.Zero([]consecutive.Run{{First: 1, Count: 1}}), ensure.ErrorOf(state.Write(pending.state)))
	call(h, storageapi.Seal, v.slot)
	call(h, storageapi.Commit, storageapi.CommitRequest{Slot: v.slot, Capture: pending.id, BlockMap: writer.Finish()})
	h.stop()
	restore()
	ensure.NoError(t, os.CopyFS(filepath.Join(dir, "store"), os.DirFS(h.config.Store)))
	for _, name := range []string{"captures", "layers"} { // the cache may be discarded
		ensure.NoError(t, os.CopyFS(filepath.Join(dir, "host", name), os.DirFS(h.local(name))))
	}
}
