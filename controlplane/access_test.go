package controlplane_test

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func (c *cluster) newKey(team string, role client.Role) client.Key {
	return must(c.CreateKey(c.ctx, client.CreateKeyRequest{Team: team, Role: role}))
}

// as returns the cluster as the holder of the key sees it.
func (c *cluster) as(key client.Key) *cluster {
	return &cluster{
		Client: must(client.New(client.Config{Endpoint: c.endpoint, APIKey: key.Secret, HTTPClient: c.http, MaxRetries: -1})),
		t:      c.t, ctx: c.ctx, key: key.Secret, http: c.http, store: c.store, host: c.host, endpoint: c.endpoint,
	}
}

func (c *cluster) setQuota(quota client.Resources) {
	must(c.UpdateTeam(c.ctx, "default", client.TeamSpec{Quota: quota}))
}

// together makes the calls at once, and returns how many succeeded. Each other must fail with refusal.
func together(t *testing.T, refusal error, calls ...func() error) (succeeded int) {
	t.Helper()
	errs := make([]error, len(calls))
	var wg sync.WaitGroup
	for i, call := range calls {
		wg.Go(func() { errs[i] = call() })
	}
	wg.Wait()
	for _, err := range errs {
		if e, _ := errors.AsType[*client.Error](err); err == nil {
			succeeded++
		} else if !errors.Is(err, refusal) || e.ErrorCode != "quota" {
			t.Fatalf("got %v, want %v", err, refusal)
		}
	}
	return succeeded
}

func TestAQuotaIsExactOnEveryPathThatStartsAVM(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{Warm: 2})
	source := c.create("base")
	var calls []func() error
	for range 6 {
		paused := c.pause(c.create("base").ID)
		calls = append(calls,
			func() error { return errOf(c.Resume(c.ctx, paused.ID, client.ResumeRequest{})) },
			func() error { return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "base"})) },
			func() error { return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "web"})) },
			func() error { return errOf(c.Fork(c.ctx, source.ID, client.ForkRequest{})) })
	}
	sleeper := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{AutoResume: true}))
	c.pause(sleeper.ID)
	stays, saved := c.pause(c.create("base").ID), c.snapshot(source.ID, "")

	c.setQuota(client.Resources{Sandboxes: 5})
	if n := together(t, client.ErrBusy, calls...); n != 4 {
		t.Errorf("%d calls succeeded, want 4", n)
	}
	c.awaitWarm(2)
	starts := c.host.Calls(string(hostrpc.Start))
	for _, quota := range []client.Resources{{Sandboxes: 5}, {CPUCount: 11}, {MemoryMB: 6*512 - 1}} {
		c.setQuota(quota)
		if n := together(t, client.ErrBusy, calls[1], calls[2], calls[3],
			func() error { return errOf(c.Resume(c.ctx, stays.ID, client.ResumeRequest{})) },
			func() error { return errOf(c.Rollback(c.ctx, stays.ID, client.RollbackRequest{Snapshot: saved.ID})) }); n != 0 {
			t.Errorf("%d calls went past the quota %+v", n, quota)
		}
		if res := c.sendGuest(sleeper, http.MethodGet, ""); res.status != 429 || res.header.Get("Retry-After") == "" {
			t.Errorf("a wake past the quota %+v got %d %s", quota, res.status, res.body)
		}
	}
	if n := c.host.Calls(string(hostrpc.Start)) - starts; n != 0 {
		t.Errorf("refused calls started %d VMs", n)
	}
	c.restart()
	if u := must(c.Team(c.ctx, "default")).Usage; u.Sandboxes != 5 || u.CPUCount != 10 || u.MemoryMB != 5*512 || u.Snapshots != 1 || u.Templates != 1 {
		t.Errorf("the usage is %+v", u)
	}
	check(t, c.DeleteSandbox(c.ctx, source.ID))
	c.guest(sleeper)
}

func TestQuotasOnWhatIsKeptAreExact(t *testing.T) {
	c := startCluster(t)
	c.setQuota(client.Resources{PausedSandboxes: 3, Snapshots: 3, Templates: 3})
	var pauses, snapshots, templates []func() error
	for i := range 10 {
		id := c.create("base").ID
		pauses = append(pauses, func() error { return errOf(c.Pause(c.ctx, id, client.PauseRequest{})) })
		snapshots = append(snapshots, func() error { return errOf(c.CreateSnapshot(c.ctx, id, client.CreateSnapshotRequest{})) })
		templates = append(templates, func() error { return errOf(c.CreateTemplate(c.ctx, client.TemplateSpec{Name: fmt.Sprint("t", i)})) })
	}
	for what, calls := range map[string][]func() error{"pauses": pauses, "snapshots": snapshots, "templates": templates} {
		if n := together(t, client.ErrForbidden, calls...); n != 3 {
			t.Errorf("%d %s succeeded, want 3", n, what)
		}
	}
	// A shutdown loses no sandbox to a quota.
	if r := must(c.PauseAll(c.ctx, client.PauseAllRequest{})); r.Paused != 7 {
		t.Errorf("got %+v", r)
	}
	wantError(t, errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{})), client.ErrForbidden, "delete some first")
}

func TestKeysAreRevokedAndExpireAndTheLastAdminsStays(t *testing.T) {
	c := startCluster(t)
	first := must(c.WhoAmI(c.ctx))
	brief := must(c.CreateKey(c.ctx, client.CreateKeyRequest{Role: admin, TTLSeconds: 1}))
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "other"}))
	other := c.newKey("other", admin)
	wantError(t, c.RevokeKey(c.ctx, first.ID), client.ErrConflict, "last admin key")
	wantError(t, errOf(c.CreateKey(c.ctx, client.CreateKeyRequest{Role: "root"})), client.ErrInvalid, "role")
	wantError(t, errOf(c.CreateKey(c.ctx, client.CreateKeyRequest{Role: user, Team: "warren"})), client.ErrNotFound, "team")
	eventually(t, "the key expires", func() bool { return errors.Is(errOf(c.as(brief).WhoAmI(c.ctx)), client.ErrUnauthorized) })

	var upload struct{ URL string }
	c.want(201, "GET", "/templates/base/files/hash", "").into(&upload)
	signed := strings.TrimPrefix(upload.URL, c.endpoint)
	c.want(200, "PUT", signed, "x", "X-API-Key", "")
	first.Secret = c.key
	second := c.newKey("default", admin)
	check(t, c.RevokeKey(c.ctx, first.ID))
	c.want(403, "PUT", signed, "x", "X-API-Key", "")

	c.restart()
	wantError(t, errOf(c.as(first).WhoAmI(c.ctx)), client.ErrUnauthorized, "not valid")
	check(t, c.as(second).DeleteTeam(c.ctx, "other"))
	wantError(t, errOf(c.as(other).WhoAmI(c.ctx)), client.ErrUnauthorized, "not valid")
}

func TestTheAuditLogSaysWhoChangedWhat(t *testing.T) {
	c := startCluster(t)
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "ml"}))
	boss, worker := c.newKey("ml", admin), must(c.CreateKey(c.ctx, client.CreateKeyRequest{Team: "ml", Name: "ci", Role: user}))
	var sb client.Sandbox
	res := c.as(worker).want(201, "POST", "/warren/v1/sandboxes", `{"env":{"A":"hush"}}`, "X-Request-Id", "from-a-proxy")
	res.into(&sb)
	denied := c.as(worker).want(403, "DELETE", "/warren/v1/pools/p?x=hush", "", "X-Request-Id", "not one")
	c.as(boss).want(404, "DELETE", "/warren/v1/keys/"+worker.Secret, "")
	c.as(boss).want(200, "PUT", "/warren/v1/registries/r.test", `{"username":"u","password":"hush"}`)
	c.as(worker).list()
	check(t, c.as(worker).DeleteSandbox(c.ctx, sb.ID))

	c.restart()
	var got []string
	var entries []client.AuditEntry
	for f, more := (client.AuditFilter{Limit: 2}), true; more; more = f.NextToken != "" {
		page := must(c.as(boss).Audit(c.ctx, f))
		entries, f.NextToken = append(entries, page.Items...), page.NextToken
	}
	for _, e := range slices.Backward(entries) {
		got = append(got, fmt.Sprint(e.KeyID, " ", e.KeyName, " ", e.Method, " ", e.Path, " ", e.Made, " ", e.Status))
	}
	if want := []string{
		worker.ID + " ci POST /warren/v1/sandboxes " + sb.ID + " 201",
		worker.ID + " ci DELETE /warren/v1/pools/p  403",
		boss.ID + "  DELETE /warren/v1/keys/e2b_...  404",
		boss.ID + "  PUT /warren/v1/registries/r.test  200",
		worker.ID + " ci DELETE /warren/v1/sandboxes/" + sb.ID + "  204",
	}; !slices.Equal(got, want) {
		t.Fatalf("got %q, want %q", got, want)
	}
	if id := denied.header.Get("X-Request-Id"); entries[4].RequestID != "from-a-proxy" || entries[3].RequestID != id || id == "not one" || entries[0].At.IsZero() {
		t.Errorf("got %+v", entries)
	}
	if body := c.want(200, "GET", "/warren/v1/audit?team=ml", "").body + c.want(200, "GET", "/warren/v1/audit", "").body; strings.Contains(body, "hush") ||
		strings.Contains(body, worker.Secret) || strings.Contains(body, sb.AccessToken) || !strings.Contains(body, `"made":"`+boss.ID) {
		t.Errorf("got %s", body)
	}

	check(t, c.DeleteTeam(c.ctx, "ml"))
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "ml"}))
	if old := must(c.as(c.newKey("ml", admin)).Audit(c.ctx, client.AuditFilter{})).Items; len(old) > 0 {
		t.Errorf("a new team reads its namesake's log: %+v", old)
	}
}
