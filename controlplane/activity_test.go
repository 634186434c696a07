package controlplane_test

import (
	"context"
	"maps"
	"net/http"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/simhost"
)

func TestActivityCountsStartsLatenciesAndFailuresOfEachTeam(t *testing.T) {
	c := startBare(t)
	c.host = c.join(simhost.Config{})
	c.awaitHealth()
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "small", Quota: client.Resources{Sandboxes: 1}}))
	key := must(c.CreateKey(c.ctx, client.CreateKeyRequest{Team: "small", Role: client.RoleUser}))
	small := must(client.New(client.Config{Endpoint: c.endpoint, APIKey: key.Secret, HTTPClient: c.http, MaxRetries: -1}))
	must(small.CreateSandbox(c.ctx, client.CreateSandboxRequest{}))
	wantError(t, errOf(small.CreateSandbox(c.ctx, client.CreateSandboxRequest{})), client.ErrBusy, "quota")

	sb := c.create("")
	must(c.Fork(c.ctx, sb.ID, client.ForkRequest{Count: 3}))
	c.pause(sb.ID)
	c.resume(sb.ID)
	c.resume(sb.ID) // it runs already, so this starts nothing
	c.want(http.StatusNotFound, http.MethodPost, "/v2/sandboxes", `{"templateID":"nosuch"}`)
	c.host.End(sb.ID, hostrpc.WorkloadFault, "panic")
	c.host.Intercept(string(hostrpc.Start), func(context.Context, func()) error { return rpc.Errorf(rpc.Internal, "broken") })
	wantError(t, errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{})), nil, "broken")
	eventually(t, "the end is counted", func() bool { return must(c.Activity(c.ctx, "")).Total.Failures["workload"] > 0 })

	own := must(c.Activity(c.ctx, "5m"))
	if own.Total.Starts != 5 || own.Usage.Sandboxes != 3 || !maps.Equal(own.Total.Failures, map[string]int{"workload": 1, "start_failed": 1}) {
		t.Errorf("the team has %+v and %+v", own.Total, own.Usage)
	}
	for _, operation := range []string{"create", "fork", "pause", "resume"} {
		if l := own.Total.Latencies[operation]; l.Count != 1 || l.P50MS <= 0 {
			t.Errorf("the latency of %s is %+v", operation, l)
		}
	}
	if other := must(small.Activity(c.ctx, "1h")).Total; other.Starts != 1 || !maps.Equal(other.Failures, map[string]int{"quota": 1}) {
		t.Errorf("the other team has %+v", other)
	}
	if all := must(c.ClusterActivity(c.ctx, "")); all.Total.Starts != 6 || all.Usage.Sandboxes != 4 || len(all.Total.Failures) != 3 {
		t.Errorf("the cluster has %+v and %+v", all.Total, all.Usage)
	}
	wantError(t, errOf(c.Activity(c.ctx, "2h")), client.ErrInvalid, "5m, 15m or 1h")
}
