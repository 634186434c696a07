package storage

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"log"
	"maps"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/collection"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/crashpoint"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

const (
	mib      = 1 << 20
	patience = 2 * time.Minute
)

// TestMain doubles as the server, which must be another process than the users of its mount.
func TestMain(m *testing.M) {
	if os.Getenv("STORAGE_SERVE") == "" {
		os.Exit(testnet.Run(m.Run))
	}
	bootIDFile = cmp.Or(os.Getenv("STORAGE_BOOT_ID"), bootIDFile)
	limit, _ := time.ParseDuration(os.Getenv("STORAGE_OUTAGE_LIMIT"))
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := Run(ctx, Config{DataDir: os.Args[1], OutageLimit: limit, Block: storageapi.Block(os.Getenv("STORAGE_BLOCK"))}); err != nil {
		log.Fatal(err)
	}
}

// host is a storage server in a child process, and its client.
type host struct {
	t       testing.TB
	dir     string
	points  string
	program string
	env     []string
	block   storageapi.Block // of the slots that it adds
	config  storageapi.Config
	client  rpc.Client
	cmd     *exec.Cmd
	exited  chan struct{}
	log     bytes.Buffer
}

func newID() string { return strings.ToLower(rand.Text()) }

// startHost starts and configures a server. By default it has a directory store of its own.
func startHost(t testing.TB, options ...func(*host)) *host {
	t.Helper()
	testnet.Require(t)
	base := ensure.Value(os.MkdirTemp(testnet.Dir(), ""))
	ensure.NoError(t, os.Chmod(base, 0o711))
	h := &host{
		t: t, points: t.TempDir(), program: ensure.Value(os.Executable()),
		dir:    filepath.Join(base, strings.Repeat("long", 30)), // too long for a socket's address
		config: storageapi.Config{ClusterID: "cluster", Store: filepath.Join(base, "store"), CacheBytes: 256 * mib},
	}
	for _, option := range options {
		option(h)
	}
	h.client = storageapi.NewClient(h.dir)
	t.Cleanup(func() {
		h.stop()
		if t.Failed() {
			t.Logf("the server's log:\n%s", h.log.String())
		}
		_ = os.RemoveAll(base)
	})
	h.start()
	return h
}

func sharing(other *host) func(*host) {
	return func(h *host) { h.config.Store, h.env = other.config.Store, other.env }
}

func outageLimit(d time.Duration) func(*host) {
	return func(h *host) { h.env = append(h.env, "STORAGE_OUTAGE_LIMIT="+d.String()) }
}

func (h *host) command() *exec.Cmd {
	cmd := exec.Command(h.program, h.dir)
	cmd.Env = append([]string{"STORAGE_SERVE=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1", crashpoint.Variable + "=" + h.points}, h.env...)
	return cmd
}

// launch starts the process, and waits until it answers.
func (h *host) launch() {
	h.t.Helper()
	cmd, exited := h.command(), make(chan struct{})
	cmd.Stderr = &h.log
	ensure.NoError(h.t, cmd.Start())
	h.cmd, h.exited = cmd, exited
	go func() {
		defer close(exited)
		_ = cmd.Wait()
	}()
	h.client.HTTP.CloseIdleConnections()
	ensure.Eventually(h.t, "the server listens", func() bool {
		_, err := try(h, storageapi.ReadStats, rpc.Empty{})
		if h.hasExited() {
			h.t.Fatalf("the server exited: %v", cmd.ProcessState)
		}
		return errors.Is(err, rpc.Unavailable)
	})
}

func (h *host) start() {
	h.t.Helper()
	h.launch()
	call(h, storageapi.Configure, h.config)
}

func (h *host) hasExited() bool {
	select {
	case <-h.exited:
		return true
	default:
		return false
	}
}

func (h *host) kill() {
	_ = h.cmd.Process.Kill()
	<-h.exited
	h.cmd = nil
}

func (h *host) stop() {
	h.t.Helper()
	if h.cmd == nil {
		return
	}
	_ = h.cmd.Process.Signal(syscall.SIGTERM)
	ensure.Eventually(h.t, "the server exits", h.hasExited)
	if state := h.cmd.ProcessState; !state.Success() {
		h.t.Errorf("the server ended with %v", state)
	}
	if strings.Contains(string(ensure.Value(os.ReadFile("/proc/self/mounts"))), filepath.Join(h.dir, storageapi.MountName)) {
		h.t.Error("the server left its mount behind")
	}
	h.cmd = nil
}

// restartCold restarts the server without its cache.
func (h *host) restartCold() {
	h.t.Helper()
	h.stop()
	ensure.NoError(h.t, os.RemoveAll(h.local("cache")))
	h.start()
}

func (h *host) local(name string) string { return filepath.Join(h.dir, "volumes", name) }

func try[Req, Resp any](h *host, m rpc.Method[Req, Resp], req Req) (Resp, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return m.Call(ctx, h.client, req)
}

func fails[Req, Resp any](h *host, m rpc.Method[Req, Resp], req Req, want error, text string) {
	h.t.Helper()
	_, err := try(h, m, req)
	ensure.Error(h.t, err, want, text)
}

func call[Req, Resp any](h *host, m rpc.Method[Req, Resp], req Req) Resp {
	h.t.Helper()
	resp, err := try(h, m, req)
	if err != nil {
		h.t.Fatalf("%s: %v", m, err)
	}
	return resp
}

func (h *host) stats() storageapi.Stats { return call(h, storageapi.ReadStats, rpc.Empty{}) }
func (h *host) status() storageapi.Status {
	return call(h, storageapi.Watch, storageapi.WatchRequest{})
}

func (h *host) waitDurable(c *snapshot) *snapshot {
	h.t.Helper()
	call(h, hostrpc.WaitDurable, hostrpc.CaptureRef{Capture: c.id})
	return c
}

func (h *host) forget(captures ...*snapshot) {
	h.t.Helper()
	call(h, hostrpc.Forget, hostrpc.CaptureList{Captures: ids(captures)})
}

func (h *host) forgetAll() {
	h.t.Helper()
	for _, c := range h.status().Captures {
		h.forget(&snapshot{id: c.ID})
	}
}

func (h *host) verify(captures ...*snapshot) {
	h.t.Helper()
	if result := call(h, hostrpc.Verify, hostrpc.CaptureList{Captures: ids(captures)}); len(result.Problems) > 0 || result.Bytes == 0 {
		h.t.Fatalf("Verify gave %+v", result)
	}
}

func ids(captures []*snapshot) []string {
	var list []string
	for _, c := range captures {
		list = append(list, c.id)
	}
	return list
}

// leader stands for the control plane in a collection.
type leader struct {
	hosts []*host
	roots func() []string
	now   time.Time
	lost  map[string]time.Time
	// between, unless it is nil, is called in the middle of a pass.
	between func()
	told    []string
}

func (l *leader) Client(host string) rpc.Client {
	return l.hosts[ensure.Value(strconv.Atoi(host))].client
}

func (l *leader) Reachable() (names []string) {
	for i := range l.hosts {
		names = append(names, strconv.Itoa(i))
	}
	return names
}

func (l *leader) Roots() iter.Seq[string] {
	l.told = l.roots()
	return slices.Values(l.told)
}

func (l *leader) Read(map[string]bool) (collection.Reading, error) {
	if l.between != nil {
		l.between()
	}
	roots := l.roots()
	released := slices.DeleteFunc(slices.Clone(l.told), func(id string) bool { return slices.Contains(roots, id) })
	l.told = roots
	return collection.Reading{Roots: roots, Released: released, Lost: l.lost}, nil
}

func (l *leader) Now() time.Time { return cmp.Or(l.now, time.Now()) }

// pass audits and sweeps in a new session, with the first host as the sweeper.
func (l *leader) pass(grace time.Duration) (hostrpc.SweepResult, error) {
	c := collection.Collector{Cluster: l}
	result, err := c.Pass(context.Background(), collection.Options{Sweeper: "0", Grace: grace, Audit: true})
	return result.SweepResult, errors.Join(append(slices.Collect(maps.Values(result.Silent)), err, result.AuditErr)...)
}

func only(roots ...*snapshot) func() []string { return func() []string { return ids(roots) } }

func collect(roots func() []string, hosts ...*host) (hostrpc.SweepResult, error) {
	return (&leader{hosts: hosts, roots: roots}).pass(0)
}

func (h *host) collect(roots ...*snapshot) hostrpc.SweepResult {
	h.t.Helper()
	result, err := collect(func() []string { return ids(roots) }, h)
	ensure.NoError(h.t, err)
	return result
}

// wantEmpty forgets and collects everything, and checks that nothing is left anywhere.
func (h *host) wantEmpty() {
	h.t.Helper()
	h.forgetAll()
	h.collect()
	if filepath.IsAbs(h.config.Store) {
		if left := files(h.config.Store); len(left) != 1 || left["owner.json"] == 0 {
			h.t.Errorf("the store still has %v", left)
		}
	}
	ensure.Eventually(h.t, "the local disk is free", func() bool {
		stats := h.stats()
		return len(files(h.local("layers")))+len(files(h.local("captures"))) == 0 &&
			total(files(h.local("cache"))) == 0 && stats.CacheBytes == 0 && stats.PendingBytes == 0
	})
}

// files returns the disk space of each file under dir.
func files(dir string) map[string]int64 {
	sizes := map[string]int64{}
	_ = filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		var st unix.Stat_t
		if err == nil && !d.IsDir() && unix.Stat(path, &st) == nil {
			sizes[ensure.Value(filepath.Rel(dir, path))] = st.Blocks * 512
		}
		return nil
	})
	return sizes
}

func total(sizes map[string]int64) (sum int64) {
	for _, n := range sizes {
		sum += n
	}
	return sum
}

// hideStore starts an outage of a directory store, and returns what ends it.
func (h *host) hideStore() (restore func()) {
	ensure.NoError(h.t, os.Rename(h.config.Store, h.config.Store+".away"))
	return func() { ensure.NoError(h.t, os.Rename(h.config.Store+".away", h.config.Store)) }
}

// awaitFault returns the slot's fault once it has one.
func (h *host) awaitFault(slot storageapi.Slot) string {
	h.t.Helper()
	for version := uint64(0); ; {
		status := call(h, storageapi.Watch, storageapi.WatchRequest{Version: version})
		for _, s := range status.Slots {
			if s.Slot == slot && s.Fault != "" {
				return s.Fault
			}
		}
		version = status.Version
	}
}

func differ(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("got %d bytes and want %d, which differ from offset %d", len(got), len(want), at)
}
