package console

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/simhost"
)

// simulated is a real control plane with hosts that have no VMs.
type simulated struct {
	*client.Client
	t             *testing.T
	endpoint, key string
	hosts         map[string]*simhost.Host
}

func startSimulated(t *testing.T, hosts int, each simhost.Config) *simulated {
	dir := t.TempDir()
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() {
		done <- controlplane.Run(ctx, controlplane.Config{
			DataDir: dir, Listen: "127.0.0.1:0", ClusterListen: "127.0.0.1:0", Logger: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError})),
		})
	}()
	t.Cleanup(func() {
		stop()
		ensure.NoError(t, <-done)
	})
	var at struct{ API, Cluster string }
	ensure.Eventually(t, "the node serves", func() bool { return jsonfile.Read(filepath.Join(dir, "addresses.json"), &at) == nil })
	secret := func(name string) string {
		return strings.TrimSpace(string(ensure.Value(os.ReadFile(filepath.Join(dir, name)))))
	}
	s := &simulated{t: t, endpoint: at.API, key: secret("admin.key"), hosts: map[string]*simhost.Host{}}
	s.Client = ensure.Value(client.New(client.Config{Endpoint: s.endpoint, APIKey: s.key}))
	each.Server, each.Token, each.Store = func() string { return at.Cluster }, secret("join.token"), &simhost.Store{}
	for i := range hosts {
		each.Dir, each.Labels = t.TempDir(), hostrpc.Labels{"rack": fmt.Sprint("r", i+1)}
		h := ensure.Value(simhost.Join(t.Context(), each))
		t.Cleanup(h.Down)
		s.hosts[h.ID()] = h
	}
	ensure.Eventually(t, "every host is ready", func() bool {
		listed := ensure.Value(s.Hosts(t.Context()))
		for _, h := range listed {
			if !h.Ready {
				return false
			}
		}
		return len(listed) == hosts && s.Health(t.Context()) == nil
	})
	return s
}

func (s *simulated) create(template string, metadata map[string]string) client.Sandbox {
	return ensure.Value(s.CreateSandbox(s.t.Context(), client.CreateSandboxRequest{Template: template, Metadata: metadata, TimeoutSeconds: 3600}))
}

func (s *simulated) fork(id string, n int) (children []client.Sandbox) {
	for _, result := range ensure.Value(s.Fork(s.t.Context(), id, client.ForkRequest{Count: n, TimeoutSeconds: 3600})) {
		if result.Error != nil {
			s.t.Fatal(result.Error)
		}
		children = append(children, *result.Sandbox)
	}
	return children
}

func (s *simulated) build(spec client.TemplateSpec) client.Template {
	tpl := ensure.Value(s.CreateTemplate(s.t.Context(), spec))
	ensure.Value(s.WaitBuild(s.t.Context(), tpl.ID, tpl.Build.ID))
	return tpl
}

// fill gives every page something to show, and returns what pages.ts needs to know of it.
func (s *simulated) fill() map[string]any {
	ctx := s.t.Context()
	swe := s.build(client.TemplateSpec{Name: "swe-env", MemoryMB: 2048, Run: []string{"git clone /src/repo", "pip install -e repo"}, StartCommand: "python3 server.py"})
	s.build(client.TemplateSpec{Name: "broken", Run: []string{"echo " + markup, "fail " + markup}})
	policy := ensure.Value(s.CreateSnapshotPolicy(ctx, client.SnapshotPolicySpec{Name: "hourly", Interval: "1h", KeepLast: 3}))
	ensure.Value(s.CreatePool(ctx, client.PoolSpec{Name: "swe", TemplateID: swe.ID, Warm: 4, SnapshotPolicyID: policy.ID}))
	for i := range 60 {
		s.create("base", map[string]string{"job": "eval-41", "task": strconv.Itoa(i), "owner": "eval team"})
	}

	root := s.create("swe-env", map[string]string{"job": "rollout-7", "task": "parser-112"})
	snapshot := ensure.Value(s.CreateSnapshot(ctx, root.ID, client.CreateSnapshotRequest{Name: "tests-installed"}))
	restarted := s.create(snapshot.ID, map[string]string{"job": "rollout-7", "attempt": "2"})
	s.fork(restarted.ID, 2)
	forks := s.fork(root.ID, 3)
	leaves := s.fork(forks[1].ID, 3)
	ensure.Value(s.CreateSnapshot(ctx, leaves[2].ID, client.CreateSnapshotRequest{Name: "best-patch"}))
	ensure.Value(s.Pause(ctx, leaves[0].ID, client.PauseRequest{}))
	ensure.NoError(s.t, s.DeleteSandbox(ctx, forks[0].ID))

	// The record reads what the host has to tell. Only a window of over two days lacks CPU time.
	longAgo := time.Now().Add(-48 * time.Hour).UnixMilli()
	s.hosts[restarted.Host].Tell(restarted.ID, hostrpc.Activity{
		Totals: hostrpc.Totals{OOMKills: 1}, Events: []hostrpc.Event{{At: time.Now(), OutOfMemory: true, Kills: 1}}, Untold: hostrpc.Period{From: longAgo, To: longAgo + 60_000},
	})
	ensure.Value(s.Record(ctx, restarted.ID))

	odd := s.create("base", map[string]string{"job": markup, markup: "key"})
	s.hosts[odd.Host].End(odd.ID, hostrpc.WorkloadFault, "the guest panicked: "+markup)
	ensure.Eventually(s.t, "the sandbox has ended", func() bool { return ensure.Value(s.Sandbox(ctx, odd.ID)).End != nil })
	return map[string]any{"root": root.ID, "fork": forks[1].ID, "deleted": forks[0].ID, "paused": leaves[0].ID, "odd": odd.ID, "killed": restarted.ID}
}

func TestPagesWithSimulatedHosts(t *testing.T) {
	requireBrowser(t)
	s := startSimulated(t, 3, simhost.Config{MemoryMiB: 256 << 10, UsedMiB: 512, MaxVMs: 400, ReportInterval: 250 * time.Millisecond})
	drive(t, "pages.ts", s.endpoint, s.key, s.fill())
}

// The test logs how long each search takes. WARREN_TEST_CONSOLE_SANDBOXES sets its size.
func TestSearchingAmongManySandboxes(t *testing.T) {
	requireBrowser(t)
	total := 1000
	if text := os.Getenv("WARREN_TEST_CONSOLE_SANDBOXES"); text != "" {
		total = ensure.Value(strconv.Atoi(text))
	}
	s := startSimulated(t, 1+total/10_000, simhost.Config{MemoryMiB: 1 << 24, MaxVMs: 20_000, ReportInterval: 2 * time.Second})
	// The oldest is the last that a search comes to.
	oldest := s.create("base", map[string]string{"job": "oldest"})
	var g errgroup.Group
	g.SetLimit(64)
	for i := range total - 1 {
		g.Go(func() error {
			metadata := map[string]string{"job": fmt.Sprint("job-", i/100), "task": strconv.Itoa(i)}
			_, err := s.CreateSandbox(t.Context(), client.CreateSandboxRequest{Metadata: metadata, TimeoutSeconds: 3600})
			return err
		})
	}
	ensure.NoError(t, g.Wait())
	drive(t, "many.ts", s.endpoint, s.key, map[string]any{"oldest": oldest.ID, "total": strconv.Itoa(total)})
}
