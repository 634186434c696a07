package agent_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

const patience = 2 * time.Minute

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

// machine records what would have been done to a guest's kernel.
type machine struct {
	mu    sync.Mutex
	calls []string
}

func (m *machine) record(call string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.calls = append(m.calls, call)
	return nil
}

func (m *machine) SetClock(now time.Time) error { return m.record(fmt.Sprint("clock ", now.Unix())) }
func (m *machine) Reseed(entropy []byte) error  { return m.record("reseed " + string(entropy)) }
func (m *machine) Sync()                        { _ = m.record("sync") }
func (m *machine) DropCache() error             { return m.record("drop cache") }

func (m *machine) MountDrive(d agentapi.Mount) error { return m.record("mount " + d.Path) }

func (m *machine) history() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return strings.Join(m.calls, "; ")
}

// guest is an agent on loopback. Its default user "me" is whoever runs the test; "other" needs root.
type guest struct {
	envd.Client
	t       *testing.T
	ctx     context.Context
	home    string
	runDir  string
	machine *machine
	control rpc.Client
}

type controlTransport struct{ http.RoundTripper }

func (c controlTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set(agentapi.ControlHeader, "1")
	return c.RoundTripper.RoundTrip(r)
}

func newGuest(t *testing.T, options ...func(*agent.Config)) *guest {
	t.Helper()
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	g := &guest{t: t, ctx: ctx, home: t.TempDir(), runDir: t.TempDir(), machine: &machine{}}
	etc := t.TempDir()
	write(t, etc+"/passwd", fmt.Sprintf("me:x:%d:%d::%s:/bin/sh\nother:x:4242:4243::/nonexistent:/bin/sh\n", os.Getuid(), os.Getgid(), g.home))
	write(t, etc+"/group", fmt.Sprintf("us:x:%d:\nothers:x:4243:\nextra:x:4244:someone,other\n", os.Getgid()))
	loopback := netip.MustParseAddr("127.0.0.1")
	config := agent.Config{
		Address: netip.AddrPortFrom(loopback, 0), Peer: loopback, DialHosts: []netip.Addr{loopback},
		Machine: g.machine, EtcDir: etc, RunDir: g.runDir, Logger: slog.New(slog.DiscardHandler),
	}
	for _, option := range options {
		option(&config)
	}
	server, err := agent.Listen(config)
	ensure.NoError(t, err)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve() })
	t.Cleanup(func() {
		ensure.NoError(t, server.Close())
		serving.Wait()
	})
	g.Client = envd.Client{HTTP: &http.Client{Transport: &http.Transport{DisableCompression: true}}, Base: "http://" + server.Addr().String()}
	// A greeting resets open connections, so a call that reused one could fail.
	g.control = rpc.Client{HTTP: &http.Client{Transport: controlTransport{&http.Transport{DisableKeepAlives: true}}}, Base: g.Base}
	g.setDefaults(agentapi.Defaults{User: "me"})
	return g
}

func (g *guest) setDefaults(defaults agentapi.Defaults) {
	g.t.Helper()
	_, err := agentapi.SetDefaults.Call(g.ctx, g.control, defaults)
	ensure.NoError(g.t, err)
}

func sh(script string) envd.Command {
	return envd.Command{Cmd: "/bin/sh", Args: []string{"-c", script}}
}

// output runs a command that must succeed.
func (g *guest) output(cmd envd.Command) string {
	g.t.Helper()
	var stdout, stderr strings.Builder
	exit, err := g.Run(g.ctx, cmd, &stdout, &stderr)
	if err != nil || exit.Code != 0 {
		g.t.Fatalf("%v: %+v, %v, stderr %q", cmd, exit, err, stderr.String())
	}
	return stdout.String()
}

func (g *guest) start(cmd envd.Command) *envd.Stream {
	g.t.Helper()
	stream, err := g.Start(g.ctx, cmd)
	ensure.NoError(g.t, err)
	g.t.Cleanup(stream.Close)
	return stream
}

func (g *guest) wait(stream *envd.Stream) (string, envd.Exit) {
	g.t.Helper()
	var stdout strings.Builder
	exit, err := stream.Wait(&stdout, nil)
	ensure.NoError(g.t, err)
	return stdout.String(), exit
}

func (g *guest) running() []envd.ProcessInfo {
	return call[envd.ListResponse](g, envd.PathList, nil).Processes
}

func call[Resp any](g *guest, path string, req any) (resp Resp) {
	g.t.Helper()
	ensure.NoError(g.t, g.Call(g.ctx, path, "", req, &resp))
	return resp
}

func (g *guest) refuses(code envd.Code, path string, req any) {
	g.t.Helper()
	wantCode(g.t, g.Call(g.ctx, path, "", req, &envd.Empty{}), code)
}

// open sends a request with headers given as name, value, name, value.
func (g *guest) open(method, path string, body io.Reader, headers ...string) *http.Response {
	g.t.Helper()
	req, err := http.NewRequestWithContext(g.ctx, method, g.Base+path, body)
	ensure.NoError(g.t, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	res, err := g.HTTP.Do(req)
	ensure.NoError(g.t, err)
	g.t.Cleanup(func() { _ = res.Body.Close() })
	return res
}

// stream calls a streaming method, and returns a function that gives each frame's text in turn.
func (g *guest) stream(path string, messages []any, headers ...string) func() string {
	g.t.Helper()
	var body []byte
	for _, message := range messages {
		text, err := json.Marshal(message)
		ensure.NoError(g.t, err)
		body = envd.AppendFrame(body, 0, text)
	}
	res := g.open(http.MethodPost, path, bytes.NewReader(body), append(headers, "Content-Type", envd.ContentTypeStream)...)
	frames := envd.FrameReader{R: res.Body, MaxBytes: 1 << 20}
	return func() string {
		g.t.Helper()
		_, payload, err := frames.Next()
		ensure.NoError(g.t, err)
		return string(payload)
	}
}

func (g *guest) eventually(what string, done func() bool) {
	g.t.Helper()
	for !done() {
		select {
		case <-g.ctx.Done():
			g.t.Fatalf("gave up waiting until %s", what)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func (g *guest) path(name string) string { return filepath.Join(g.home, name) }

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got  %#v\nwant %#v", got, want)
	}
}

func contains(t *testing.T, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("%q does not contain %q", got, want)
	}
}

func wantCode(t *testing.T, err error, code envd.Code) {
	t.Helper()
	if !errors.Is(err, code) {
		t.Errorf("got %#v, want %s", err, code)
	}
}

func write(t *testing.T, path, content string) {
	t.Helper()
	ensure.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	ensure.NoError(t, os.WriteFile(path, []byte(content), 0o644))
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	ensure.NoError(t, err)
	return string(data)
}

func text(t *testing.T, r io.Reader) string {
	t.Helper()
	data, err := io.ReadAll(r)
	ensure.NoError(t, err)
	return string(data)
}
