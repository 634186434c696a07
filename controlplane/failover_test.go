package controlplane_test

import (
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestAnyNodeServesAnyRequest(t *testing.T) {
	n := startNodes(t, 3)
	followers := n.followers()
	a, b := n.via(followers[0]), n.via(followers[1])

	// Each step goes to a node that has not heard of the one before.
	for range 5 {
		sb := a.create("base")
		b.write(sb, "kept")
		a.pause(sb.ID)
		if res := b.sendGuest(sb, http.MethodGet, ""); res.status != http.StatusBadGateway || !strings.Contains(res.body, "paused") {
			t.Fatalf("a paused sandbox answers %d %s", res.status, res.body)
		}
		b.resume(sb.ID)
		a.wantGuest(sb, "kept", "kept")
		check(t, a.DeleteSandbox(n.ctx, sb.ID))
		wantError(t, errOf(b.Sandbox(n.ctx, sb.ID)), client.ErrNotFound, "")
		if res := b.sendGuest(sb, http.MethodGet, ""); res.status != http.StatusBadGateway {
			t.Fatalf("a deleted sandbox answers %d %s", res.status, res.body)
		}
	}

	sleeper := must(a.CreateSandbox(n.ctx, client.CreateSandboxRequest{AutoPause: true, AutoResume: true}))
	digest := sha256.Sum256([]byte("/f:read::" + sleeper.AccessToken))
	b.want(http.StatusOK, http.MethodGet, "/files?path=/f&signature=v1_"+url.QueryEscape(base64.RawStdEncoding.EncodeToString(digest[:])), "")
	b.write(sleeper, "woken")
	a.pause(sleeper.ID)
	b.wantGuest(sleeper, "woken", "woken")

	built := must(a.CreateTemplate(n.ctx, client.TemplateSpec{Name: "web", Run: []string{"v1"}}))
	if build := must(b.FollowBuild(n.ctx, built.ID, built.Build.ID, func(string) {})); build.Status != client.BuildReady {
		t.Errorf("the build is %s: %s", build.Status, build.Failure)
	}
	check(t, a.Upload(n.ctx, "context", strings.NewReader(strings.Repeat("x", 3<<20))))
	if hosts := must(b.Hosts(n.ctx)); !must(b.HasUpload(n.ctx, "context")) || len(hosts) != 1 || !hosts[0].Ready {
		t.Errorf("a follower lacks the upload, or lists the hosts as %+v", hosts)
	}
	// What nodes say to each other means nothing in a user's request.
	a.want(http.StatusNotFound, http.MethodPost, "/node/v1/applied", "{}", "Warren-Caller", "node")
	a.want(http.StatusUnauthorized, http.MethodGet, "/v2/sandboxes", "", "X-API-Key", "e2b_"+strings.Repeat("0", 40))
}

func TestADeposedLeaderAnswersNoRead(t *testing.T) {
	n := startNodes(t, 3)
	old := n.leader()
	kept, deleted := n.create("base"), n.create("base")
	n.write(kept, "kept")
	n.isolate(old)
	// It still takes itself for the leader.
	wantError(t, errOf(n.via(old).Sandbox(n.ctx, kept.ID)), client.ErrUnavailable, "no leader")

	n.leader()
	check(t, n.DeleteSandbox(n.ctx, deleted.ID))
	if res := n.via(old).sendGuest(deleted, http.MethodGet, ""); res.status == http.StatusOK {
		t.Error("a deleted sandbox answers through the node that is cut off")
	}
	wantError(t, errOf(n.via(old).Sandbox(n.ctx, deleted.ID)), client.ErrUnavailable, "no leader")
	n.via(old).wantGuest(kept, "kept", "kept")
	fresh := n.create("base")
	if res := n.via(old).sendGuest(fresh, http.MethodGet, ""); res.status != http.StatusServiceUnavailable {
		t.Errorf("a node that cannot catch up says of a new sandbox: %d %s", res.status, res.body)
	}

	n.heal(old)
	n.leader()
	wantError(t, errOf(n.via(old).Sandbox(n.ctx, deleted.ID)), client.ErrNotFound, "")
	n.via(old).guest(fresh)
}

func TestTheClusterOutlivesItsLeaderAndComesBackFromNoQuorum(t *testing.T) {
	n := startNodes(t, 3)
	first, followers := n.leader(), n.followers()
	survivor := followers[0]
	sb := n.create("base")
	n.write(sb, "kept")

	// The leader dies between starting a VM and recording it. The create is safe to repeat.
	reached, release := n.holdReply(string(hostrpc.Start))
	var created client.Sandbox
	wait := async(func() (err error) {
		created, err = n.clientOf(followers...).CreateSandbox(n.ctx, client.CreateSandboxRequest{})
		return err
	})
	<-reached
	n.isolate(first)
	release()
	n.stopNode(first)
	check(t, wait())
	n.awaitIdleHost(2)
	if listed := n.list(); len(listed) != 2 || listed[0].ID != created.ID {
		t.Fatalf("the sandboxes are %+v", listed)
	}

	for _, m := range n.up() {
		if m != survivor {
			n.crash(m)
		}
	}
	n.via(survivor).wantGuest(sb, "kept", "kept")
	n.crash(survivor)
	for _, m := range n.all {
		n.startNode(m)
	}
	n.leader()
	for _, m := range n.all {
		n.via(m).wantGuest(sb, "kept", "kept")
	}
	if later := n.create("base"); later.Epoch <= created.Epoch {
		t.Errorf("epoch %d follows %d", later.Epoch, created.Epoch)
	}
}

func TestARequestStopsWaitingForAHostOnceItsSandboxIsDeleted(t *testing.T) {
	c := startCluster(t)
	sb := c.create("base")
	c.host.Down()
	var res response
	wait := async(func() error { res = c.sendGuest(sb, http.MethodGet, ""); return nil })
	check(t, c.DeleteSandbox(c.ctx, sb.ID))
	if check(t, wait()); res.status != http.StatusBadGateway || !strings.Contains(res.body, "deleted") {
		t.Errorf("got %d %s", res.status, res.body)
	}
}
