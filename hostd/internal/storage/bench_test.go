package storage

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

// median reports the median time of step, which prepares and cleans up outside what it times.
func median(b *testing.B, step func(timed func(func()))) {
	var times []time.Duration
	for b.Loop() {
		step(func(f func()) {
			start := time.Now()
			f()
			times = append(times, time.Since(start))
		})
	}
	slices.Sort(times)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(times[len(times)/2].Nanoseconds())/1e3, "median-µs")
}

func BenchmarkEmptyCall(b *testing.B) {
	h := startHost(b)
	median(b, func(timed func(func())) { timed(func() { call(h, storageapi.ReadStats, rpc.Empty{}) }) })
}

func BenchmarkAttach(b *testing.B) {
	h := startHost(b)
	c := h.template()
	median(b, func(timed func(func())) {
		req := storageapi.AttachRequest{Slot: h.addSlot(), Capture: c.id, DiskBytes: 8 << 30}
		timed(func() { call(h, storageapi.Attach, req) })
		call(h, storageapi.RemoveSlot, req.Slot)
	})
}

func BenchmarkSealAndCommit(b *testing.B) {
	for _, written := range []int{1, 1024} {
		b.Run(fmt.Sprintf("%dMiB", written), func(b *testing.B) {
			h := startHost(b)
			c, data := h.template(), noise(1, mib)
			median(b, func(timed func(func())) {
				v := &vm{host: h, slot: h.addSlot()}
				call(h, storageapi.Attach, storageapi.AttachRequest{Slot: v.slot, Capture: c.id, DiskBytes: 8 << 30})
				f := v.open("disk0", os.O_WRONLY)
				for range written {
					ensure.Value(f.Write(data))
				}
				v.begin()
				next := &snapshot{id: newID()}
				timed(func() {
					call(h, storageapi.Seal, v.slot)
					ensure.NoError(b, v.commit(next))
				})
				v.remove()
				h.forget(next)
			})
		})
	}
}

func BenchmarkWrite64MiBOfMemory(b *testing.B) {
	for _, run := range []int{mib, 16 << 10} {
		for _, target := range []string{"mem.out", "plain", "plain+fsync"} {
			b.Run(fmt.Sprintf("%dKiB/%s", run>>10, target), func(b *testing.B) {
				h := startHost(b)
				v, data := h.attach(h.template(), storageapi.AttachRequest{BlankMemoryBytes: 128 * mib}), noise(1, run)
				median(b, func(timed func(func())) {
					name := filepath.Join(h.dir, newID())
					if v.begin(); target == "mem.out" {
						name = v.path(target)
					}
					f := ensure.Value(os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o600))
					defer f.Close()
					ensure.NoError(b, f.Truncate(128*mib))
					timed(func() {
						for off := 0; off < 128*mib; off += 2 * run {
							ensure.Value(f.WriteAt(data, int64(off)))
						}
						if target != "plain" {
							ensure.NoError(b, f.Sync())
						}
					})
				})
			})
		}
	}
}

func BenchmarkRead4KiBFromTheCache(b *testing.B) {
	h := startHost(b)
	f, p := h.restore(h.waitDurable(h.importDisk(noise(1, 64*mib)))).open("disk0", os.O_RDONLY), make([]byte, 4096)
	median(b, func(timed func(func())) { timed(func() { ensure.Value(f.ReadAt(p, 4096*rand.Int64N(16384))) }) })
}

func BenchmarkImportAndUpload512MiB(b *testing.B) {
	h := startHost(b, func(h *host) { h.config.CacheBytes = 2 << 30 })
	f := ensure.Value(os.Create(filepath.Join(b.TempDir(), "image")))
	defer f.Close()
	ensure.NoError(b, f.Truncate(8<<30))
	program := ensure.Value(os.ReadFile(h.program)) // compresses about as an image does
	ensure.Value(f.Write(bytes.Repeat(program, 512*mib/len(program)+1)[:512*mib]))
	median(b, func(timed func(func())) {
		c := &snapshot{id: newID()}
		timed(func() {
			call(h, storageapi.Import, storageapi.ImportRequest{Capture: c.id, Path: f.Name()})
			h.waitDurable(c)
		})
		h.wantEmpty()
	})
}
