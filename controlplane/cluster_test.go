package controlplane_test

import (
	"context"
	"encoding/json"
	"flag"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/simhost"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for timers, so more of them than there are CPUs can run at once.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// cluster is a real control plane with simulated hosts.
type cluster struct {
	*client.Client
	t     *testing.T
	ctx   context.Context
	dir   string
	key   string
	http  *http.Client
	store *simhost.Store
	host  *simhost.Host

	endpoint string
	address  atomic.Value
	stop     func()
	// configure, if set, changes the settings of each start.
	configure func(*controlplane.Config)
}

// Short names for what every test here calls.
var check, eventually, wantError = ensure.NoError, ensure.Eventually, ensure.Error

func must[T any](v T, err error) T { return ensure.Value(v, err) }

func errOf[T any](_ T, err error) error { return err }

// startBare starts a control plane that has no host.
func startBare(t *testing.T) *cluster {
	t.Parallel()
	c := &cluster{t: t, ctx: t.Context(), dir: t.TempDir(), store: &simhost.Store{}, http: &http.Client{Transport: &http.Transport{}}}
	c.start()
	t.Cleanup(func() { c.stop() })
	return c
}

func startCluster(t *testing.T) *cluster {
	c := startBare(t)
	c.host = c.join(simhost.Config{})
	c.awaitHealth()
	return c
}

func (c *cluster) awaitHealth() {
	eventually(c.t, "the cluster is healthy", func() bool { return c.Health(c.ctx) == nil })
}

// start runs the server, on new ports each time.
func (c *cluster) start() {
	addresses := filepath.Join(c.dir, "addresses.json")
	_ = os.Remove(addresses)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		cfg := controlplane.Config{
			DataDir: c.dir, Listen: "127.0.0.1:0", ClusterListen: "127.0.0.1:0", Domain: "warren.test",
			Logger: slog.New(slog.NewTextHandler(c.t.Output(), nil)),
		}
		if c.configure != nil {
			c.configure(&cfg)
		}
		if err := controlplane.Run(ctx, cfg); err != nil {
			c.t.Errorf("Run: %v", err)
		}
	}()
	c.stop = func() { c.http.CloseIdleConnections(); cancel(); <-done }
	var at struct{ API, Cluster string }
	eventually(c.t, "the server writes its addresses", func() bool {
		data, err := os.ReadFile(addresses)
		return err == nil && json.Unmarshal(data, &at) == nil
	})
	c.address.Store(at.Cluster)
	c.endpoint, c.key = at.API, c.secret("admin.key")
	c.Client = must(client.New(client.Config{Endpoint: at.API, APIKey: c.key, HTTPClient: c.http, MaxRetries: -1}))
}

func (c *cluster) restart() {
	c.stop()
	c.start()
}

func (c *cluster) secret(name string) string {
	return strings.TrimSpace(string(must(os.ReadFile(filepath.Join(c.dir, name)))))
}

func (c *cluster) clusterAddress() string {
	address, _ := c.address.Load().(string)
	return address
}

func (c *cluster) join(cfg simhost.Config) *simhost.Host {
	cfg.Dir, cfg.Server, cfg.Token, cfg.Store = c.t.TempDir(), c.clusterAddress, c.secret("join.token"), c.store
	h := must(simhost.Join(c.ctx, cfg))
	c.t.Cleanup(h.Down)
	eventually(c.t, "the host is ready", func() bool {
		for _, listed := range must(c.Hosts(c.ctx)) {
			if listed.ID == h.ID() && listed.Ready {
				return true
			}
		}
		return false
	})
	return h
}

func (c *cluster) create(template string) client.Sandbox {
	return must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: template}))
}

func (c *cluster) get(id string) client.Sandbox { return must(c.Sandbox(c.ctx, id)) }

func (c *cluster) pause(id string) client.Sandbox {
	return must(c.Pause(c.ctx, id, client.PauseRequest{}))
}

func (c *cluster) quickPause(id string) client.Sandbox {
	return must(c.Pause(c.ctx, id, client.PauseRequest{Quick: true}))
}

func (c *cluster) resume(id string) client.Sandbox {
	return must(c.Resume(c.ctx, id, client.ResumeRequest{}))
}

func (c *cluster) snapshot(id, name string) client.Snapshot {
	return must(c.CreateSnapshot(c.ctx, id, client.CreateSnapshotRequest{Name: name}))
}

func (c *cluster) list() []client.Sandbox {
	return must(c.Sandboxes(c.ctx, client.SandboxFilter{})).Items
}

func (c *cluster) snapshots(sandboxID string) []client.Snapshot {
	return must(c.Snapshots(c.ctx, client.SnapshotFilter{SandboxID: sandboxID})).Items
}

func (c *cluster) awaitState(id string, want client.SandboxState) client.Sandbox {
	c.t.Helper()
	eventually(c.t, "the sandbox is "+string(want), func() bool { return c.get(id).State == want })
	return c.get(id)
}

func (c *cluster) await(t client.Template) client.Build {
	return must(c.WaitBuild(c.ctx, t.ID, t.Build.ID))
}

func (c *cluster) build(spec client.TemplateSpec) client.Template {
	c.t.Helper()
	t := must(c.CreateTemplate(c.ctx, spec))
	if b := c.await(t); b.Status != client.BuildReady {
		c.t.Fatalf("the build is %s: %s", b.Status, b.Failure)
	}
	return must(c.Template(c.ctx, t.ID))
}

// pool makes a template and a pool of it, both named "web", and waits until it is full.
func (c *cluster) pool(spec client.PoolSpec) client.Pool {
	spec.Name, spec.TemplateID = "web", c.build(client.TemplateSpec{Name: "web", Run: []string{"v1"}}).ID
	p := must(c.CreatePool(c.ctx, spec))
	c.awaitWarm(spec.Warm)
	return p
}

func (c *cluster) awaitWarm(n int) {
	c.t.Helper()
	eventually(c.t, "the pool is at its size", func() bool { return must(c.Pool(c.ctx, "web")).Status.Ready == n })
}

// awaitIdleHost waits until the host has that many VMs, and holds no capture.
func (c *cluster) awaitIdleHost(vms int) {
	c.t.Helper()
	eventually(c.t, "the host has let go of the rest", func() bool {
		gotVMs, captures := c.host.Holdings()
		return gotVMs == vms && captures == 0
	})
}

// awaitStored waits until collection leaves that many captures in the store.
func (c *cluster) awaitStored(n int) {
	c.t.Helper()
	eventually(c.t, "collection has left only what is in use", func() bool {
		must(c.Collect(c.ctx))
		return len(c.store.Captures()) == n
	})
}

type response struct {
	status int
	header http.Header
	body   string
}

func (r response) into(v any) {
	if err := json.Unmarshal([]byte(r.body), v); err != nil {
		panic(r.body)
	}
}

// send makes a request with the API key and pairs of further headers.
func (c *cluster) send(method, path, body string, header ...string) response {
	req := must(http.NewRequestWithContext(c.ctx, method, c.endpoint+path, strings.NewReader(body)))
	req.Header.Set("X-API-Key", c.key)
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	res := must(c.http.Do(req))
	defer res.Body.Close()
	return response{res.StatusCode, res.Header, string(must(io.ReadAll(res.Body)))}
}

func (c *cluster) want(status int, method, path, body string, header ...string) response {
	c.t.Helper()
	res := c.send(method, path, body, header...)
	if res.status != status {
		c.t.Fatalf("%s %s: got %d %s, want %d", method, path, res.status, res.body, status)
	}
	return res
}

func (c *cluster) sendGuest(sb client.Sandbox, method, body string) response {
	return c.send(method, "/", body, "E2b-Sandbox-Id", sb.ID, "E2b-Sandbox-Port", "49983", "X-Access-Token", sb.AccessToken)
}

// guest reads the sandbox through the gateway.
func (c *cluster) guest(sb client.Sandbox) (g simhost.Guest) {
	c.t.Helper()
	res := c.sendGuest(sb, http.MethodGet, "")
	if res.status != http.StatusOK {
		c.t.Fatalf("the guest's reply is %d %s", res.status, res.body)
	}
	res.into(&g)
	return g
}

func (c *cluster) write(sb client.Sandbox, data string) {
	c.t.Helper()
	if res := c.sendGuest(sb, http.MethodPut, data); res.status != http.StatusOK {
		c.t.Fatalf("the guest's reply is %d %s", res.status, res.body)
	}
}

func (c *cluster) wantGuest(sb client.Sandbox, disk, memory string) {
	c.t.Helper()
	if g := c.guest(sb); g.Disk != disk || g.Memory != memory {
		c.t.Fatalf("the guest has disk %q and memory %q, want %q and %q", g.Disk, g.Memory, disk, memory)
	}
}

// holdReply lets the host do the method's work, and keeps back its replies until release.
// Once reached is closed, the work of one call is done.
func (c *cluster) holdReply(method string) (reached <-chan struct{}, release func()) {
	arrived, released := make(chan struct{}), make(chan struct{})
	arrive := sync.OnceFunc(func() { close(arrived) })
	c.host.Intercept(method, func(ctx context.Context, serve func()) error {
		serve()
		arrive()
		select {
		case <-released:
		case <-ctx.Done():
		}
		return nil
	})
	return arrived, func() { close(released) }
}

// async runs f in the background, and returns a function that waits for its error.
func async(f func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error { return <-result }
}
