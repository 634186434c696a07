// Package docker tests the Docker endpoint with real VMs.
//
// The tests share one `warren dev` and one registry. Each runs its own `warren docker serve`.
package docker

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestMain(m *testing.M) { os.Exit(harness.Main(m)) }

var must = ensure.NoError

func wantEqual[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// registry serves the tests' images for as long as the package runs.
var registry = sync.OnceValues(func() (*imagetest.Memory, string) {
	images := new(imagetest.Memory)
	return images, httptest.NewServer(images).Listener.Addr().String()
})

// cluster returns the shared instance, whose images start with little memory.
func cluster(t *testing.T) *harness.Dev {
	t.Helper()
	must(t, os.Setenv("WARREN_IMAGE_MEMORY_MB", "256"))
	return harness.Shared(t)
}

// publish serves an image as "repository:tag", and returns its full name.
func publish(name string, img imagetest.Image) string {
	images, host := registry()
	images.Put(name, img.Manifest())
	return host + "/" + name
}

// busyboxImage has all of busybox, and the account ann with the ID 1000.
func busyboxImage(t *testing.T) imagetest.Image {
	t.Helper()
	path := needProgram(t, "busybox")
	entries := []imagetest.Entry{
		imagetest.Dir("bin"), imagetest.Dir("etc"), imagetest.Dir("root"),
		imagetest.File("bin/busybox", 0o755, string(ensure.Value(os.ReadFile(path)))),
		imagetest.File("etc/passwd", 0o644, "root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/home/ann:/bin/sh\n"),
		imagetest.File("etc/group", 0o644, "root:x:0:\nann:x:1000:\n"),
	}
	for applet := range strings.FieldsSeq(harness.Exec(t, exec.Command(path, "--list")).OK(t)) {
		if applet != "busybox" {
			entries = append(entries, imagetest.Symlink("bin/"+applet, "busybox"))
		}
	}
	return imagetest.Image{Layers: []imagetest.Layer{imagetest.Plain(imagetest.Tar(entries...))}, Env: []string{"PATH=/bin"}}
}

// busybox returns the name of busyboxImage, which the tests share so that it boots only once.
func busybox(t *testing.T) string {
	t.Helper()
	return publish("library/busybox:1", busyboxImage(t))
}

func needProgram(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil && testsize.Full() && !harness.Lab() {
		t.Fatalf("the full tests need %s", name)
	} else if err != nil {
		t.Skipf("%s is not installed", name)
	}
	return path
}

// endpoint is one `warren docker serve`.
type endpoint struct {
	*harness.Dev
	// Host is the value of DOCKER_HOST.
	Host string
	// HTTP reaches the endpoint, whatever host a URL names.
	HTTP *http.Client

	socket, key string
	cmd         *exec.Cmd
}

// startEndpoint runs an endpoint with a new key of that role. The team's sandboxes are deleted after the test.
func startEndpoint(t *testing.T, role client.Role) *endpoint {
	t.Helper()
	d := cluster(t)
	key, err := d.Client.CreateKey(harness.Context(t), client.CreateKeyRequest{Role: role})
	must(t, err)
	dir, err := os.MkdirTemp("", "docker") // a test's own directory can be too long for a socket
	must(t, err)
	e := &endpoint{Dev: d, socket: filepath.Join(dir, "docker.sock"), key: key.Secret}
	e.Host, e.HTTP = "unix://"+e.socket, &http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", e.socket)
		},
	}}
	t.Cleanup(func() {
		e.kill()
		must(t, os.RemoveAll(dir))
		page, err := d.Client.Sandboxes(harness.Context(t), client.SandboxFilter{})
		must(t, err)
		for _, sb := range page.Items {
			must(t, d.Client.DeleteSandbox(harness.Context(t), sb.ID))
		}
	})
	e.start(t)
	return e
}

// start runs the endpoint, and returns once it listens.
func (e *endpoint) start(t *testing.T) {
	t.Helper()
	e.cmd = e.Command(t, harness.Bin(t, "warren"), "docker", "serve", "--socket", e.socket)
	e.cmd.Env, e.cmd.Stderr = append(e.cmd.Env, "WARREN_API_KEY="+e.key), t.Output()
	stdout, err := e.cmd.StdoutPipe()
	must(t, err)
	must(t, e.cmd.Start())
	if line, err := bufio.NewReader(stdout).ReadString('\n'); !strings.HasPrefix(line, "export DOCKER_HOST=") || !strings.Contains(line, e.Host) {
		t.Fatalf("the endpoint printed %q: %v", line, err)
	}
}

// kill gives the endpoint no chance to tidy up.
func (e *endpoint) kill() {
	if e.cmd != nil && e.cmd.Process != nil {
		_ = e.cmd.Process.Signal(syscall.SIGKILL)
		_ = e.cmd.Wait()
	}
	e.cmd = nil
}

// client prepares a program that knows the endpoint, and nothing of Warren.
func (e *endpoint) client(t *testing.T, program string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := e.Command(t, program, args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + filepath.Dir(e.socket), "DOCKER_HOST=" + e.Host, "DOCKER_BUILDKIT=0"}
	return cmd
}

// command prepares the docker CLI.
func (e *endpoint) command(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	return e.client(t, needProgram(t, "docker"), args...)
}

// docker runs the docker CLI to its end, whatever its exit code.
func (e *endpoint) docker(t *testing.T, args ...string) harness.Result {
	t.Helper()
	return harness.Exec(t, e.command(t, args...))
}

// call makes a request of the Engine API.
func (e *endpoint) call(t *testing.T, method, path string, body io.Reader) (status int, reply string) {
	t.Helper()
	req, err := http.NewRequestWithContext(harness.Context(t), method, "http://docker"+path, body)
	must(t, err)
	req.Header.Set("Content-Type", "application/json")
	res, err := e.HTTP.Do(req)
	must(t, err)
	defer res.Body.Close()
	data, err := io.ReadAll(res.Body)
	must(t, err)
	return res.StatusCode, string(data)
}

// wantFailure checks that a command failed, and said why.
func wantFailure(t *testing.T, r harness.Result, why string) {
	t.Helper()
	if r.Code == 0 || !strings.Contains(r.Stdout+r.Stderr, why) {
		t.Errorf("got %+v, want a failure with %q", r, why)
	}
}
