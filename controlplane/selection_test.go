package controlplane_test

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func TestSnapshotsAndCheckpointsAreSelectedByTheirSandboxesMetadata(t *testing.T) {
	c := startCluster(t)
	policy := must(c.CreateSnapshotPolicy(c.ctx, client.SnapshotPolicySpec{Name: "often", Interval: "1s", KeepLast: 1}))
	c.pool(client.PoolSpec{SnapshotPolicyID: policy.ID})
	job := map[string]string{"job": "a&b=c"}
	sb := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web", Metadata: job}))
	taken, other := c.snapshot(sb.ID, ""), c.snapshot(c.create("").ID, "")
	eventually(t, "the snapshot and a checkpoint are selected, and old enough", func() bool {
		found := must(c.Snapshots(c.ctx, client.SnapshotFilter{Metadata: job, OlderThan: time.Second})).Items
		if slices.ContainsFunc(found, func(s client.Snapshot) bool { return s.ID == other.ID || time.Since(s.CreatedAt) < time.Second }) {
			t.Fatalf("it selects %+v", found)
		}
		return len(found) == 1 && found[0].ID == taken.ID && len(must(c.Snapshots(c.ctx, client.SnapshotFilter{Metadata: job})).Items) == 2
	})
	if found := must(c.Sandboxes(c.ctx, client.SandboxFilter{OlderThan: time.Hour})).Items; len(found) > 0 {
		t.Errorf("%d sandboxes are an hour old", len(found))
	}
	for _, query := range []string{"older_than=", "older_than=0", "older_than=-1", "older_than=1h", "older_than=9223372036854775807", "metadata=", "all_teams=false", "all_teams=true&team=default"} {
		for _, route := range []string{"sandboxes", "snapshots", "live-use"} {
			c.want(http.StatusBadRequest, http.MethodGet, "/warren/v1/"+route+"?"+query, "")
		}
	}
}

func TestOnlyTheClustersAdminsListOtherTeams(t *testing.T) {
	c := startCluster(t)
	keyOf := func(team string, role client.Role) *client.Client {
		key := must(c.CreateKey(c.ctx, client.CreateKeyRequest{Team: team, Role: role}))
		return must(client.New(client.Config{Endpoint: c.endpoint, APIKey: key.Secret, HTTPClient: c.http}))
	}
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "a"}))
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "b"}))
	teams := []*client.Client{keyOf("default", operator), keyOf("a", admin), keyOf("b", user)}
	var want, got []string
	for _, i := range []int{0, 1, 1, 2, 0, 2, 2, 1} {
		sb := must(teams[i].CreateSandbox(c.ctx, client.CreateSandboxRequest{}))
		want = slices.Insert(want, 0, sb.Team+" "+sb.ID)
	}
	for filter := (client.SandboxFilter{AllTeams: true, Template: "base", Limit: 3}); ; {
		page := must(c.Sandboxes(c.ctx, filter))
		for _, sb := range page.Items {
			got = append(got, sb.Team+" "+sb.ID+sb.AccessToken)
		}
		if filter.NextToken = page.NextToken; page.NextToken == "" {
			break
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
	if own, ofB := c.list(), must(c.LiveUse(c.ctx, client.SandboxFilter{Team: "b"})).Items; len(own) != 2 || len(ofB) != 3 {
		t.Errorf("the admin's team has %d sandboxes, and team b has %d", len(own), len(ofB))
	}
	for _, other := range teams[:2] {
		wantError(t, errOf(other.Sandboxes(c.ctx, client.SandboxFilter{AllTeams: true})), client.ErrForbidden, "key")
		wantError(t, errOf(other.Snapshots(c.ctx, client.SnapshotFilter{AllTeams: true})), client.ErrForbidden, "key")
		wantError(t, errOf(other.LiveUse(c.ctx, client.SandboxFilter{Team: "b"})), client.ErrNotFound, "team")
	}
}

func TestLiveUseSamplesRunningSandboxesAndNamesASilentHost(t *testing.T) {
	c := startCluster(t)
	sb := c.create("")
	c.write(sb, "12345")
	c.pause(c.create("").ID)
	want := int64(len(c.guest(sb).Memory))
	uses := must(c.LiveUse(c.ctx, client.SandboxFilter{})).Items
	if len(uses) != 1 || uses[0].Sandbox.ID != sb.ID || uses[0].Sample == nil || uses[0].Sample.MemoryUsedBytes != want || want == 0 {
		t.Fatalf("got %+v", uses)
	}
	c.host.Intercept(string(hostrpc.LatestSamples), func(context.Context, func()) error { return rpc.Errorf(rpc.Internal, "it broke") })
	if use := must(c.LiveUse(c.ctx, client.SandboxFilter{})).Items[0]; use.Sample != nil || !strings.Contains(use.Error, c.host.ID()) {
		t.Errorf("got %+v", use)
	}
}
