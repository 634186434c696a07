package layered

import (
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storage/cache"
	"github.com/warren-vm/warren/hostd/internal/storage/layer"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/testkit/ensure"
)

const block = layer.BlockBytes

// rig is a pool over a real directory store and a cache, by default the smallest.
type rig struct {
	t     testing.TB
	dir   string
	store *store.Store
	cache *cache.Cache
	lib   *layer.Library
	pool  *Pool

	cacheBytes int64
}

func newRig(t testing.TB) *rig { return newRigWithCache(t, cache.MinBytes) }

func newRigWithCache(t testing.TB, cacheBytes int64) *rig {
	// In memory if possible, since the store syncs each of thousands of objects.
	dir, err := os.MkdirTemp("/dev/shm", "warren-test-")
	if err != nil {
		dir = t.TempDir()
	}
	r := &rig{t: t, dir: dir, cacheBytes: cacheBytes}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	r.store, err = store.Open(t.Context(), filepath.Join(r.dir, "store"), time.Minute)
	ensure.NoError(t, err)
	ensure.NoError(t, r.store.Claim(t.Context(), "test"))
	r.open(nil)
	t.Cleanup(r.close)
	return r
}

// open returns references to those of the wanted layers that are local.
func (r *rig) open(wanted map[layer.ID]bool) (local map[layer.ID]*layer.Layer) {
	var err error
	r.cache, err = cache.Open(filepath.Join(r.dir, "cache"), r.cacheBytes)
	ensure.NoError(r.t, err)
	log := slog.New(slog.NewTextHandler(r.t.Output(), nil))
	r.lib, local, err = layer.OpenLibrary(layer.Config{
		Dir: filepath.Join(r.dir, "layers"), Store: r.store, Cache: r.cache, BootID: "boot", Pacer: &layer.Pacer{}, Logger: log,
	}, wanted)
	ensure.NoError(r.t, err)
	r.pool = NewPool(r.lib, log)
	return local
}

func (r *rig) close() {
	r.pool.Close()
	r.lib.Close()
	ensure.NoError(r.t, r.cache.Close())
}

func (r *rig) blank(bytes int) *File {
	empty := r.pool.NewStack(nil, 0)
	defer empty.Release()
	return r.pool.NewFile(empty, int64(bytes))
}

// commit seals and freezes, and waits for the compaction that this starts. The result is valid
// until the file's next commit.
func (r *rig) commit(f *File, share bool) *Stack {
	f.Seal()
	s := f.Freeze(share)
	s.Release()
	r.pool.merges.Wait()
	return s
}

func (r *rig) upload(s *Stack) {
	for _, l := range s.Layers() {
		ensure.NoError(r.t, l.Upload(r.t.Context()))
	}
}

func noise(seed uint64, n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(p)
	return p
}
