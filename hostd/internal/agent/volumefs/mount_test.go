package volumefs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/hostd/internal/storage/store"
	"github.com/warren-vm/warren/hostd/internal/volume"
	"github.com/warren-vm/warren/hostd/internal/volume/volumelink"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestMain(m *testing.M) {
	RunIfHelper()
	os.Exit(m.Run())
}

var loopback = netip.MustParseAddr("127.0.0.1")

// storedVolume is a volume in a store, whose home can change.
type storedVolume struct {
	t     *testing.T
	store *store.Store
	epoch uint64
	// lockLease is that of the next home.
	lockLease time.Duration
	home      atomic.Pointer[volume.Server]
}

func newStoredVolume(t *testing.T) *storedVolume {
	if _, err := os.Stat("/dev/fuse"); err != nil || os.Geteuid() != 0 {
		t.Skip("mounting needs root and /dev/fuse")
	}
	v := &storedVolume{t: t, store: ensure.Value(store.Open(t.Context(), t.TempDir(), time.Minute))}
	ensure.NoError(t, v.store.Claim(t.Context(), "cluster"))
	v.takeOver()
	return v
}

// takeOver gives the volume a new home. No home here stores a change unasked, so those that nothing has synced are lost.
func (v *storedVolume) takeOver() {
	v.epoch++
	home, mux := ensure.Value(volume.Open(volume.Config{
		Dir: v.t.TempDir(), Host: fmt.Sprint("host", v.epoch), Store: v.store, Logger: slog.Default(), Lease: time.Millisecond, LockLease: v.lockLease,
	})), http.NewServeMux()
	v.t.Cleanup(home.Close)
	home.Register(mux)
	server := httptest.NewServer(mux)
	defer server.Close()
	ensure.Value(hostrpc.PutVolume.Call(v.t.Context(), rpc.Client{HTTP: server.Client(), Base: server.URL},
		hostrpc.PutVolumeRequest{VolumeRef: hostrpc.VolumeRef{Volume: "v"}, Create: v.epoch == 1, MaxBytes: 64 << 20, Epoch: v.epoch}))
	v.home.Store(home)
}

// guest is a mount by this machine's kernel, with a real helper.
type guest struct {
	t      *testing.T
	stored *storedVolume
	table  *Table
	dir    string
	port   int
	link   *volumelink.Link
	end    context.CancelCauseFunc
	conn   atomic.Pointer[net.Conn]
	// served is called after a request was carried out, and before its reply is sent.
	served atomic.Pointer[func(context.Context, fileop.Request)]
}

func newGuest(t *testing.T, stored *storedVolume, session string) *guest {
	g := &guest{t: t, stored: stored, dir: t.TempDir()}
	g.table = &Table{Address: loopback, Peer: loopback, MountPoint: func(path string) (string, error) { return path, nil }}
	g.port = ensure.Value(g.table.Set([]hostrpc.Mount{{Volume: "v", Path: g.dir}}))[0]
	t.Cleanup(func() {
		ensure.Value(g.table.Set(nil))
		g.link.Close()
	})
	g.connect(session)
	return g
}

func (g *guest) connect(session string) {
	if g.link != nil {
		g.link.Close()
	}
	ctx, end := context.WithCancelCause(context.Background())
	g.end = end
	g.link = volumelink.Open(ctx, volumelink.Config{
		Session: session,
		Dial: func(context.Context) (net.Conn, error) {
			conn, err := net.Dial("tcp", netip.AddrPortFrom(loopback, uint16(g.port)).String())
			g.conn.Store(&conn)
			return conn, err
		},
		Call: func(ctx context.Context, req fileop.Request) fileop.Reply {
			reply, err := g.stored.home.Load().Call(ctx, "v", session, req)
			for err != nil && ctx.Err() == nil { // the home is being replaced
				reply, err = g.stored.home.Load().Call(ctx, "v", session, req)
			}
			if served := g.served.Load(); served != nil {
				(*served)(ctx, req)
			}
			return reply
		},
	})
	<-g.link.Ready()
}

func (g *guest) path(name string) string { return filepath.Join(g.dir, name) }

func (g *guest) wantFile(name, want string) {
	g.t.Helper()
	if got := string(ensure.Value(os.ReadFile(g.path(name)))); got != want {
		g.t.Errorf("%s holds %q, want %q", name, got, want)
	}
}

func (g *guest) openLog() *os.File {
	f := ensure.Value(os.OpenFile(g.path("log"), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o644))
	g.t.Cleanup(func() { f.Close() })
	return f
}

func sh(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-c", `cd "$0" && exec 2>&1 && `+script, dir)
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return string(out)
}

func TestAMountBehavesAsALocalDisk(t *testing.T) {
	const script = `
		mkdir -p a/b/c empty; echo one > a/f; echo two >> a/f; ln a/f hard; ln -s ../f a/b/soft; cat a/b/soft hard
		echo odd > ' it'\''s "100%" $(ü) '; printf x > "$(printf '\377\n.')"; mkfifo pipe
		seq 200000 > big; cksum big; truncate -s 5 big; truncate -s 9 big; od -c big
		echo hole | dd of=sparse bs=1 seek=300000 conv=fsync status=none; cksum sparse
		mkdir a; rmdir a; rm a; mv a a/b; mv -T empty a; mv -T big a; mv -n big hard; touch "$(printf %0256d 0)" | wc -l
		exec 3< big 4> gone; mv a/f big; od -c <&3; rm gone; echo still >&4; cat /dev/fd/4
		(cd a/b/c; mv ../../b ../../../moved; echo here > f; ls -a ..); cat moved/c/f
		cp /bin/echo program; ./program runs; chmod 4711 program; chown 7:8 hard; touch -d 2001-02-03 hard; stat -c %y hard
		mkdir -m 2775 shared; chgrp 9 shared; mkdir shared/d; touch shared/f
		mkdir many; (cd many; seq 600 | xargs touch; ls | cksum); rm -r many
		find . -mindepth 1 \( -type d -printf '%p %m %n %U %G\n' -o -printf '%p %y %m %n %U %G %s %l\n' \) | sort`
	g := newGuest(t, newStoredVolume(t), "s")
	if got, want := sh(t, g.dir, script), sh(t, t.TempDir(), script); got != want {
		t.Errorf("on the mount:\n%s\non a disk:\n%s", got, want)
	}
	if err := unix.Mknod(g.path("device"), unix.S_IFCHR|0o666, int(unix.Mkdev(1, 3))); !errors.Is(err, unix.EPERM) {
		t.Errorf("making a device: %v", err)
	}
}

func TestMountsSeeEachOthersChangesAtOnce(t *testing.T) {
	stored := newStoredVolume(t)
	a, b := newGuest(t, stored, "a"), newGuest(t, stored, "b")
	writer := ensure.Value(os.Create(a.path("f")))
	defer writer.Close()
	reader := ensure.Value(os.Open(b.path("f")))
	defer reader.Close()
	for i := range 100 {
		want, got := fmt.Sprintf("%03d", i), make([]byte, 3)
		ensure.Value(writer.WriteAt([]byte(want), 0))
		if ensure.Value(reader.ReadAt(got, 0)); string(got) != want {
			t.Fatalf("read %q after %q was written", got, want)
		}
	}

	var wg sync.WaitGroup
	for _, g := range []*guest{a, b} {
		wg.Go(func() {
			for log, i := g.openLog(), 0; i < 100; i++ {
				ensure.Value(log.WriteString("line\n"))
			}
		})
	}
	wg.Wait()
	a.wantFile("log", strings.Repeat("line\n", 200))
}

func TestChangesHappenOnceWhenRepliesAreLost(t *testing.T) {
	g := newGuest(t, newStoredVolume(t), "s")
	var seen sync.Map
	g.served.Store(new(func(ctx context.Context, req fileop.Request) {
		if _, again := seen.LoadOrStore(req.ID, true); !again && req.Op.Changes() {
			(*g.conn.Load()).Close()
			<-ctx.Done()
		}
	}))
	sh(t, g.dir, "mkdir d && echo once >> d/f && mv d/f log && rmdir d")
	g.wantFile("log", "once\n")
}

func TestARestoredGuestRepeatsNoChange(t *testing.T) {
	g := newGuest(t, newStoredVolume(t), "source")
	log, written, done := g.openLog(), make(chan struct{}), make(chan error)
	write := func(text string) { _, err := log.WriteString(text); done <- err }

	// Under a hold the write waits, and is the new session's own.
	g.link.Hold(t.Context())
	go write("held\n")
	g.wantFile("log", "")
	g.connect("fork")
	ensure.NoError(t, <-done)

	// Without one, nobody can tell whether it happened.
	g.served.Store(new(func(ctx context.Context, req fileop.Request) {
		if req.Op == fileop.Write {
			close(written)
			<-ctx.Done()
		}
	}))
	go write("in flight\n")
	<-written
	g.connect("rollback")
	if err := <-done; !errors.Is(err, syscall.EIO) {
		t.Errorf("the write in flight: %v", err)
	}
	g.wantFile("log", "held\nin flight\n")
}

func TestARestoredGuestDropsMappedPages(t *testing.T) {
	stored := newStoredVolume(t)
	g, other := newGuest(t, stored, "before"), newGuest(t, stored, "other")
	ensure.NoError(t, os.WriteFile(other.path("f"), []byte("old"), 0o644))
	f := ensure.Value(os.Open(g.path("f")))
	defer f.Close()
	mapped := ensure.Value(unix.Mmap(int(f.Fd()), 0, 3, unix.PROT_READ, unix.MAP_SHARED))
	defer func() { ensure.NoError(t, unix.Munmap(mapped)) }()
	// The kernel takes the page fault inside a system call, so that this process can go on serving it.
	copied := func() string {
		path := filepath.Join(t.TempDir(), "copy")
		ensure.NoError(t, os.WriteFile(path, mapped, 0o600))
		return string(ensure.Value(os.ReadFile(path)))
	}
	before := copied()
	ensure.NoError(t, os.WriteFile(other.path("f"), []byte("new"), 0o644))
	g.connect("after")
	if after := copied(); before != "old" || after != "new" {
		t.Errorf("the mapping held %q, and then %q", before, after)
	}
	if _, err := unix.Mmap(int(g.openLog().Fd()), 0, 1, unix.PROT_WRITE, unix.MAP_SHARED); err == nil {
		t.Error("a shared mapping can be written")
	}
}

func TestATableKeepsWhatItHasAndRemovesTheRest(t *testing.T) {
	g := newGuest(t, newStoredVolume(t), "s")
	log := g.openLog()
	same := hostrpc.Mount{Volume: "v", Path: g.dir}
	if ports := ensure.Value(g.table.Set([]hostrpc.Mount{same})); ports[0] != g.port {
		t.Errorf("the port changed from %d to %d", g.port, ports[0])
	}
	ensure.Value(log.WriteString("kept"))
	if _, err := g.table.Set([]hostrpc.Mount{{Volume: "v", Path: g.path("missing")}}); err == nil || !strings.Contains(err.Error(), "no such file") {
		t.Errorf("a mount on nothing: %v", err)
	}
	if _, err := log.WriteString("lost"); !errors.Is(err, syscall.ENOTCONN) || len(ensure.Value(os.ReadDir(g.dir))) > 0 {
		t.Errorf("a write after its mount was removed: %v", err)
	}
}
