package registry

import (
	"errors"
	"net/http"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	it "github.com/warren-vm/warren/testkit/imagetest"
)

func isManifest(r *http.Request, method string) bool {
	return r.Method == method && strings.Contains(r.URL.Path, "/manifests/")
}

func TestOnlyManifestsThatHaveChangedAreDownloaded(t *testing.T) {
	var gets atomic.Int32
	var tagged atomic.Value
	host, memory := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		if isManifest(r, http.MethodGet) {
			gets.Add(1)
		} else if isManifest(r, http.MethodHead) && r.Header.Get("Accept") == manifestTypes {
			w.Header().Set("Docker-Content-Digest", tagged.Load().(string))
		}
		return false
	})
	var last hostrpc.Image
	lookUp := func(what, id string, d it.Document, wantGets int32) {
		t.Helper()
		memory.Put("app:latest", d)
		tagged.Store(d.Digest())
		src := hostrpc.ImageSource{Ref: host + "/app" + id}
		want := ensure.Value(newClient().Resolve(t.Context(), src))
		gets.Store(0)
		last = ensure.Value(newClient().Resolve(t.Context(), src, last.Manifests...))
		if !reflect.DeepEqual(last, want) || last.Digest != d.Digest() || gets.Load() != wantGets {
			t.Errorf("%s takes %d GETs, want %d, and gives %+v", what, gets.Load(), wantGets, last)
		}
	}
	index, changed := it.Index(image.Manifest()), image
	changed.User = "another"
	lookUp("the first look-up", ":latest", index, 2)
	lookUp("a tag that has not moved", ":latest", index, 0)
	lookUp("its digest", "@"+index.Digest(), index, 0)
	lookUp("an index with one more platform", ":latest", it.Index(image.Manifest(), it.Image{Arch: "s390x"}.Manifest()), 1)
	lookUp("a tag that has moved", ":latest", it.Index(changed.Manifest()), 2)
}

func TestARegistryThatIsPoorAtHEADIsAskedWithGET(t *testing.T) {
	for _, status := range []int{http.StatusOK, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusNotImplemented} {
		host, memory := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
			if isManifest(r, http.MethodHead) {
				w.WriteHeader(status)
			}
			return isManifest(r, http.MethodHead)
		})
		moved := it.Image{User: "another"}.Manifest()
		memory.Put("app:1", moved)
		got, err := newClient().Resolve(t.Context(), hostrpc.ImageSource{Ref: host + "/app:1"}, image.Manifest().Data)
		if err != nil || got.Digest != moved.Digest() {
			t.Errorf("after a HEAD that gives %d: %+v, %v", status, got, err)
		}
	}
}

func TestAKnownManifestOpensNothingToAnotherLogin(t *testing.T) {
	manifest := image.Manifest()
	for _, private := range []string{"/manifests/", it.Digest(manifest.Blobs[0]), it.Digest(manifest.Blobs[1])} {
		host, _ := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
			w.Header().Set("Docker-Content-Digest", manifest.Digest())
			if _, password, _ := r.BasicAuth(); password == login.Password || !strings.Contains(r.URL.Path, private) {
				return false
			}
			w.WriteHeader(http.StatusUnauthorized)
			return true
		})
		for _, ref := range []string{host + "/app:1", host + "/app@" + manifest.Digest()} {
			c := newClient()
			owners := ensure.Value(c.Resolve(t.Context(), hostrpc.ImageSource{Ref: ref, Login: login}))
			if _, err := c.Resolve(t.Context(), hostrpc.ImageSource{Ref: ref}, owners.Manifests...); !errors.Is(err, ErrLogin) {
				t.Errorf("where %s is private, %s without a login gives %v", private, ref, err)
			}
		}
	}
}
