package volume

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func (h *host) request(method, kind, p, options string, body io.Reader) *http.Response {
	target := h.rpc.Base + hostrpc.VolumeContentPath + volumeID + "/" + kind + "?path=" + url.QueryEscape(p) + "&" + options
	return ensure.Value(h.rpc.HTTP.Do(ensure.Value(http.NewRequest(method, target, body))))
}

// content takes a call such as "PUT file", and the code of its refusal or none.
func (h *host) content(want rpc.Code, call, p, options, body string) string {
	h.t.Helper()
	method, kind, _ := strings.Cut(call, " ")
	res := h.request(method, kind, p, options, strings.NewReader(body))
	defer res.Body.Close()
	reply, refusal := ensure.Value(io.ReadAll(res.Body)), rpc.Error{}
	if res.StatusCode >= 300 {
		ensure.NoError(h.t, json.Unmarshal(reply, &refusal))
	}
	if refusal.Code != want {
		h.t.Fatalf("%s %q %s: got %d %s, want %q", call, p, options, res.StatusCode, reply, want)
	}
	return string(reply)
}

func decode[T any](text string) (v T) {
	ensure.Value(0, json.Unmarshal([]byte(text), &v))
	return v
}

func (h *host) paths(p, options string) (paths []string) {
	for _, e := range decode[[]entry](h.content("", "GET dir", p, options, "")) {
		paths = append(paths, e.Path)
	}
	return paths
}

func TestTheContentAPI(t *testing.T) {
	h := newHost(t)
	const name = ` it's "100%" $(ü+日本) & `
	file := "/a/b/" + name
	h.content(rpc.NotFound, "PUT file", file, "", "x")
	h.content(rpc.NotFound, "POST dir", "/a/b", "", "")
	h.content("", "POST dir", "a/b", "force=true", "")
	h.content(rpc.Conflict, "POST dir", "/a/b", "", "")
	h.content("", "PUT file", file, "uid=7&mode=384", "first")
	h.content(rpc.Conflict, "PUT file", file, "", "second")
	h.content(rpc.Conflict, "PUT file", "/a", "force=true", "second")
	h.content("", "PUT file", file, "force=true", "second")
	e := decode[entry](h.content("", "PATCH path", file, "", `{"gid": 8}`))
	if e.Name != name || e.Path != file || e.Type != "file" || e.Size != 6 || e.Mode != 0o600 || e.UID != 7 || e.GID != 8 {
		t.Errorf("got %+v", e)
	}
	if got := h.content("", "GET file", "/../a/./b/"+name, "", ""); got != "second" {
		t.Errorf("got %q", got)
	}
	if got := h.paths("/", "depth=2"); !slices.Equal(got, []string{"/a", "/a/b"}) {
		t.Errorf("got %q", got)
	}
	for _, options := range []string{"depth=0", "depth=65", "mode=4096", "uid=-1", "gid=4294967295", "force=maybe"} {
		h.content(rpc.Invalid, "GET dir", "/", options, "")
	}
	h.content(rpc.Invalid, "PUT file", strings.Repeat("n", 256), "", "")
	h.content(rpc.Invalid, "PATCH path", file, "", `{"size": 1}`)
	h.content(rpc.Invalid, "DELETE path", "/", "", "")
	h.content("", "DELETE path", "/a", "", "")
	h.content(rpc.NotFound, "DELETE path", "/a", "", "")
	h.audit()
}

func TestSymbolicLinksAreFollowedOnlyWithinTheVolume(t *testing.T) {
	h := newHost(t)
	h.content("", "PUT file", "/d/f", "force=true", "inside")
	for name, target := range map[string]string{"near": "d/../d", "absolute": "/d", "above": "../d", "loop": "loop"} {
		h.want(0, making(fileop.Root, name, syscall.S_IFLNK, target))
		if e := decode[entry](h.content("", "GET path", name, "", "")); e.Type != "symlink" || e.Target != target {
			t.Errorf("got %+v", e)
		}
		if name != "near" {
			h.content(rpc.Invalid, "GET file", name+"/f", "", "")
			h.content(rpc.Invalid, "PUT file", name+"/g", "force=true", "")
		}
	}
	h.content("", "GET file", "near/f", "", "")
	h.content("", "DELETE path", "near", "", "")
	h.content("", "GET file", "d/f", "", "")
}

func TestALargeDirectoryIsListedAndRemovedWhole(t *testing.T) {
	h := newHost(t)
	dir, want := h.want(0, making(fileop.Root, "d", syscall.S_IFDIR, "")).Attr.Node, []string(nil)
	for i := range 2*listPage + 1 {
		want = append(want, fmt.Sprintf("/d/%04d", i))
		h.want(0, making(dir, path.Base(want[i]), syscall.S_IFREG, ""))
	}
	if got := h.paths("/d", ""); !slices.Equal(got, want) {
		t.Errorf("got %d of %d entries", len(got), len(want))
	}
	h.content("", "DELETE path", "/d", "", "")
	h.content(rpc.NotFound, "GET dir", "/d", "", "")
	h.audit()
}

func TestAFailedUploadChangesNothing(t *testing.T) {
	h := newHost(t)
	h.content("", "PUT file", "/f", "", "old")
	h.content(rpc.Conflict, "PUT file", "/f", "force=true", strings.Repeat("x", volumeBytes))
	cut := io.MultiReader(strings.NewReader(strings.Repeat("x", fileop.MaxData+1)), iotest.ErrReader(io.ErrUnexpectedEOF))
	if _, err := (paths{h.opened()}).upload(t.Context(), "/f", metadata{}, true, cut); !errors.Is(err, errCutUpload) {
		t.Errorf("got %v", err)
	}
	if got := h.content("", "GET file", "/f", "", ""); got != "old" || h.opened().bytes != 3 {
		t.Errorf("the file holds %.20q, and the volume %d bytes", got, h.opened().bytes)
	}
}

func TestATransferNeedsLittleOfTheHostsDisk(t *testing.T) {
	const size = 2 * minCacheBytes
	h := newHost(t)
	ensure.NoError(t, h.put(false, size))
	h.cache.space = func() (free, total uint64) { return 2 * reservedBytes, 2 * reservedBytes }
	var most atomic.Int64
	dir := h.opened().dir
	h.store.before = func(string, string) error {
		var used int64
		for _, f := range ensure.Value(os.ReadDir(dir)) {
			if info, err := f.Info(); err == nil {
				used += info.Size()
			}
		}
		most.Store(max(most.Load(), used))
		return nil
	}
	sent, received := sha256.New(), sha256.New()
	h.request(http.MethodPut, "file", "/big", "", io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sent)).Body.Close()
	res := h.request(http.MethodGet, "file", "/big", "", nil)
	defer res.Body.Close()
	if n := ensure.Value(io.Copy(received, res.Body)); n != size || !slices.Equal(sent.Sum(nil), received.Sum(nil)) {
		t.Errorf("got %d bytes, or other ones", n)
	}
	if most.Load() > minCacheBytes+(maxWaitingSegments+2)*segmentBytes {
		t.Errorf("the host held %d bytes", most.Load())
	}

	ensure.NoError(t, h.put(false, 2*size))
	h.cache.space = func() (free, total uint64) { return 0, 2 * reservedBytes }
	h.content(rpc.Conflict, "PUT file", "/more", "", "x")
	if h.cache.bytes != 0 {
		t.Errorf("the cache keeps %d bytes of a full disk", h.cache.bytes)
	}
	h.content("", "DELETE path", "/big", "", "")
}

func FuzzAQueryGivesACleanPath(f *testing.F) {
	f.Add("path=..%2F..%2Fa+b&force=True&depth=2&mode=420&uid=0")
	f.Add("path=%00;%")
	f.Fuzz(func(t *testing.T, raw string) {
		q, err := parseQuery(raw)
		if err != nil && !errors.Is(err, rpc.Invalid) {
			t.Fatal(err)
		}
		if err == nil && (!path.IsAbs(q.path) || slices.Contains(split(q.path), "..") || q.depth < 1 || q.Mode != nil && *q.Mode > permissions) {
			t.Errorf("got %+v", q)
		}
	})
}
