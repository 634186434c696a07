package controlplane_test

import (
	"context"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/trace"
)

func TestOperationsGiveTheirPhasesToCallerAndMetrics(t *testing.T) {
	c := startCluster(t)
	c.restartWith(withMetrics)
	c.pool(client.PoolSpec{Warm: 1})
	id := c.create("base").ID
	for _, op := range []struct{ name, path, body, phases string }{
		{"create", "/warren/v1/sandboxes", `{"template":"base"}`, "confirm request queue place host_call commit"},
		{"create_warm", "/v2/sandboxes", `{"templateID":"web"}`, "confirm request queue place host_call commit"},
		{"pause", "/warren/v1/sandboxes/" + id + "/pause", `{}`, "confirm request queue host_call commit upload"},
		{"resume", "/warren/v1/sandboxes/" + id + "/resume", `{}`, "confirm request queue place host_call commit"},
	} {
		res := c.send("POST", op.path, op.body)
		_, metrics := c.probe(c.dir, "/metrics")
		var names []string
		for _, p := range trace.Read(res.header) {
			names = append(names, p.Name)
			if want := `warren_phase_duration_seconds_count{operation="` + op.name + `",phase="` + p.Name + `"}`; !strings.Contains(metrics, want) {
				t.Errorf("the metrics lack %s", want)
			}
		}
		if got := strings.Join(names, " "); got != op.phases {
			t.Errorf("%s: got %d with the phases %q, want %q", op.name, res.status, got, op.phases)
		}
	}
}

// A create's entry in the audit log is one commit, off its path. The log's growth beyond that bounds
// the create's own commits from above, so one round that stays within the bound proves it.
func TestACreateMakesOneRaftCommit(t *testing.T) {
	const rounds = 5
	c := startCluster(t)
	c.restartWith(withMetrics)
	c.pool(client.PoolSpec{Warm: rounds})
	applied := func() int {
		_, metrics := c.probe(c.dir, "/metrics")
		return must(strconv.Atoi(regexp.MustCompile(`\nwarren_raft_applied_index (\d+)`).FindStringSubmatch(metrics)[1]))
	}
	audited := func() int { return len(must(c.Audit(c.ctx, client.AuditFilter{Limit: 100})).Items) }
	wantOneEach := func(template string) {
		var commits []int
		for range rounds {
			entries, before := audited(), applied()
			c.create(template)
			eventually(t, "the create is audited", func() bool { return audited() > entries })
			if commits = append(commits, applied()-before-1); commits[len(commits)-1] == 1 {
				return
			}
		}
		t.Errorf("creates of %s made %v commits", template, commits)
	}
	wantOneEach("base")

	// With starts held up the pool cannot refill, and a create can only take a warm sandbox.
	release := make(chan struct{})
	defer close(release)
	c.host.Intercept(string(hostrpc.Start), func(_ context.Context, serve func()) error {
		<-release
		serve()
		return nil
	})
	wantOneEach("web")
}
