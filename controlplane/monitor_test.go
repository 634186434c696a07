package controlplane_test

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

func withMetrics(cfg *controlplane.Config) { cfg.MetricsListen = "127.0.0.1:0" }

// probe reads a path of the metrics listener of the node in dir.
func (c *cluster) probe(dir, path string) (status int, body string) {
	var at struct{ Metrics string }
	check(c.t, json.Unmarshal(must(os.ReadFile(filepath.Join(dir, "addresses.json"))), &at))
	res := must(c.http.Do(must(http.NewRequestWithContext(c.ctx, http.MethodGet, "http://"+at.Metrics+path, nil))))
	defer res.Body.Close()
	return res.StatusCode, string(must(io.ReadAll(res.Body)))
}

func TestMetricsCountByRouteAndTeam(t *testing.T) {
	c := startCluster(t)
	c.restartWith(withMetrics)
	c.setQuota(client.Resources{Sandboxes: 7})
	sb := c.create("base")
	c.pause(c.create("base").ID)
	c.get(sb.ID)
	c.want(404, "BREW", "/made-up", "")
	c.want(404, "GET", "/metrics", "")
	_, metrics := c.probe(c.dir, "/metrics")
	for _, want := range []string{
		`warren_api_requests_total{method="POST",route="/warren/v1/sandboxes",status="201"} 2`,
		`warren_api_request_duration_seconds_count{method="GET",route="/warren/v1/sandboxes/{id}"} 1`,
		`warren_api_requests_total{method="other",route="unknown",status="404"} 2`,
		`warren_api_requests_in_progress{lane="change"} 0`,
		`warren_team_usage{resource="paused_sandboxes",team="default"} 1`,
		`warren_team_quota{resource="sandboxes",team="default"} 7`,
		`warren_usage{resource="memory_mb"} 512`,
		`warren_hosts{status="ready"} 1`,
		`warren_raft_leader 1`,
	} {
		if !strings.Contains(metrics, "\n"+want+"\n") {
			t.Errorf("the metrics lack %s", want)
		}
	}
	for _, unbounded := range []string{sb.ID, "BREW", "made-up"} {
		if strings.Contains(metrics, unbounded) {
			t.Errorf("a label holds %s", unbounded)
		}
	}
}

func TestACutOffNodeIsNotReadyAndAcceptsNoRevokedKey(t *testing.T) {
	n := startNodes(t, 3, withMetrics)
	awaitReadiness := func(m *member, want int) {
		eventually(t, "the probe answers "+http.StatusText(want), func() bool { status, _ := n.probe(m.cfg.DataDir, "/readyz"); return status == want })
	}
	whoAmI := func(m *member, key client.Key) error { return errOf(n.via(m).as(key).WhoAmI(n.ctx)) }
	first, second := n.newKey("default", user), n.newKey("default", user)
	for _, m := range n.all {
		awaitReadiness(m, 200)
		eventually(t, "the key works", func() bool { return whoAmI(m, first) == nil })
	}
	check(t, n.RevokeKey(n.ctx, first.ID))
	for _, m := range n.all {
		if err := whoAmI(m, first); !errors.Is(err, client.ErrUnauthorized) && !errors.Is(err, client.ErrUnavailable) {
			t.Errorf("just after the revocation: got %v", err)
		}
	}

	old, other := n.leader(), n.followers()[0]
	n.isolate(old)
	eventually(t, "the others revoke the key", func() bool {
		err := n.via(other).RevokeKey(n.ctx, second.ID)
		return err == nil || errors.Is(err, client.ErrNotFound)
	})
	wantError(t, whoAmI(old, second), client.ErrUnavailable, "")
	awaitReadiness(old, 503)
	if status, _ := n.probe(old.cfg.DataDir, "/livez"); status != 200 {
		t.Errorf("a node without a leader is not live: %d", status)
	}
	n.heal(old)
	awaitReadiness(old, 200)
}

func TestABurstOfTenTimesTheCapacityGetsOnlySuccessesAnd429s(t *testing.T) {
	const places, vms, burst = 32, 24, 320
	c := startBare(t)
	c.host = c.join(simhost.Config{MaxVMs: vms})
	c.restartWith(func(cfg *controlplane.Config) { cfg.MaxRequests = 2 * places })
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "other"}))
	other, doomed := c.as(c.newKey("other", operator)), c.create("base")

	release := make(chan struct{})
	c.host.Intercept(string(hostrpc.Start), func(_ context.Context, serve func()) error {
		<-release
		serve()
		return nil
	})
	answers := make(chan response, burst)
	for range burst {
		go func() { answers <- c.send("POST", "/v2/sandboxes", "{}") }()
	}
	created := 0
	for i := range burst {
		if i == burst-places {
			// The queue is full, and the rest have been refused without a wait. Others still get through.
			must(other.CreateSnapshotPolicy(c.ctx, client.SnapshotPolicySpec{Name: "p"}))
			c.list()
			check(t, c.DeleteSandbox(c.ctx, doomed.ID))
			c.awaitIdleHost(0)
			close(release)
		}
		if res := <-answers; res.status == 201 {
			created++
		} else if res.status != 429 || res.header.Get("Retry-After") == "" {
			t.Errorf("got %d %s", res.status, res.body)
		}
	}
	if listed := len(c.list()); created != vms || listed != vms {
		t.Errorf("%d creates succeeded and %d sandboxes are listed, want %d", created, listed, vms)
	}
}
