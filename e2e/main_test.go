// Package e2e tests Warren from outside: real daemons, real VMs and the published SDKs.
//
// The tests share one `warren dev` and run one at a time, since several count what it holds.
package e2e

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
)

func TestMain(m *testing.M) { os.Exit(harness.Main(m)) }

var must = ensure.NoError

func wantEqual[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

const (
	servedPort      = 8080
	servedMemoryMiB = 256
)

// served is a small template whose start command answers with its own PID and start time.
var served = client.TemplateSpec{
	Name: "served", CPUCount: 1, MemoryMB: servedMemoryMiB,
	Env: map[string]string{"FROM_TEMPLATE": "yes"},
	Run: []string{`echo built > ~/step`, `cat > ~/serve.py <<END
import os, socket, time
body = b"%d %d" % (os.getpid(), time.time_ns())
server = socket.create_server(("", 8080))
while True:
    with server.accept()[0] as conn:
        try:
            conn.recv(65536)
            conn.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        except OSError:
            pass
END`},
	StartCommand: "python3 -S ~/serve.py",
	ReadyCommand: "curl -fs localhost:8080",
}

// lastingTemplate builds a template on first use. It stays for later tests, since a build costs a boot.
func lastingTemplate(t *testing.T, d *harness.Dev, spec client.TemplateSpec) client.Template {
	t.Helper()
	tpl, err := d.Client.Template(harness.Context(t), spec.Name)
	if errors.Is(err, client.ErrNotFound) {
		tpl, err = d.Client.CreateTemplate(harness.Context(t), spec)
	}
	must(t, err)
	build, err := d.Client.WaitBuild(harness.Context(t), tpl.ID, tpl.Build.ID)
	if err != nil || build.Status != client.BuildReady {
		t.Fatalf("build %s: %v %s\n%s", spec.Name, err, build.Failure, build.Log)
	}
	tpl, err = d.Client.Template(harness.Context(t), tpl.ID)
	must(t, err)
	return tpl
}

func servedTemplate(t *testing.T, d *harness.Dev) client.Template {
	t.Helper()
	return lastingTemplate(t, d, served)
}

func createServed(t *testing.T, d *harness.Dev) *harness.Sandbox {
	t.Helper()
	return d.Create(t, client.CreateSandboxRequest{Template: servedTemplate(t, d).Spec.Name})
}

// serverIdentity asks the start command's server who it is.
func serverIdentity(t *testing.T, sb *harness.Sandbox) string {
	t.Helper()
	status, body := sb.Get(t, servedPort, "/")
	if status != http.StatusOK || len(strings.Fields(body)) != 2 {
		t.Fatalf("the server in %s answered %d %q", sb.ID, status, body)
	}
	return body
}

// callAPI sends a raw request with the instance's key.
func callAPI(t *testing.T, d *harness.Dev, method, path, body string) (int, string) {
	t.Helper()
	return harness.Request(t, method, d.Endpoint+path, apiHeader(d.APIKey), strings.NewReader(body))
}

func apiHeader(key string) http.Header {
	return http.Header{"X-Api-Key": {key}, "Content-Type": {"application/json"}}
}

// listed returns the IDs of the running and paused sandboxes.
func listed(t *testing.T, d *harness.Dev) []string {
	t.Helper()
	page, err := d.Client.Sandboxes(harness.Context(t), client.SandboxFilter{})
	must(t, err)
	var ids []string
	for _, sb := range page.Items {
		ids = append(ids, sb.ID)
	}
	return ids
}

// restingUsage waits until the host has stopped making and freeing slots in the background.
func restingUsage(t *testing.T, d *harness.Dev) harness.Usage {
	t.Helper()
	var last harness.Usage
	var since time.Time
	harness.Eventually(t, func() error {
		if now := d.Usage(t); !maps.Equal(now, last) {
			last, since = now, time.Now()
		}
		if time.Since(since) < harness.Scale(2*time.Second) { // longer than any refill is put off
			return fmt.Errorf("the host's usage keeps changing: %v", last)
		}
		return nil
	})
	return last
}

func awaitBaseline(t *testing.T, d *harness.Dev, baseline harness.Usage) {
	t.Helper()
	harness.Eventually(t, func() error { return d.Usage(t).Within(baseline) })
}
