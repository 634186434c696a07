package controlplane_test

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

type e2bRetention struct {
	PausedRetentionSeconds int
	EndAt, ExpiresAt       time.Time
}

func (c *cluster) retention(s e2bSandbox) (r e2bRetention) {
	c.t.Helper()
	c.want(http.StatusOK, http.MethodGet, s.path(""), "").into(&r)
	return r
}

func TestARetentionCountsFromThePauseAndOutlastsItsLeader(t *testing.T) {
	n := startNodes(t, 3)
	c := n.via(n.followers()[0])
	s := c.e2bCreate(`{"pausedRetentionSeconds":7200}`)
	set := func(status int, body string) {
		t.Helper()
		c.want(status, http.MethodPut, s.path("/paused-retention"), body)
	}
	wantFrom := func(from time.Time, hours int) {
		t.Helper()
		kept := time.Duration(hours) * time.Hour
		if r := c.retention(s); r.ExpiresAt.Before(from.Add(kept)) || r.ExpiresAt.After(time.Now().Add(kept)) {
			t.Errorf("got %+v, want %d hours from %v", r, hours, from)
		}
	}
	c.want(http.StatusBadRequest, http.MethodPost, "/v2/sandboxes", `{"pausedRetentionSeconds":24}`)
	for _, bad := range []string{`{}`, `{"pausedRetentionSeconds":0}`, `{"pausedRetentionSeconds":3153600001}`, `{"pausedRetentionSeconds":"1"}`} {
		set(http.StatusBadRequest, bad)
	}
	if r := c.retention(s); r.PausedRetentionSeconds != 7200 || !r.ExpiresAt.IsZero() {
		t.Errorf("a running sandbox has %+v", r)
	}

	// To its owner a dozing sandbox runs, so the time counts only from the owner's own pause.
	n.host.Evict(s.SandboxID, hostrpc.EvictIdle)
	n.host.SetMemoryShort(true)
	if !c.awaitState(s.SandboxID, client.SandboxPaused).Dozing || !c.retention(s).ExpiresAt.IsZero() {
		t.Errorf("a dozing sandbox has %+v", c.retention(s))
	}
	paused := time.Now()
	c.pause(s.SandboxID)
	wantFrom(paused, 2)

	changed := time.Now()
	set(http.StatusNoContent, `{"pausedRetentionSeconds":3600}`)
	n.crash(n.leader())
	n.awaitHealth()
	wantFrom(changed, 1)
	set(http.StatusNoContent, `{"pausedRetentionSeconds":null}`)
	if r := c.retention(s); r.PausedRetentionSeconds != 0 || !r.ExpiresAt.IsZero() {
		t.Errorf("without a retention the sandbox has %+v", r)
	}
}

func TestANewLeaderEndsOnlyThePausedSandboxesWhoseRetentionIsOver(t *testing.T) {
	c := startCluster(t)
	over, running := c.pause(c.create("base").ID), c.create("base")
	kept := c.e2bCreate(`{"pausedRetentionSeconds":3600}`)
	c.pause(kept.SandboxID)

	// The API allows no less than an hour, so the shorter retentions go straight into the log.
	c.stop()
	records := archive.New(archive.Config{Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler)}, state.NewStore().View())
	node := must(consensus.Open(filepath.Join(c.dir, "raft"), state.NewStore(), records, consensus.NewStream("127.0.0.1:1"), slog.New(slog.DiscardHandler)))
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	check(t, errors.Join(node.Lead(ctx, func(context.Context, uint64) error {
		defer cancel()
		for _, sb := range []client.Sandbox{running, over} {
			check(t, node.Apply(state.SetPausedRetention{VM: hostrpc.VM{Sandbox: sb.ID, Epoch: sb.Epoch}, Retention: time.Second, At: time.Now()}))
		}
		return nil
	}), node.Close()))
	c.start()

	if end := c.awaitState(over.ID, client.SandboxEnded).End; end.Cause != "timeout" || !strings.Contains(end.Reason, "retention of 1s") {
		t.Errorf("the sandbox ended with %+v", end)
	}
	c.awaitHealth()
	c.resume(kept.SandboxID)
	c.wantGuest(running, "base", "")
	c.send(http.MethodPost, "/sandboxes/"+running.ID+"/pause", "")
	c.awaitState(running.ID, client.SandboxEnded)
	check(t, c.DeleteSandbox(c.ctx, kept.SandboxID))
	c.awaitStored(1)
}
