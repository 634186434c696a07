package storage

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/consecutive"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// beginLayer begins a capture with a memory layer, and writes its device state.
func (v *vm) beginLayer() *layer.Writer {
	v.t.Helper()
	incoming := call(v.host, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot, WantMemoryLayer: true}).MemoryLayer
	writer := ensure.Value(layer.OpenWriter(incoming.Path, incoming.Bytes))
	v.t.Cleanup(func() { _ = writer.Close() })
	v.now.state = noise(1, 1000)
	ensure.Value(v.open(storageapi.StateOutFile, os.O_WRONLY).Write(v.now.state))
	return writer
}

func (v *vm) commitLayer(writer *layer.Writer) (*snapshot, error) {
	call(v.host, storageapi.Seal, v.slot)
	c := &snapshot{id: newID(), disk: v.now.disk, memory: slices.Clone(v.now.memory), state: v.now.state}
	return c, ensure.ErrorOf(try(v.host, storageapi.Commit, storageapi.CommitRequest{Slot: v.slot, Capture: c.id, BlockMap: writer.Finish()}))
}

var firstBlock = []consecutive.Run{{Count: 1}}

func TestLentMemoryIsCapturedAsItsLastWritesLeftIt(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	writer := v.beginLayer()
	// Data and zeros cover each other, and the template's own data. Each writer has a part of the memory.
	const writers, blocks = 8, 2 * mib / 4096 / 8
	for range 12 {
		var writing sync.WaitGroup
		for w := range writers {
			first := v.rand.IntN(blocks - 24)
			runs := []consecutive.Run{{First: w*blocks + first, Count: 1 + v.rand.IntN(8)}, {First: w*blocks + first + 8, Count: 1 + v.rand.IntN(16)}}
			data, zero := noise(v.rand.Uint64(), 4096*consecutive.Total(runs)), v.rand.IntN(3) == 0
			writing.Go(func() {
				var err error
				if zero {
					clear(data)
					err = writer.Zero(runs)
				} else {
					err = writer.Write(runs, data)
				}
				if err != nil {
					t.Error(err)
				}
				for _, run := range runs {
					data = data[copy(v.now.memory[run.First*4096:run.End()*4096], data):]
				}
			})
		}
		writing.Wait()
	}
	for _, first := range []int{-1, writers * blocks} {
		ensure.Error(t, writer.Write([]consecutive.Run{{First: first, Count: 1}}, noise(1, 4096)), nil, "not within the memory")
	}
	ensure.Error(t, writer.Write(firstBlock, noise(1, 512)), nil, "are not 1 blocks")

	back := h.hideStore()
	c := ensure.Value(v.commitLayer(writer))
	h.wantCapture(c)
	h.stop()
	back()
	h.launch()
	call(h, storageapi.Configure, h.config)
	h.wantCapture(c)
	h.waitDurable(c)
	h.restartCold()
	h.wantCapture(c)
}

func TestAMemoryLayerIsCommittedOnlyWithItsOwnBlockMapAndAsTheOnlyMemory(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	abandoned := v.beginLayer()
	ensure.NoError(t, abandoned.Write(firstBlock, noise(1, 4096)))
	v.beginLayer()
	ensure.Error(t, ensure.ErrorOf(v.commitLayer(abandoned)), rpc.Invalid, "block map")

	both := v.beginLayer()
	ensure.NoError(t, both.Write(firstBlock, noise(1, 4096)))
	ensure.Value(v.open(storageapi.MemoryOutFile, os.O_WRONLY).Write(noise(2, 4096)))
	ensure.Error(t, ensure.ErrorOf(v.commitLayer(both)), rpc.Invalid, "both")
	if !v.begin() {
		t.Error("the capture after an abandoned layer is not full")
	}
	v.remove()
	h.wantEmpty()
}

func TestAnAbortedCaptureGivesItsRoomBackAtOnce(t *testing.T) {
	t.Parallel()
	h := startHost(t)
	v := h.restore(h.template())
	ensure.NoError(t, v.beginLayer().Write(firstBlock, noise(1, 4096)))
	ensure.Value(v.open(storageapi.MemoryOutFile, os.O_WRONLY).Write(noise(2, 4096)))
	call(h, storageapi.AbortCapture, v.slot)
	ensure.Eventually(t, "no layer has a file", func() bool { return len(ensure.Value(filepath.Glob(h.local("layers/*")))) == 0 })
}
