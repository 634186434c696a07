package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	gofs "github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

// share is a mounted file system that can stop answering, as NFS does.
type share struct {
	fuse.RawFileSystem
	// Lookups and statfs wait while paths is locked, and reads and syncs while data is.
	paths, data sync.RWMutex
	transfers   atomic.Int64
}

func pass(gate *sync.RWMutex) {
	gate.RLock()
	defer gate.RUnlock()
}

func (s *share) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	pass(&s.paths)
	return s.RawFileSystem.Lookup(cancel, in, name, out)
}

func (s *share) StatFs(cancel <-chan struct{}, in *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	pass(&s.paths)
	return s.RawFileSystem.StatFs(cancel, in, out)
}

func (s *share) Read(cancel <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	s.transfers.Add(1)
	pass(&s.data)
	return s.RawFileSystem.Read(cancel, in, buf)
}

func (s *share) Fsync(cancel <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	s.transfers.Add(1)
	pass(&s.data)
	return s.RawFileSystem.Fsync(cancel, in)
}

// openShare returns a store on a share, which has the object layers/a.
func openShare(t *testing.T) (*share, *Store, *mount) {
	testnet.Require(t)
	if _, err := os.Stat("/dev/fuse"); err != nil {
		t.Skip("needs /dev/fuse")
	}
	behind, dir := t.TempDir(), t.TempDir()
	ensure.NoError(t, os.Mkdir(filepath.Join(behind, "layers"), 0o700), os.WriteFile(filepath.Join(behind, "layers/a"), []byte("data"), 0o600))
	fs := &share{RawFileSystem: gofs.NewNodeFS(ensure.Value(gofs.NewLoopbackRoot(behind)), &gofs.Options{})}
	server := ensure.Value(fuse.NewServer(fs, dir, &fuse.MountOptions{DirectMountStrict: true, DisabledCapabilities: fuse.CAP_PASSTHROUGH}))
	go server.Serve()
	ensure.NoError(t, server.WaitMount())
	s := ensure.Value(Open(t.Context(), dir, time.Millisecond))
	m := s.backend.(*mount)
	t.Cleanup(func() {
		awaitIdle(t, m)
		ensure.NoError(t, server.Unmount())
	})
	ensure.NoError(t, s.Claim(t.Context(), "cluster"))
	return fs, s, m
}

func awaitIdle(t *testing.T, m *mount) {
	t.Helper()
	ensure.Eventually(t, "all calls have returned", func() bool { return len(m.calls) == 0 })
}

// hang stops a share until the result is called or the test ends.
func hang(t *testing.T, gate *sync.RWMutex) (resume func()) {
	gate.Lock()
	resume = sync.OnceFunc(gate.Unlock)
	t.Cleanup(resume)
	return resume
}

func briefly(ctx context.Context, operation func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	return operation(ctx)
}

func TestAHungShareIsAnOutage(t *testing.T) {
	fs, s, m := openShare(t)
	ctx := t.Context()
	onShare := ensure.Value(Open(ctx, m.dir.path("layers"), time.Millisecond))
	if !ensure.Value(onShare.SharesFileSystem(ctx, m.location())) || ensure.Value(onShare.SharesFileSystem(ctx, "/")) {
		t.Error("the store is not on its share alone")
	}
	t.Cleanup(func() { awaitIdle(t, onShare.backend.(*mount)) })
	resume := hang(t, &fs.paths)
	read := func(ctx context.Context) error { return s.ReadAt(ctx, "layers/a", make([]byte, 4), 0) }
	for _, operation := range []func(context.Context) error{
		read, s.Refresh,
		func(ctx context.Context) error { return ensure.ErrorOf(onShare.SharesFileSystem(ctx, "/")) },
		func(ctx context.Context) error { return s.Put(ctx, "layers/b", nil) },
		func(ctx context.Context) error { return ensure.ErrorOf(s.Get(ctx, "layers/c", 1)) },
		func(ctx context.Context) error { return s.wrap("delete", "", m.remove(ctx, "layers/d")) },
		func(ctx context.Context) error { return s.wrap("write", "", m.create(ctx, identityKey, nil)) },
	} {
		ensure.Error(t, briefly(ctx, operation), rpc.Unavailable, "does not answer")
	}
	_ = briefly(ctx, func(ctx context.Context) error { m.nearlyFull(ctx); return nil })
	m.stallLimit = 20 * time.Millisecond
	ensure.Error(t, ensure.ErrorOf(s.List(ctx, "layers/")), rpc.Unavailable, "does not answer")
	m.stallLimit = time.Minute
	ensure.Error(t, s.Retry(ctx, func(ctx context.Context) error { return briefly(ctx, read) }), rpc.Unavailable, "has been unavailable for")

	const rounds, readers = 40, 25
	threads := pprof.Lookup("threadcreate").Count()
	for round := range rounds {
		var all sync.WaitGroup
		for i := range readers {
			all.Go(func() {
				_ = briefly(ctx, func(ctx context.Context) error {
					return ensure.ErrorOf(s.Get(ctx, fmt.Sprint("layers/", round, "-", i), 1))
				})
			})
		}
		all.Wait()
	}
	if added := pprof.Lookup("threadcreate").Count() - threads; added > rounds*readers/4 || len(m.calls) > maxStuckKeys+readers {
		t.Errorf("%d reads left %d calls, and added %d threads", rounds*readers, len(m.calls), added)
	}

	resume()
	if got := ensure.Value(s.Get(ctx, "layers/a", 4)); string(got) != "data" {
		t.Errorf("read %q", got)
	}
	ensure.NoError(t, s.Put(ctx, "layers/b", nil), ensure.ErrorOf(s.List(ctx, "layers/")))
}

func TestAnAbandonedCallLeavesItsCallersBufferAlone(t *testing.T) {
	fs, _, m := openShare(t)
	resume := hang(t, &fs.data)
	before := fs.transfers.Load()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	p := []byte("mine")
	var calls sync.WaitGroup
	var readErr, writeErr error
	calls.Go(func() { readErr = m.readAt(ctx, "layers/a", p, 0) })
	calls.Go(func() { writeErr = m.put(ctx, "layers/b", []byte("late")) })
	ensure.Eventually(t, "both calls hang", func() bool { return fs.transfers.Load() >= before+2 })
	cancel()
	calls.Wait()
	ensure.Error(t, readErr, context.Canceled, "")
	ensure.Error(t, writeErr, context.Canceled, "")
	// A newer change must not overtake the write.
	ensure.Error(t, briefly(t.Context(), func(ctx context.Context) error { return m.remove(ctx, "layers/b") }), errHung, "")

	resume()
	awaitIdle(t, m)
	if string(p) != "mine" {
		t.Errorf("the buffer has %q", p)
	}
	if _, err := m.get(t.Context(), "layers/b", 4); !errors.Is(err, ErrNotFound) {
		t.Errorf("the abandoned write was published: %v", err)
	}
}
