package harness

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
)

// Sandbox is a sandbox's record, and the way to its agent through the gateway.
type Sandbox struct {
	client.Sandbox
	Agent envd.Client
	dev   *Instance
}

// Create starts a sandbox that is deleted after the test. By default it has an hour to live.
func (d *Instance) Create(t testing.TB, req client.CreateSandboxRequest) *Sandbox {
	t.Helper()
	if req.TimeoutSeconds == 0 {
		req.TimeoutSeconds = 3600
	}
	sb, err := d.Client.CreateSandbox(Context(t), req)
	if err != nil {
		t.Fatalf("create a sandbox: %v", err)
	}
	return d.Attach(t, sb)
}

// Attach wraps a sandbox that was made another way, such as by a fork, and deletes it after the test.
func (d *Instance) Attach(t testing.TB, sb client.Sandbox) *Sandbox {
	d.removeLater(t, "sandbox "+sb.ID, func() error { return d.Client.DeleteSandbox(Context(t), sb.ID) })
	base, header := d.Client.Gateway(sb, client.AgentPort)
	return &Sandbox{Sandbox: sb, Agent: envd.Client{Base: base, Header: header}, dev: d}
}

func (d *Instance) removeLater(t testing.TB, what string, remove func() error) {
	t.Cleanup(func() {
		if !d.running() {
			return
		}
		if err := remove(); err != nil && !errors.Is(err, client.ErrNotFound) {
			t.Errorf("delete %s: %v", what, err)
		}
	})
}

// Delete deletes the sandbox now.
func (s *Sandbox) Delete(t testing.TB) {
	t.Helper()
	if err := s.dev.Client.DeleteSandbox(Context(t), s.ID); err != nil {
		t.Fatalf("delete sandbox %s: %v", s.ID, err)
	}
}

// Run runs a command to its end, whatever its exit code.
func (s *Sandbox) Run(t testing.TB, cmd envd.Command) Result {
	t.Helper()
	var stdout, stderr strings.Builder
	exit, err := s.Agent.Run(Context(t), cmd, &stdout, &stderr)
	if err != nil {
		t.Fatalf("run %s %q in %s: %v\n%s%s", cmd.Cmd, cmd.Args, s.ID, err, &stdout, &stderr)
	}
	return Result{Code: exit.Code, Stdout: stdout.String(), Stderr: stderr.String()}
}

// Script returns a command for a plain shell, which starts much faster than a login shell. An
// empty user means the default one.
func Script(user, script string) envd.Command {
	return envd.Command{Cmd: "/bin/sh", Args: []string{"-c", script}, User: user}
}

// Sh runs a script that must succeed, and returns its output without the white space around it.
func (s *Sandbox) Sh(t testing.TB, script string) string {
	t.Helper()
	return s.Run(t, Script("", script)).OK(t)
}

// Sudo is Sh as root.
func (s *Sandbox) Sudo(t testing.TB, script string) string {
	t.Helper()
	return s.Run(t, Script("root", script)).OK(t)
}

// Get requests a path from a server in the sandbox, through the gateway.
func (s *Sandbox) Get(t testing.TB, port int, path string) (status int, body string) {
	t.Helper()
	base, header := s.dev.Client.Gateway(s.Sandbox, port)
	return Request(t, http.MethodGet, base+path, header, nil)
}

// Request makes an HTTP request that must get a reply.
func Request(t testing.TB, method, url string, header http.Header, body io.Reader) (status int, reply string) {
	t.Helper()
	req, err := http.NewRequestWithContext(Context(t), method, url, body)
	ensure.NoError(t, err)
	req.Header = header
	res, err := http.DefaultClient.Do(req)
	ensure.NoError(t, err)
	defer res.Body.Close()
	data, err := io.ReadAll(res.Body)
	if err != nil {
		t.Fatalf("%s %s: %v", method, url, err)
	}
	return res.StatusCode, string(data)
}

// Build builds a template that is deleted after the test. It costs a cold boot.
func (d *Instance) Build(t testing.TB, spec client.TemplateSpec) client.Template {
	t.Helper()
	tpl, err := d.Client.CreateTemplate(Context(t), spec)
	if err != nil {
		t.Fatalf("create template %s: %v", spec.Name, err)
	}
	id := tpl.ID
	d.removeLater(t, "template "+spec.Name, func() error { return d.Client.DeleteTemplate(Context(t), id) })
	build, err := d.Client.WaitBuild(Context(t), id, tpl.Build.ID)
	if err != nil || build.Status != client.BuildReady {
		t.Fatalf("build template %s: %v %s\n%s", spec.Name, err, build.Failure, build.Log)
	}
	if tpl, err = d.Client.Template(Context(t), id); err != nil {
		t.Fatal(err)
	}
	return tpl
}

// Pool makes a pool that is deleted after the test, and waits until it is full.
func (d *Instance) Pool(t testing.TB, spec client.PoolSpec) client.Pool {
	t.Helper()
	pool, err := d.Client.CreatePool(Context(t), spec)
	if err != nil {
		t.Fatalf("create pool %s: %v", spec.Name, err)
	}
	d.removeLater(t, "pool "+spec.Name, func() error { return d.Client.DeletePool(Context(t), pool.ID) })
	d.AwaitPool(t, pool.ID, client.PoolStatus{Ready: spec.Warm})
	return pool
}

// AwaitPool waits until a pool has the given status.
func (d *Instance) AwaitPool(t testing.TB, ref string, want client.PoolStatus) {
	t.Helper()
	Eventually(t, func() error {
		pool, err := d.Client.Pool(Context(t), ref)
		if err == nil && pool.Status != want {
			return fmt.Errorf("pool %s has %+v, want %+v", ref, pool.Status, want)
		}
		return err
	})
}
