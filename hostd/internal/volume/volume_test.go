package volume

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

const (
	volumeID    = "v1"
	volumeBytes = 1 << 20
)

// host is a Server with its routes, and one guest's session.
type host struct {
	*Server
	t      testing.TB
	rpc    rpc.Client
	store  *storeView
	lastID uint64
}

var lastEpoch atomic.Uint64

func openHostWith(t testing.TB, cfg Config) *host {
	cfg.Logger, cfg.BootID, cfg.Lease = slog.New(slog.DiscardHandler), cmp.Or(cfg.BootID, "boot"), cmp.Or(cfg.Lease, time.Millisecond)
	volumes, mux := ensure.Value(Open(cfg)), http.NewServeMux()
	volumes.Register(mux)
	server := httptest.NewServer(mux)
	t.Cleanup(volumes.Close)
	t.Cleanup(server.Close)
	return &host{Server: volumes, t: t, rpc: rpc.Client{HTTP: server.Client(), Base: server.URL}, store: cfg.Store.(*storeView)}
}

func openHost(t testing.TB, objects *memoryStore, name string) *host {
	return openHostWith(t, Config{Dir: t.TempDir(), Host: name, Store: &storeView{memoryStore: objects}})
}

func (h *host) put(create bool, maxBytes int64) error {
	return ensure.ErrorOf(hostrpc.PutVolume.Call(context.Background(), h.rpc, hostrpc.PutVolumeRequest{
		VolumeRef: hostrpc.VolumeRef{Volume: volumeID}, Create: create, MaxBytes: maxBytes, Epoch: lastEpoch.Add(1),
	}))
}

func newHost(t testing.TB) *host {
	h := openHost(t, &memoryStore{}, "a")
	ensure.NoError(t, h.put(true, volumeBytes))
	return h
}

func (h *host) opened() *volume { return ensure.Value(h.get(context.Background(), volumeID)) }

// kill drops the open volumes as the death of hostd would. The next call opens them as the next hostd would.
func (h *host) kill() {
	for id, v := range h.openVolumes() {
		ensure.NoError(h.t, h.withHandle(context.Background(), id, func(h *handle) error { h.volume.Store(nil); return v.close() }))
	}
}

// reboot kills the host, and returns it after a boot.
func (h *host) reboot() *host {
	h.kill()
	cfg := h.cfg
	cfg.BootID += "+"
	next := openHostWith(h.t, cfg)
	next.lastID = h.lastID
	return next
}

// successor returns a new host that has taken the volume over.
func (h *host) successor() *host {
	h.t.Helper()
	next := openHost(h.t, h.store.memoryStore, h.cfg.Host+"x")
	next.lastID = h.lastID
	ensure.NoError(h.t, next.put(false, 64*volumeBytes))
	return next
}

// want makes a request, with a new ID unless it has one.
func (h *host) want(errno syscall.Errno, req fileop.Request) fileop.Reply {
	h.t.Helper()
	if req.ID == 0 {
		h.lastID++
		req.ID = h.lastID
	}
	reply, err := h.Call(context.Background(), volumeID, "s", req)
	if err != nil || syscall.Errno(reply.Errno) != errno || reply.ID != req.ID {
		h.t.Fatalf("%+v %q: got %v and %+v, want %v", req.Args, req.Name, err, reply.Result, errno)
	}
	return reply
}

func making(dir uint64, name string, mode uint32, target string) fileop.Request {
	return fileop.Request{Args: fileop.Args{Op: fileop.Make, Node: dir, Mode: mode}, Name: name, Data: []byte(target)}
}

func appending(node uint64, data string) fileop.Request {
	return fileop.Request{Args: fileop.Args{Op: fileop.Write, Node: node, Flags: fileop.Append}, Data: []byte(data)}
}

func truncating(node uint64, size int64) fileop.Request {
	return fileop.Request{Args: fileop.Args{Op: fileop.SetAttr, Node: node, Flags: fileop.SetSize, Size: size}}
}

func removing(name string) fileop.Request {
	return fileop.Request{Args: fileop.Args{Op: fileop.Remove, Node: fileop.Root}, Name: name}
}

func reading(node uint64) fileop.Request {
	return fileop.Request{Args: fileop.Args{Op: fileop.Read, Node: node, Size: 100}}
}

func (h *host) create(name string) uint64 {
	h.t.Helper()
	return h.want(0, making(fileop.Root, name, syscall.S_IFREG|0o644, "")).Attr.Node
}

func (h *host) wantBytes(node uint64, want string) {
	h.t.Helper()
	if got := string(h.want(0, reading(node)).Data); got != want {
		h.t.Errorf("the file holds %q, want %q", got, want)
	}
}

func TestAChangeThatIsSentAgainHappensOnce(t *testing.T) {
	h := newHost(t)
	file := h.create("log")
	for _, req := range []fileop.Request{appending(file, "once"), making(fileop.Root, "d", syscall.S_IFDIR, ""), removing("log")} {
		first := h.want(0, req)
		req.ID = first.ID
		if again := h.want(0, req); again.Result != first.Result {
			t.Errorf("got %+v, and then %+v", first.Result, again.Result)
		}
		h.kill()
		if again := h.want(0, req); again.N != first.N {
			t.Errorf("got %+v, and after a restart %+v", first.Result, again.Result)
		}
	}
	late := appending(file, "late")
	late.ID = 2
	h.want(syscall.EIO, late)
	h.wantBytes(file, "once")
}

func TestARemovedFileLastsUntilItsRoomIsNeededOrItIsOld(t *testing.T) {
	h := newHost(t)
	first, second := h.create("first"), h.create("second")
	h.want(0, appending(first, "kept"))
	h.want(syscall.ENOSPC, truncating(second, volumeBytes))
	h.want(0, removing("first"))
	h.kill()
	h.wantBytes(first, "kept")
	h.want(0, truncating(second, volumeBytes))
	h.want(syscall.ESTALE, reading(first))
	h.want(syscall.ENOSPC, appending(second, "x"))
	h.want(syscall.EFBIG, truncating(second, 1<<62))

	h.want(0, removing("second"))
	ensure.NoError(t, h.opened().expire(time.Now().Add(-time.Hour)))
	h.want(0, reading(second))
	ensure.NoError(t, h.opened().expire(time.Now().Add(time.Hour)))
	h.want(syscall.ESTALE, reading(second))
	h.audit()
}

func TestEntriesAreLimited(t *testing.T) {
	h := newHost(t)
	h.opened().maxEntries = 2
	h.create("a")
	h.create("b")
	h.want(syscall.ENOSPC, making(fileop.Root, "c", syscall.S_IFDIR, ""))
	h.want(0, removing("a"))
	h.create("c")
}

func TestNothingThatAGuestChoosesReachesTheHostsFiles(t *testing.T) {
	h := newHost(t)
	for _, name := range []string{"", ".", "..", "../x", "a/b", "a\x00"} {
		h.want(syscall.EINVAL, making(fileop.Root, name, syscall.S_IFREG, ""))
	}
	h.want(syscall.EPERM, making(fileop.Root, "device", syscall.S_IFCHR|0o666, ""))
	link := h.want(0, making(fileop.Root, "link", syscall.S_IFLNK, h.cfg.Dir)).Attr.Node
	h.want(syscall.EINVAL, reading(link))
	h.want(syscall.ENOTDIR, making(link, "x", syscall.S_IFREG, ""))
	program := h.want(0, making(fileop.Root, "program", syscall.S_IFREG|0o6777, "")).Attr
	h.want(0, appending(program.Node, "#!/bin/sh"))
	ensure.NoError(t, filepath.WalkDir(h.opened().dir, func(path string, e fs.DirEntry, err error) error {
		if mode := ensure.Value(e.Info()).Mode(); mode != 0o600 && mode != fs.ModeDir|0o700 {
			t.Errorf("%s has the mode %v", path, mode)
		}
		return err
	}))
	if _, err := h.Call(t.Context(), "../"+volumeID, "s", reading(1)); !errors.Is(err, rpc.Invalid) {
		t.Errorf("a volume's ID with a path in it: %v", err)
	}
}

// audit checks that every record can be reached, and that all counts are right.
func (h *host) audit() {
	h.t.Helper()
	v := h.opened()
	links, sizes, entries := map[uint64]uint32{fileop.Root: 2}, map[uint64]int64{}, int64(0)
	ensure.NoError(h.t, paths{v}.walk(fileop.Root, "/", 1000, func(_ string, n node) error {
		if links[n.Node]++; n.Is(syscall.S_IFDIR) {
			links[n.Node]++
			links[n.parent]++
		}
		entries++
		return nil
	}))
	ensure.NoError(h.t, v.view(func(x *index) error {
		for _, id := range x.orphans() {
			if entries++; links[id] > 0 {
				h.t.Errorf("orphan %d has a name", id)
			}
			links[id] = 0
		}
		total := int64(0)
		for id, want := range links {
			if got := ensure.Value(x.node(id)).Links; got != want {
				h.t.Errorf("file %d counts %d links, and has %d", id, got, want)
			}
			if n := ensure.Value(x.node(id)); n.Is(syscall.S_IFREG) {
				sizes[id], total = n.Size, total+n.Size
			}
		}
		live := map[uint64]int64{}
		ensure.NoError(h.t, x.Bucket(blocksBucket).ForEach(func(key, value []byte) error {
			b, end := blockOf(key), uint32(0)
			for _, p := range decodePieces(value) {
				if p.Start < end || int64(b.index)*blockBytes+int64(p.end()) > sizes[b.node] {
					h.t.Errorf("block %v has the piece %+v", b, p)
				}
				end, live[p.Segment] = p.end(), live[p.Segment]+int64(p.Length)
			}
			return nil
		}))
		x.eachSegment(func(position uint64, use segmentUse) { live[position] -= use.Live })
		for position, uncounted := range live {
			if uncounted != 0 {
				h.t.Errorf("segment %x has %d bytes more in use than its record says", position, uncounted)
			}
		}
		if records := x.Bucket(nodesBucket).Stats().KeyN; records != len(links) || entries != v.entries || total != v.bytes || total > v.maxBytes {
			h.t.Errorf("%d records of %d files; %d entries counted as %d; %d bytes counted as %d", records, len(links), entries, v.entries, total, v.bytes)
		}
		return nil
	}))
}

func FuzzNoRequestsDamageAVolume(f *testing.F) {
	for seed := range uint64(4) {
		r, script := rand.New(rand.NewPCG(seed, 0)), []byte(nil)
		for id := range uint64(400) {
			script = append(script, fileop.Request{
				Args: fileop.Args{
					ID: id + 1, Op: fileop.Make + fileop.Op(r.IntN(6)), Flags: r.Uint32() & r.Uint32(),
					Node: 1 + r.Uint64N(1+r.Uint64N(12)), Other: 1 + r.Uint64N(12), Offset: r.Int64N(volumeBytes) - 9, Size: r.Int64N(volumeBytes) - 9,
					Mode: []uint32{syscall.S_IFREG, syscall.S_IFDIR, syscall.S_IFLNK}[r.IntN(3)],
				},
				Name: "abc"[r.IntN(3):], NewName: "abc"[r.IntN(3):], Data: []byte("data"),
			}.Encode()...)
		}
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		h := newHost(t)
		for from := bytes.NewReader(script); ; {
			req, err := fileop.ReadRequest(from)
			if err != nil {
				break
			}
			if _, err := h.Call(context.Background(), volumeID, "s", req); err != nil {
				t.Fatalf("%+v: %v", req, err)
			}
		}
		h.audit()
		h.kill()
		h.audit()
	})
}
