package registry

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	it "github.com/warren-vm/warren/testkit/imagetest"
)

var (
	layer = it.Plain(it.Tar(it.File("a", 0o644, strings.Repeat("content", 10000))))
	image = it.Image{Layers: []it.Layer{layer}, Env: []string{"A=1=2", "bare"}, User: "7:8", Workdir: "/w"}
	login = hostrpc.RegistryLogin{Username: "name", Password: "secret"}
)

// serve returns the address of a registry with app:1. It shows each request to intercept, which
// reports whether it has answered.
func serve(t *testing.T, intercept func(http.ResponseWriter, *http.Request) bool) (string, *it.Memory) {
	memory := new(it.Memory)
	memory.Put("app:1", image.Manifest())
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if intercept == nil || !intercept(w, r) {
			memory.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(s.Close)
	return s.Listener.Addr().String(), memory
}

func newClient(mirrors ...Mirror) *Client {
	return newClientAllowing([]string{"127.0.0.1"}, mirrors...)
}

func newClientAllowing(entries []string, mirrors ...Mirror) *Client {
	var allowed []Allowed
	for _, entry := range entries {
		allowed = append(allowed, ensure.Value(ParseAllowed(entry)))
	}
	c := New(mirrors, allowed, slog.New(slog.DiscardHandler))
	c.firstWait = time.Millisecond
	return c
}

// pull resolves an image and returns its layers' bytes.
func pull(t *testing.T, c *Client, ref string, login hostrpc.RegistryLogin) (data []byte, err error) {
	src := hostrpc.ImageSource{Ref: ref, Login: login}
	img, err := c.Resolve(t.Context(), src)
	if err != nil {
		return nil, err
	}
	err = c.Download(t.Context(), hostrpc.LayerSource{ImageSource: src, Layer: img.Layers[0]}, func(r io.Reader) (err error) {
		data, err = io.ReadAll(r)
		return err
	})
	return data, err
}

func wantPull(t *testing.T, c *Client, ref string, login hostrpc.RegistryLogin, want error) {
	t.Helper()
	if data, err := pull(t, c, ref, login); !errors.Is(err, want) || err == nil && !bytes.Equal(data, layer.Blob) {
		t.Errorf("%s gives %d bytes and the error %v, want %v", ref, len(data), err, want)
	} else if err != nil && strings.Contains(err.Error(), "secret") {
		t.Errorf("the error shows a secret: %v", err)
	}
}

func isLayer(r *http.Request) bool {
	return r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, layer.DiffID)
}

func TestAnIndexGivesThisPlatformsImage(t *testing.T) {
	host, memory := serve(t, nil)
	attestation := it.Image{}.Manifest()
	attestation.Platform, attestation.Annotations = "unknown/unknown", map[string]string{"vnd.docker.reference.type": "attestation-manifest"}
	docker := image
	docker.Docker = true
	index := it.Index(attestation, it.Image{Arch: "s390x"}.Manifest(), it.Index(docker.Manifest()))
	memory.Put("app:multi", index)
	for _, ref := range []string{"/app:multi", "/app@" + index.Digest()} {
		got, err := newClient().Resolve(t.Context(), hostrpc.ImageSource{Ref: host + ref})
		if c := got.Config; err != nil || got.Digest != index.Digest() || len(got.Layers) != 1 || fmt.Sprint(c.Env, c.User, c.Workdir) != "map[A:1=2]7:8/w" {
			t.Errorf("%s gives %+v, %v", ref, got, err)
		}
	}
}

func TestEachFaultHasItsOwnError(t *testing.T) {
	host, memory := serve(t, nil)
	other := it.Image{Arch: "s390x"}.Manifest()
	block := layer
	block.Annotations = map[string]string{overlaybdPrefix + "blob-digest": layer.DiffID, overlaybdPrefix + "blob-fs-type": "erofs"}
	for _, name := range []string{"swapped", "damaged", "short", "incomplete"} {
		memory.Put(name+":1", image.Manifest())
	}
	memory.Put("app:other", other)
	memory.Put("app:others", it.Index(other))
	memory.Put("app:block", it.Image{Layers: []it.Layer{block}}.Manifest())
	memory.Set("app/manifests/old", it.Document{Data: []byte(`{"schemaVersion":1}`)})
	memory.Set("app/manifests/page", it.Document{Data: []byte(`<p>secret</p>`)})
	memory.Set("swapped/manifests/"+image.Manifest().Digest(), other)
	memory.Set("damaged/blobs/"+layer.DiffID, it.Document{Data: bytes.ToUpper(layer.Blob)})
	memory.Set("short/blobs/"+layer.DiffID, it.Document{Data: layer.Blob[:100]})
	memory.Set("incomplete/blobs/"+layer.DiffID, it.Document{})
	for ref, want := range map[string]error{
		"app:1": nil, "app:2": ErrMissing, "incomplete:1": ErrMissing, "app:other": ErrPlatform, "app:others": ErrPlatform,
		"app:block": ErrFormat, "app:old": ErrFormat, "app:page": ErrFormat,
		"swapped@" + image.Manifest().Digest(): ErrDigest, "damaged:1": ErrDigest, "short:1": ErrDigest,
	} {
		wantPull(t, newClient(), host+"/"+ref, hostrpc.RegistryLogin{}, want)
	}
}

func TestBasicAndTokenLogins(t *testing.T) {
	valid := func(r *http.Request) bool {
		user, password, _ := r.BasicAuth()
		return user == login.Username && password == login.Password
	}
	challenge := func(w http.ResponseWriter, value string) bool {
		w.Header().Set("WWW-Authenticate", value)
		http.Error(w, "secret", http.StatusUnauthorized)
		return true
	}
	basic, _ := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		return !valid(r) && challenge(w, `Basic realm="test"`)
	})
	token, _ := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path == "/token" && valid(r) && r.FormValue("scope") == "repository:app:pull" {
			fmt.Fprint(w, `{"token":"granted"}`)
			return true
		}
		return r.Header.Get("Authorization") != "Bearer granted" && challenge(w, `Bearer realm="http://`+r.Host+`/token",service="test"`)
	})
	for _, host := range []string{basic, token} {
		wantPull(t, newClient(), host+"/app:1", login, nil)
		wantPull(t, newClient(), host+"/app:1", hostrpc.RegistryLogin{}, ErrLogin)
		wantPull(t, newClient(), host+"/app:1", hostrpc.RegistryLogin{Username: "name", Password: "wrong secret"}, ErrLogin)
	}
}

func TestWhatAnotherKindOfServerSaysIsNotRepeated(t *testing.T) {
	page, _ := serve(t, func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, "secret", http.StatusNotFound)
		return true
	})
	wantPull(t, newClient(), page+"/app:1", login, ErrFormat)
	noToken, _ := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != "/other" {
			w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+r.Host+`/other"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
		fmt.Fprint(w, `{"secret":1}`)
		return true
	})
	wantPull(t, newClient(), noToken+"/app:1", login, ErrUnavailable)
}

func TestRedirectsAndMirrorsGetNoLogin(t *testing.T) {
	var served atomic.Int32
	elsewhere, _ := serve(t, func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Header.Get("Authorization") != "" {
			t.Errorf("%s got the login", r.URL)
		}
		if isLayer(r) {
			served.Add(1)
		}
		return false
	})
	redirecting, _ := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		if strings.Contains(r.URL.Path, "/blobs/") {
			http.Redirect(w, r, "http://"+elsewhere+r.URL.Path, http.StatusTemporaryRedirect)
			return true
		}
		return false
	})
	wantPull(t, newClient(), redirecting+"/app:1", login, nil)
	origin, _ := serve(t, nil)
	wantPull(t, newClient(Mirror{For: origin, URL: &url.URL{Scheme: "http", Host: elsewhere}}), origin+"/app:1", login, nil)
	if served.Load() != 2 {
		t.Errorf("the other server sent the layer %d times, want 2", served.Load())
	}
}

func TestAMirrorThatFailsIsPassedOver(t *testing.T) {
	origin, _ := serve(t, nil)
	damaged, memory := serve(t, nil)
	memory.Set("app/blobs/"+layer.DiffID, it.Document{Data: bytes.ToUpper(layer.Blob)})
	var mirrors []Mirror
	for _, address := range []string{damaged + "/empty", damaged} {
		m, err := ParseMirror(origin + "=http://" + address)
		if err != nil {
			t.Fatal(err)
		}
		mirrors = append(mirrors, m)
	}
	wantPull(t, newClient(mirrors...), origin+"/app:1", login, nil)
}

func TestRateLimitsAreWaitedOut(t *testing.T) {
	var requests atomic.Int32
	host, _ := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		if strings.Contains(r.URL.Path, "/exhausted/") {
			w.Header().Set("Retry-After", "3600")
		} else if requests.Add(1)%3 == 0 {
			return false
		}
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	wantPull(t, newClient(), host+"/app:1", login, nil)
	wantPull(t, newClient(), host+"/exhausted:1", login, ErrRateLimit)
}

func TestACutDownloadGoesOnWhereItStopped(t *testing.T) {
	var resumedAt atomic.Value
	host, _ := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		if resumedAt.Store(r.Header.Get("Range")); !isLayer(r) || r.Header.Get("Range") != "" {
			return false
		}
		w.Header().Set("Content-Length", fmt.Sprint(len(layer.Blob)))
		_, _ = w.Write(layer.Blob[:20000])
		return true
	})
	wantPull(t, newClient(), host+"/app:1", login, nil)
	if got := resumedAt.Load(); got != "bytes=20000-" {
		t.Errorf("the last request asked for %q", got)
	}
}
