package filetree

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/harness/ensure"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

const (
	treeID    = "v1"
	treeBytes = 1 << 20
)

// host is a site with its routes, and one guest's session.
type host struct {
	*Site
	t      testing.TB
	rpc    rpc.Client
	lastID uint64
}

func openHost(t testing.TB, dir, name string) *host {
	site, mux := ensure.Value(Open(dir, name, slog.New(slog.DiscardHandler))), http.NewServeMux()
	site.Register(mux)
	server := httptest.NewServer(mux)
	t.Cleanup(site.Close)
	t.Cleanup(server.Close)
	return &host{Site: site, t: t, rpc: rpc.Client{HTTP: server.Client(), Base: server.URL}}
}

func (h *host) put(create bool, maxBytes int64) error {
	_, err := hostrpc.PutTree.Call(context.Background(), h.rpc, hostrpc.PutTreeRequest{TreeRef: hostrpc.TreeRef{Tree: treeID}, Create: create, MaxBytes: maxBytes})
	return err
}

func newHost(t testing.TB) *host {
	h := openHost(t, t.TempDir(), "a")
	ensure.NoError(t, h.put(true, treeBytes))
	return h
}

func (h *host) opened() *tree { return ensure.Value(h.tree(treeID, ifHome)) }

// want makes a request, with a new ID unless it has one.
func (h *host) want(errno syscall.Errno, req fileop.Request) fileop.Reply {
	h.t.Helper()
	if req.ID == 0 {
		h.lastID++
		req.ID = h.lastID
	}
	reply, err := h.Call(treeID, "s", req)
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
		h.Close() // the next call opens the tree, as the next hostd would
		if again := h.want(0, req); again.N != first.N {
			t.Errorf("got %+v, and after a restart %+v", first.Result, again.Result)
		}
	}
	late := appending(file, "late")
	late.ID = 2
	h.want(syscall.EIO, late)
	h.wantBytes(file, "once")
}

func TestAnAppendThatACrashCutShortIsSettled(t *testing.T) {
	for written, want := range map[string]string{"": "abcd", "ab": "ab", "abcd": "abcd"} {
		h := newHost(t)
		file := h.create("log")
		ensure.NoError(t, h.opened().noteIntent("s", intent{ID: 7, Node: file, Bytes: 4}))
		ensure.NoError(t, os.WriteFile(h.opened().dataPath(file), []byte(written), 0o600))
		h.Close()
		req := appending(file, "abcd")
		req.ID = 7
		if n := h.want(0, req).N; n != int64(len(want)) {
			t.Errorf("after %q the guest is told of %d bytes", written, n)
		}
		h.wantBytes(file, want)
	}
}

func TestARemovedFileLastsUntilItsRoomIsNeededOrItIsOld(t *testing.T) {
	h := newHost(t)
	first, second := h.create("first"), h.create("second")
	h.want(0, appending(first, "kept"))
	h.want(syscall.ENOSPC, truncating(second, treeBytes))
	h.want(0, removing("first"))
	h.Close()
	h.wantBytes(first, "kept")
	h.want(0, truncating(second, treeBytes))
	h.want(syscall.ESTALE, reading(first))
	h.want(syscall.ENOSPC, appending(second, "x"))
	h.want(syscall.EFBIG, truncating(second, 1<<62))

	h.want(0, removing("second"))
	ensure.NoError(t, h.opened().tidy(time.Now().Add(-time.Hour)))
	h.want(0, reading(second))
	ensure.NoError(t, h.opened().tidy(time.Now().Add(time.Hour)))
	h.want(syscall.ESTALE, reading(second))
	if left := ensure.Value(os.ReadDir(filepath.Join(h.opened().dir, dataDir))); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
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
	link := h.want(0, making(fileop.Root, "link", syscall.S_IFLNK, h.dir)).Attr.Node
	h.want(syscall.EINVAL, reading(link))
	h.want(syscall.ENOTDIR, making(link, "x", syscall.S_IFREG, ""))
	program := h.want(0, making(fileop.Root, "program", syscall.S_IFREG|0o6777, "")).Attr
	h.want(0, appending(program.Node, "#!/bin/sh"))
	ensure.NoError(t, filepath.WalkDir(filepath.Join(h.dir, treeID), func(path string, e fs.DirEntry, err error) error {
		if mode := ensure.Value(e.Info()).Mode(); mode != 0o600 && mode != fs.ModeDir|0o700 {
			t.Errorf("%s has the mode %v", path, mode)
		}
		return err
	}))
	if _, err := h.Call("../"+treeID, "s", reading(1)); !errors.Is(err, rpc.Invalid) {
		t.Errorf("a tree's ID with a path in it: %v", err)
	}
}

func TestHostsThatShareASiteServeATreeInTurn(t *testing.T) {
	a := newHost(t)
	b := openHost(t, a.dir, "b")
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { a.Run(ctx) })
	defer running.Wait()
	defer cancel()
	file := a.create("f")
	last := appending(file, "from a")
	last.ID = a.want(0, last).ID
	if _, err := b.Call(treeID, "s", reading(file)); !errors.Is(err, ErrElsewhere) || a.ID != b.ID {
		t.Fatalf("sites %q and %q: %v", a.ID, b.ID, err)
	}
	for err := b.put(false, treeBytes); err != nil; err = b.put(false, treeBytes) {
		if !errors.Is(err, rpc.Unavailable) {
			t.Fatal(err)
		}
	}
	b.want(0, last)
	b.wantBytes(file, "from a")
	if _, err := a.Call(treeID, "s", reading(file)); !errors.Is(err, ErrElsewhere) {
		t.Errorf("the former home: %v", err)
	}
}

func TestADeletedTreeLeavesNothingAndDoesNotComeBackEmpty(t *testing.T) {
	for _, interrupted := range []bool{false, true} {
		h := newHost(t)
		h.want(0, appending(h.create("f"), "bytes"))
		if dir := filepath.Join(h.dir, treeID); interrupted {
			h.Close()
			ensure.NoError(t, os.Rename(dir, dir+deletedSuffix))
		}
		ensure.Value(hostrpc.DeleteTree.Call(t.Context(), h.rpc, hostrpc.TreeRef{Tree: treeID}))
		if err := h.put(false, 1); !errors.Is(err, rpc.Damaged) {
			t.Errorf("got %v", err)
		}
		if left := ensure.Value(os.ReadDir(h.dir)); len(left) != 1 {
			t.Errorf("the site holds %v", left)
		}
	}
}

// audit checks that every record can be reached, and that all counts are right.
func (h *host) audit() {
	h.t.Helper()
	t := h.opened()
	links, sizes, entries := map[uint64]uint32{fileop.Root: 2}, map[uint64]int64{}, int64(0)
	ensure.NoError(h.t, t.walk(fileop.Root, "/", 1000, func(_ string, n node) error {
		if links[n.Node]++; n.Is(syscall.S_IFDIR) {
			links[n.Node]++
			links[n.parent]++
		}
		entries++
		return nil
	}))
	ensure.NoError(h.t, t.view(func(x *index) error {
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
			sizes[id] = ensure.Value(t.size(id))
			total += sizes[id]
		}
		if records := x.Bucket(nodesBucket).Stats().KeyN; records != len(links) || entries != t.entries || total != t.bytes || total > t.maxBytes {
			h.t.Errorf("%d records of %d files; %d entries counted as %d; %d bytes counted as %d", records, len(links), entries, t.entries, total, t.bytes)
		}
		return nil
	}))
}

func FuzzNoRequestsDamageATree(f *testing.F) {
	for seed := range uint64(4) {
		r, script := rand.New(rand.NewPCG(seed, 0)), []byte(nil)
		for id := range uint64(400) {
			script = append(script, fileop.Request{
				Args: fileop.Args{
					ID: id + 1, Op: fileop.Make + fileop.Op(r.IntN(6)), Flags: r.Uint32() & r.Uint32(),
					Node: 1 + r.Uint64N(1+r.Uint64N(12)), Other: 1 + r.Uint64N(12), Offset: r.Int64N(treeBytes) - 9, Size: r.Int64N(treeBytes) - 9,
					Mode: []uint32{syscall.S_IFREG, syscall.S_IFDIR, syscall.S_IFLNK}[r.IntN(3)],
				},
				Name: "abc"[r.IntN(3):], NewName: "abc"[r.IntN(3):], Data: []byte("data"),
			}.Encode()...)
		}
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		h := newHost(t)
		h.opened().db.NoSync = true
		for from := bytes.NewReader(script); ; {
			req, err := fileop.ReadRequest(from)
			if err != nil {
				break
			}
			if _, err := h.Call(treeID, "s", req); err != nil {
				t.Fatalf("%+v: %v", req, err)
			}
		}
		h.audit()
		h.Close()
		h.audit()
	})
}
