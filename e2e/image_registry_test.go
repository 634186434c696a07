package e2e

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/crypto/bcrypt"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/imagetest"
)

var registryAccount = client.RegistryCredentials{Username: "reader", Password: "a password"}

// dockerRegistry is Debian's registry, behind a proxy that counts downloads.
type dockerRegistry struct {
	// host is the proxy's address, and base is the URL for uploads.
	host, base string
	dir        string

	mu        sync.Mutex
	downloads map[string]int
	bytes     map[string]int64
}

// lacksTool skips a test whose tool is missing. On Firecracker it fails the test, so that a run of
// the lab that passes has left none out.
func lacksTool(t *testing.T, format string, args ...any) {
	t.Helper()
	if harness.VMM() == "firecracker" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

func needPrograms(t *testing.T, names ...string) {
	t.Helper()
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			lacksTool(t, "%s is not installed: run `sudo make deps`", name)
		}
	}
}

// startDockerRegistry starts a registry. A private one admits only registryAccount.
func startDockerRegistry(t *testing.T, private bool) *dockerRegistry {
	t.Helper()
	needPrograms(t, "docker-registry")
	free, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	target := &url.URL{Scheme: "http", Host: free.Addr().String()}
	must(t, free.Close())
	r := &dockerRegistry{dir: t.TempDir(), base: target.String(), downloads: map[string]int{}, bytes: map[string]int64{}}
	config := fmt.Sprintf("version: 0.1\nstorage: {filesystem: {rootdirectory: %q}}\nhttp: {addr: %q}\n", r.dir, target.Host)
	if private {
		hash, err := bcrypt.GenerateFromPassword([]byte(registryAccount.Password), bcrypt.MinCost)
		must(t, err)
		accounts := filepath.Join(r.dir, "accounts")
		must(t, os.WriteFile(accounts, fmt.Appendf(nil, "%s:%s\n", registryAccount.Username, hash), 0o600))
		config += fmt.Sprintf("auth: {htpasswd: {realm: test, path: %q}}\n", accounts)
		r.base = (&url.URL{Scheme: "http", Host: target.Host, User: url.UserPassword(registryAccount.Username, registryAccount.Password)}).String()
	}
	must(t, os.WriteFile(filepath.Join(r.dir, "config.yml"), []byte(config), 0o600))
	cmd := exec.Command("docker-registry", "serve", filepath.Join(r.dir, "config.yml"))
	must(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	harness.Eventually(t, func() error {
		conn, err := net.Dial("tcp", target.Host)
		if err == nil {
			conn.Close()
		}
		return err
	})

	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	proxy.ModifyResponse = func(res *http.Response) error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if res.Request.Method == http.MethodGet && res.StatusCode/100 == 2 {
			r.downloads[path.Base(res.Request.URL.Path)]++
			r.bytes[path.Base(res.Request.URL.Path)] += res.ContentLength
		}
		return nil
	}
	front := httptest.NewServer(proxy)
	t.Cleanup(front.Close)
	r.host = front.Listener.Addr().String()
	return r
}

// push uploads a document as repository:tag, and returns its reference. The image is evicted from
// the instance after the test.
func (r *dockerRegistry) push(t *testing.T, d *harness.Dev, name string, doc imagetest.Document) string {
	t.Helper()
	must(t, imagetest.Push(r.base, name, doc))
	ref := r.host + "/" + name
	t.Cleanup(func() {
		for _, spelling := range []string{ref, ref + "@" + doc.Digest()} {
			_ = d.Client.EvictImage(harness.Context(t), spelling) // it may never have been used
		}
	})
	return ref
}

func (r *dockerRegistry) downloadsOf(l imagetest.Layer) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.downloads[imagetest.Digest(l.Blob)]
}

func (r *dockerRegistry) bytesOf(l imagetest.Layer) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.bytes[imagetest.Digest(l.Blob)]
}

// damage changes the last byte of a blob where the registry keeps it.
func (r *dockerRegistry) damage(t *testing.T, l imagetest.Layer) {
	hex := imagetest.Digest(l.Blob)[len("sha256:"):]
	last := len(l.Blob) - 1
	must(t, os.WriteFile(filepath.Join(r.dir, "docker/registry/v2/blobs/sha256", hex[:2], hex, "data"), append(l.Blob[:last:last], ^l.Blob[last]), 0o600))
}
