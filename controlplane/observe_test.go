package controlplane_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestMetricsCoverTheSandboxsLifeAndWakeNothing(t *testing.T) {
	c := startCluster(t)
	s := c.e2bCreate(`{"autoPause":true,"autoResume":{"enabled":true}}`)
	c.write(s.sandbox(), "four")
	var metrics []struct{ MemUsed, CPUCount int }
	if c.want(http.StatusOK, http.MethodGet, s.path("/metrics"), "").into(&metrics); len(metrics) != 1 || metrics[0].MemUsed != 4 || metrics[0].CPUCount == 0 {
		t.Errorf("the metrics are %+v", metrics)
	}
	var latest struct {
		Sandboxes map[string]struct{ MemUsed int }
	}
	c.want(http.StatusOK, http.MethodGet, "/sandboxes/metrics?sandbox_ids=nosuch,"+s.SandboxID, "").into(&latest)
	if len(latest.Sandboxes) != 1 || latest.Sandboxes[s.SandboxID].MemUsed != 4 {
		t.Errorf("the latest metrics are %+v", latest)
	}
	wantNone := func(query string) {
		t.Helper()
		if res := c.want(http.StatusOK, http.MethodGet, s.path("/metrics"+query), ""); strings.TrimSpace(res.body) != "[]" {
			t.Errorf("%q gives %s", query, res.body)
		}
	}
	wantNone("?end=1000")
	wantNone(fmt.Sprint("?start=", time.Now().Add(time.Hour).Unix()))
	c.want(http.StatusBadRequest, http.MethodGet, s.path("/metrics?start=soon"), "")
	c.want(http.StatusNotFound, http.MethodGet, "/sandboxes/nosuch/metrics", "")
	c.pause(s.SandboxID)
	if wantNone(""); c.e2bGet(s).State != "paused" {
		t.Error("asking for metrics woke the sandbox")
	}
}

func TestLogsTellOfCommandsAndOfTheEnd(t *testing.T) {
	c := startCluster(t)
	s := c.e2bCreate(`{}`)
	const command = `echo "$(é) 50% 'x'"`
	c.write(s.sandbox(), command)
	lines := func(query string) (all []map[string]string) {
		var reply struct{ Logs []struct{ Line string } }
		c.want(http.StatusOK, http.MethodGet, s.path("/logs"+query), "").into(&reply)
		all = make([]map[string]string, len(reply.Logs))
		for i, log := range reply.Logs {
			check(t, json.Unmarshal([]byte(log.Line), &all[i]))
		}
		return all
	}
	if got := lines(""); len(got) != 3 || got[0]["message"] != "Sandbox created" || got[1]["command"] != command || got[2]["level"] != "warn" {
		t.Errorf("the lines are %v", got)
	}
	if got := lines(fmt.Sprint("?start=", time.Now().Add(time.Hour).UnixMilli())); len(got) != 0 {
		t.Errorf("the future holds %v", got)
	}
	for query, want := range map[string]string{"level=warn": "Process ended", "search=started": "Process started", "direction=backward&limit=1": "Process ended"} {
		var reply struct{ Logs []struct{ Message string } }
		if c.want(http.StatusOK, http.MethodGet, "/v2"+s.path("/logs?"+query), "").into(&reply); len(reply.Logs) != 1 || reply.Logs[0].Message != want {
			t.Errorf("%s gives %v", query, reply.Logs)
		}
	}
	c.host.End(s.SandboxID, hostrpc.WorkloadFault, "the kernel panicked")
	c.awaitState(s.SandboxID, client.SandboxEnded)
	if got := lines(""); len(got) != 2 || got[1]["level"] != "error" || got[1]["cause"] != "workload" || got[1]["reason"] != "the kernel panicked" {
		t.Errorf("after the end, the lines are %v", got)
	}
}

func TestRefreshOnlyExtendsTheDeadline(t *testing.T) {
	c := startCluster(t)
	s := c.e2bCreate(`{"timeout":1000}`)
	end := c.e2bGet(s).EndAt
	c.want(http.StatusNoContent, http.MethodPost, s.path("/refreshes"), `{"duration":10}`)
	kept := c.e2bGet(s).EndAt
	c.want(http.StatusNoContent, http.MethodPost, s.path("/refreshes"), `{"duration":2000}`)
	if later := c.e2bGet(s).EndAt; !kept.Equal(end) || !later.After(end) {
		t.Errorf("the deadline went from %v to %v and %v", end, kept, later)
	}
}

func TestMissingFeaturesAreRefusedByName(t *testing.T) {
	c := startCluster(t)
	for _, r := range []struct{ method, path, body, want string }{
		{http.MethodPost, "/v2/sandboxes", `{"iam":{"tokens":{"a":{}}}}`, "IAM tokens"},
		{http.MethodPost, "/v2/sandboxes", `{"templateID":"mcp-gateway","mcp":{}}`, "MCP"},
	} {
		if res := c.want(http.StatusBadRequest, r.method, r.path, r.body); !strings.Contains(res.body, "no "+r.want) {
			t.Errorf("%s %s: %s", r.path, r.body, res.body)
		}
	}
}
