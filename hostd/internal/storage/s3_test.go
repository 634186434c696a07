package storage

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/miniotest"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestS3(t *testing.T) {
	t.Parallel()
	testnet.Require(t)
	s3 := miniotest.Start(t)
	start := func(t *testing.T, options ...func(*host)) (h *host, prefix string) {
		prefix = "a b/" + newID()
		t.Cleanup(func() { s3.SetMode(miniotest.Up) })
		return startHost(t, append(options, func(h *host) {
			h.config.Store, h.env = s3.URL(prefix), append(h.env, s3.Env()...)
		})...), prefix
	}
	awaitFailures := func(t *testing.T) {
		before := s3.Failed()
		ensure.Eventually(t, "requests have failed", func() bool { return s3.Failed() > before+6 })
	}

	t.Run("a capture comes back from the bucket alone, and deleting it empties the bucket", func(t *testing.T) {
		h, prefix := start(t)
		c := h.waitDurable(h.restore(h.template()).pause())
		large := h.waitDurable(h.importDisk(noise(1, 9*mib)))
		other := startHost(t, sharing(h))
		other.wantCapture(c)
		other.wantCapture(large)
		other.verify(c, large)
		h.wantEmpty()
		if left := s3.Keys(t, prefix); len(left) != 1 || left["owner.json"] == 0 {
			t.Errorf("the bucket still has %v", left)
		}
	})

	t.Run("a bucket that has lost its identity is an outage", func(t *testing.T) {
		h, prefix := start(t, outageLimit(200*time.Millisecond))
		h.adopt()
		identity := s3.Get(t, prefix+"/identity.json")
		s3.Put(t, prefix+"/identity.json", []byte(`{"version":1,"id":"other"}`))
		c := h.importDisk(noise(1, mib))
		fails(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.id}, rpc.Unavailable, "is not the cluster's")
		if h.status().Captures[0].Durable {
			t.Error("the capture is durable")
		}
		s3.Put(t, prefix+"/identity.json", identity)
		h.awaitDurable(c)
		h.verify(c)
	})

	t.Run("many readers fetch each chunk once", func(t *testing.T) {
		h, _ := start(t)
		c := h.waitDurable(h.importDisk(noise(1, 4*mib)))
		h.restartCold()
		var results []<-chan error
		for range 8 {
			results = append(results, h.restore(c).readInBackground("disk0", c.disk))
		}
		for _, result := range results {
			ensure.NoError(t, <-result)
		}
		if fetched := h.stats().FetchedBytes; fetched < 4*mib || fetched > 4*mib+8192 {
			t.Errorf("fetched %d bytes", fetched)
		}
	})

	t.Run("a store that is busy gets a request for each pack, and one that is not for each read", func(t *testing.T) {
		h, _ := start(t)
		c := h.waitDurable(h.importDisk(noise(1, 12*mib)))
		const reads = 48
		answered := func(mode miniotest.Mode) (requests, bytes int64) {
			h.restartCold()
			f := h.restore(c).open("disk0", os.O_RDONLY)
			defer f.Close()
			s3.SetMode(mode)
			defer s3.SetMode(miniotest.Up)
			before, got := s3.Requests()-s3.Failed(), make([]byte, 4096)
			for i := range reads {
				off := i * 29 % reads * mib / 4
				if ensure.Value(f.ReadAt(got, int64(off))); !slices.Equal(got, c.disk[off:][:len(got)]) {
					t.Fatalf("the block at %d is wrong", off)
				}
			}
			return s3.Requests() - s3.Failed() - before, h.stats().FetchedBytes
		}
		if requests, bytes := answered(miniotest.Up); requests < reads || bytes > 4*mib {
			t.Errorf("a store that is not busy sent %d bytes for %d requests", bytes, requests)
		}
		if requests, _ := answered(miniotest.Busy); requests > reads/3 {
			t.Errorf("a busy store answered %d requests", requests)
		}
	})

	t.Run("deletes come in batches", func(t *testing.T) {
		h, prefix := start(t)
		const orphans = 40
		for i := range orphans {
			s3.Put(t, fmt.Sprint(prefix, "/captures/orphan", i), []byte("x"))
		}
		before := s3.Requests()
		if result := h.collect(); result.Objects != orphans || s3.Requests()-before >= orphans || len(s3.Keys(t, prefix)) != 1 {
			t.Errorf("Sweep gave %+v, with %d requests", result, s3.Requests()-before)
		}
	})

	for name, mode := range map[string]miniotest.Mode{"an outage": miniotest.Down, "a cut reply": miniotest.Cut} {
		t.Run(name+" is retried", func(t *testing.T) {
			h, _ := start(t)
			c := h.template()
			h.restartCold()
			v := h.restore(c)
			s3.SetMode(mode)
			disk, memory := v.readInBackground("disk0", c.disk), v.readInBackground("mem", c.memory)
			during := v.capture()
			awaitFailures(t)
			s3.SetMode(miniotest.Up)
			ensure.NoError(t, <-disk)
			ensure.NoError(t, <-memory)
			h.verify(h.waitDurable(during))
		})
	}

	t.Run("a store that never answers faults the slot", func(t *testing.T) {
		h, _ := start(t, outageLimit(time.Second))
		c := h.importDisk(noise(1, mib))
		ensure.Eventually(t, "the capture is durable", func() bool { return h.status().Captures[0].Durable })
		h.restartCold()
		v := h.restore(c)
		s3.SetMode(miniotest.Silent)
		result := v.readInBackground("disk0", c.disk)
		if fault := h.awaitFault(v.slot); !strings.Contains(fault, "the store has been unavailable") {
			t.Errorf("the fault is %q", fault)
		}
		if v.remove(); <-result == nil {
			t.Error("the read succeeded")
		}
	})

	t.Run("a short pack is damage", func(t *testing.T) {
		h, prefix := start(t)
		c := h.waitDurable(h.importDisk(noise(1, mib)))
		for key := range s3.Keys(t, prefix) {
			if path.Ext(key) == ".pack" {
				s3.Put(t, prefix+"/"+key, slices.Clip(s3.Get(t, prefix+"/"+key)[:mib/2]))
			}
		}
		if result := call(h, hostrpc.Verify, hostrpc.CaptureList{Captures: []string{c.id}}); len(result.Problems) != 1 {
			t.Errorf("Verify gave %+v", result)
		}
		h.restartCold()
		v := h.restore(c)
		result := v.readInBackground("disk0", c.disk)
		if fault := h.awaitFault(v.slot); !strings.Contains(fault, "wrong length") {
			t.Errorf("the fault is %q", fault)
		}
		if v.remove(); <-result == nil {
			t.Error("the read succeeded")
		}
	})

	t.Run("Configure names what is wrong", func(t *testing.T) {
		h, _ := start(t)
		h.stop()
		h.launch()
		cfg := h.config
		cfg.ClusterID = "other"
		fails(h, storageapi.Configure, cfg, rpc.Conflict, "belongs to cluster")
		cfg.Store = "s3://absent/prefix"
		fails(h, storageapi.Configure, cfg, rpc.Unavailable, "NoSuchBucket")
		s3.SetMode(miniotest.Down)
		fails(h, storageapi.Configure, h.config, rpc.Unavailable, h.config.Store)
	})
}
