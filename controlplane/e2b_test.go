package controlplane_test

import (
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

type e2bSandbox struct {
	SandboxID, EnvdAccessToken, TrafficAccessToken, State, PauseMode string
	StartedAt, EndAt                                                 time.Time
}

func (s e2bSandbox) sandbox() client.Sandbox {
	return client.Sandbox{ID: s.SandboxID, AccessToken: s.EnvdAccessToken}
}

func (s e2bSandbox) path(rest string) string { return "/sandboxes/" + s.SandboxID + rest }

func (c *cluster) e2bCreate(body string, header ...string) (s e2bSandbox) {
	c.t.Helper()
	c.want(http.StatusCreated, http.MethodPost, "/v2/sandboxes", body, header...).into(&s)
	return s
}

func (c *cluster) e2bGet(s e2bSandbox) (detail e2bSandbox) {
	c.t.Helper()
	c.want(http.StatusOK, http.MethodGet, s.path(""), "").into(&detail)
	return detail
}

func wantKeys(t *testing.T, res response, keys string) {
	t.Helper()
	var object map[string]any
	res.into(&object)
	for key := range strings.FieldsSeq(keys) {
		if _, ok := object[key]; !ok {
			t.Errorf("%s is missing from %s", key, res.body)
		}
	}
}

func TestE2BRepliesHaveTheFieldsAndDefaultsThatClientsNeed(t *testing.T) {
	c := startCluster(t)
	if res := c.want(http.StatusOK, http.MethodGet, "/v2/sandboxes", ""); strings.TrimSpace(res.body) != "[]" {
		t.Errorf("an empty listing is %s", res.body)
	}
	for path, timeout := range map[string]time.Duration{"/sandboxes": 15 * time.Second, "/v2/sandboxes": 300 * time.Second} {
		res := c.want(http.StatusCreated, http.MethodPost, path,
			`{"templateID":"base:default","secure":false,"mcp":null,"volumeMounts":[],"network":{"rules":{}},"later":null}`)
		wantKeys(t, res, "sandboxID templateID clientID envdVersion envdAccessToken domain alias")
		var s e2bSandbox
		res.into(&s)
		wantKeys(t, c.want(http.StatusOK, http.MethodGet, s.path(""), ""),
			"sandboxID templateID clientID envdVersion startedAt endAt cpuCount memoryMB diskSizeMB state envdAccessToken lifecycle "+
				"pausedRetentionSeconds expiresAt")
		if d := c.e2bGet(s); d.EndAt.Sub(d.StartedAt) != timeout {
			t.Errorf("%s gives a timeout of %v, want %v", path, d.EndAt.Sub(d.StartedAt), timeout)
		}
	}
}

func TestE2BLifecycleStatuses(t *testing.T) {
	c := startCluster(t)
	s := c.e2bCreate(`{"timeout":1000}`)
	c.write(s.sandbox(), "work")
	end := c.e2bGet(s).EndAt

	c.want(http.StatusOK, http.MethodPost, s.path("/connect"), `{"timeout":100}`)
	if got := c.e2bGet(s).EndAt; !got.Equal(end) {
		t.Errorf("connect moved the deadline from %v to %v", end, got)
	}
	c.want(http.StatusNoContent, http.MethodPost, s.path("/timeout"), `{"timeout":200}`)
	shorter := c.e2bGet(s).EndAt
	c.want(http.StatusOK, http.MethodPost, "/v2"+s.path("/connect"), ``)
	if longer := c.e2bGet(s).EndAt; !shorter.Before(end) || !longer.After(shorter) {
		t.Errorf("the deadline went from %v to %v and %v", end, shorter, longer)
	}

	c.want(http.StatusConflict, http.MethodPost, s.path("/resume"), `{}`)
	c.want(http.StatusNoContent, http.MethodPost, s.path("/pause"), ``)
	c.want(http.StatusConflict, http.MethodPost, s.path("/pause"), `{}`)
	c.want(http.StatusConflict, http.MethodPost, s.path("/fork"), `{}`)
	c.want(http.StatusNotFound, http.MethodPost, s.path("/timeout"), `{"timeout":5}`)
	if res := c.sendGuest(s.sandbox(), http.MethodGet, ""); res.status != http.StatusBadGateway || !strings.Contains(res.body, "was not found") {
		t.Errorf("a paused sandbox answers %d %s", res.status, res.body)
	}
	c.want(http.StatusCreated, http.MethodPost, s.path("/connect"), `{"timeout":100}`)
	c.wantGuest(s.sandbox(), "work", "work")

	c.want(http.StatusNoContent, http.MethodPost, s.path("/pause"), `{"memory":false}`)
	if d := c.e2bGet(s); d.State != "paused" || d.PauseMode != "filesystem" {
		t.Errorf("after a disk-only pause: %+v", d)
	}
	c.want(http.StatusCreated, http.MethodPost, s.path("/resume"), `{"timeout":100}`)
	c.wantGuest(s.sandbox(), "work", "")

	c.write(s.sandbox(), "more")
	c.want(http.StatusNoContent, http.MethodPost, s.path("/pause"), `{}`)
	c.want(http.StatusCreated, http.MethodPost, "/v2"+s.path("/connect"), `{"memory":false}`)
	c.wantGuest(s.sandbox(), "more", "")

	c.want(http.StatusNoContent, http.MethodDelete, s.path(""), "")
	c.want(http.StatusNotFound, http.MethodDelete, s.path(""), "")
	c.want(http.StatusNotFound, http.MethodPost, s.path("/connect"), `{}`)
	c.awaitIdleHost(0)
}

func TestE2BListingFiltersAndPages(t *testing.T) {
	c := startCluster(t)
	c.build(client.TemplateSpec{Name: "web"})
	var ids []string
	for i := range 7 {
		template := []string{"base", "web"}[i%2]
		ids = append(ids, c.e2bCreate(fmt.Sprintf(`{"templateID":%q,"metadata":{"a b":"50%% & x+y=é%d"}}`, template, i%3)).SandboxID)
	}
	c.pause(ids[1])
	list := func(path string) (got []string, next string) {
		res := c.want(http.StatusOK, http.MethodGet, path, "")
		var items []e2bSandbox
		res.into(&items)
		for _, s := range items {
			got = append(got, s.SandboxID)
		}
		return got, res.header.Get("X-Next-Token")
	}
	metadata := url.QueryEscape(url.Values{url.PathEscape("a b"): {url.PathEscape("50% & x+y=é1")}}.Encode())
	for path, want := range map[string][]int{
		"/v2/sandboxes":                                   {6, 5, 4, 3, 2, 1, 0},
		"/v2/sandboxes?limit=7&order=asc":                 {0, 1, 2, 3, 4, 5, 6},
		"/v2/sandboxes?state=paused":                      {1},
		"/v2/sandboxes?state=running,paused&template=web": {5, 3, 1},
		"/v2/sandboxes?template=nosuch":                   {},
		"/v2/sandboxes?metadata=" + metadata:              {4, 1},
		"/sandboxes?metadata=" + metadata:                 {4},
		"/v2/sandboxes?startedAfter=" + c.get(ids[5]).CreatedAt.Format(time.RFC3339Nano): {6, 5},
	} {
		got, next := list(path)
		if !slices.EqualFunc(got, want, func(id string, i int) bool { return id == ids[i] }) || next != "" {
			t.Errorf("%s: got %v and token %q, want numbers %v of %v", path, got, next, want, ids)
		}
	}

	// The last sandbox of a page is deleted, and a later one paused, before the next page.
	first, next := list("/v2/sandboxes?limit=3")
	check(t, c.DeleteSandbox(c.ctx, first[2]))
	c.pause(ids[3])
	second, next := list("/v2/sandboxes?limit=3&nextToken=" + next)
	third, next := list("/v2/sandboxes?limit=3&nextToken=" + next)
	if slices.Reverse(ids); !slices.Equal(slices.Concat(first, second, third), ids) || next != "" {
		t.Errorf("the pages are %v %v %v and token %q, want %v", first, second, third, next, ids)
	}
}

func TestAnIdempotencyKeyMakesOneSandbox(t *testing.T) {
	c := startCluster(t)
	key := []string{"Idempotency-Key", "rollout-7"}
	const body = `{"timeout":500,"metadata":{"a":"b"}}`
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if res := c.send(http.MethodPost, "/v2/sandboxes", body, key...); res.status != http.StatusCreated {
				t.Errorf("got %d %s", res.status, res.body)
			}
		})
	}
	wg.Wait()
	c.restart()
	s := c.e2bCreate(`{"metadata":{"a":"b"},"timeout":500}`, key...)
	if all := c.list(); len(all) != 1 || all[0].ID != s.SandboxID || c.host.Calls(string(hostrpc.Start)) != 1 {
		t.Fatalf("there are %d sandboxes", len(all))
	}
	if res := c.want(http.StatusConflict, http.MethodPost, "/v2/sandboxes", `{}`, key...); !strings.Contains(res.body, "idempotency_request_mismatch") {
		t.Error(res.body)
	}
	check(t, c.DeleteSandbox(c.ctx, s.SandboxID))
	c.want(http.StatusConflict, http.MethodPost, "/v2/sandboxes", body, key...)
}

func TestSettingsReachTheHostAndSurviveResumeRollbackAndFork(t *testing.T) {
	c := startCluster(t)
	s := c.e2bCreate(`{"envVars":{"A":"$(b) é"},"metadata":{"m":"1"},"allow_internet_access":false,
		"network":{"allowOut":["198.51.100.0/24"],"denyOut":["203.0.113.9"],"allowPublicTraffic":false}}`)
	want := hostrpc.Settings{
		TemplateID: must(c.Template(c.ctx, "base")).ID, Env: map[string]string{"A": "$(b) é"},
		Egress: hostrpc.Egress{Allow: []string{"198.51.100.0/24"}, Deny: []string{"203.0.113.9", "0.0.0.0/0"}},
	}
	verify := func(when string, s e2bSandbox) {
		t.Helper()
		if got := c.guest(s.sandbox()).Settings; !reflect.DeepEqual(got, want) || c.get(s.SandboxID).Metadata["m"] != "1" {
			t.Errorf("%s: the VM has %+v, want %+v", when, got, want)
		}
		port := []string{"E2b-Sandbox-Id", s.SandboxID, "E2b-Sandbox-Port", "8080"}
		c.want(http.StatusForbidden, http.MethodGet, "/", "", port...)
		c.want(http.StatusOK, http.MethodGet, "/", "", append(port, "e2b-traffic-access-token", s.TrafficAccessToken)...)
	}
	verify("after create", s)
	snapshot := c.snapshot(s.SandboxID, "")
	c.pause(s.SandboxID)
	c.resume(s.SandboxID)
	verify("after resume", s)

	c.want(http.StatusNoContent, http.MethodPut, s.path("/network"), `{"denyOut":["192.0.2.0/24"]}`)
	want.Egress = hostrpc.Egress{Deny: []string{"192.0.2.0/24"}}
	verify("after a change of rules", s)
	must(c.Rollback(c.ctx, s.SandboxID, client.RollbackRequest{Snapshot: snapshot.ID}))
	verify("after rollback", s)

	var forks []struct{ Sandbox e2bSandbox }
	c.want(http.StatusCreated, http.MethodPost, s.path("/fork"), `{}`).into(&forks)
	child := forks[0].Sandbox
	if verify("in a fork", child); child.TrafficAccessToken == s.TrafficAccessToken {
		t.Error("a fork has its source's traffic token")
	}
}

func TestE2BSnapshotsActAsTemplates(t *testing.T) {
	c := startCluster(t)
	s := c.e2bCreate(`{"envVars":{"A":"1","B":"1"}}`)
	c.write(s.sandbox(), "first")
	var named, diskOnly struct {
		SnapshotID string
		Names      []string
	}
	c.want(http.StatusCreated, http.MethodPost, s.path("/snapshots"), `{"name":"saved"}`).into(&named)
	c.write(s.sandbox(), "second")
	c.want(http.StatusCreated, http.MethodPost, s.path("/snapshots"), `{"memory":false}`).into(&diskOnly)
	if !slices.Equal(named.Names, []string{"saved"}) || diskOnly.Names == nil {
		t.Errorf("the names are %v and %v", named.Names, diskOnly.Names)
	}
	c.want(http.StatusConflict, http.MethodPost, s.path("/snapshots"), `{"name":"base"}`)

	child := c.e2bCreate(`{"templateID":"saved","envVars":{"B":"2"}}`).sandbox()
	if g := c.guest(child); g.Memory != "first" || !g.Shared || g.Env["A"] != "1" || g.Env["B"] != "2" {
		t.Errorf("the child is %+v", g)
	}
	c.wantGuest(c.create(diskOnly.SnapshotID), "second", "")
	for query, want := range map[string]int{"": 2, "?name=saved": 1, "?name=other": 0, "?sandboxID=" + child.ID: 0, "?limit=1": 1} {
		var items []any
		if c.want(http.StatusOK, http.MethodGet, "/snapshots"+query, "").into(&items); len(items) != want {
			t.Errorf("/snapshots%s lists %d, want %d", query, len(items), want)
		}
	}
	c.want(http.StatusNoContent, http.MethodDelete, "/templates/default%2Fsaved%3Adefault", "")
	c.want(http.StatusNotFound, http.MethodDelete, "/templates/"+named.SnapshotID, "")
	c.want(http.StatusNotFound, http.MethodPost, "/v2/sandboxes", `{"templateID":"saved"}`)
	c.wantGuest(child, "first", "first")
}
