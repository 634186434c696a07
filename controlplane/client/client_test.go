package client_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

func serve(t *testing.T, handler http.HandlerFunc) *client.Client {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	c, err := client.New(client.Config{Endpoint: server.URL + "/", APIKey: "e2b_00", MaxRetries: 3})
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func second[T any](_ T, err error) error { return err }

// The routes and bodies are a promise to every released client.
func TestRequestsOnTheWire(t *testing.T) {
	t.Parallel()
	requests := make(chan string, 1)
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if key := r.Header.Get("X-API-Key"); key != "e2b_00" {
			t.Errorf("%s has the key %q", r.URL, key)
		}
		body, _ := io.ReadAll(r.Body)
		requests <- strings.TrimSpace(fmt.Sprintf("%s %s %s", r.Method, r.RequestURI, body))
		fmt.Fprint(w, `{"a_later_field": 1}`)
	})
	check := func(err error, want string) {
		t.Helper()
		if err != nil {
			t.Fatalf("%s: %v", want, err)
		}
		if got, want := <-requests, strings.Replace(want, "~", "/warren/v1", 1); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
	ctx := t.Context()

	template := client.TemplateSpec{
		Name: "n", FromTemplate: "f", CPUCount: 1, MemoryMB: 2, DiskMB: 3, Env: map[string]string{"K": "v"},
		Run: []string{"r"}, StartCommand: "s", ReadyCommand: "y",
	}
	check(second(c.CreateTemplate(ctx, template)), `POST ~/templates {"name":"n","from_template":"f","cpu_count":1,"memory_mb":2,`+
		`"disk_mb":3,"env":{"K":"v"},"run":["r"],"start_command":"s","ready_command":"y"}`)
	check(second(c.Template(ctx, "a/../b?c")), "GET ~/templates/a%2F..%2Fb%3Fc")
	check(second(c.Templates(ctx)), "GET ~/templates")
	check(second(c.UpdateTemplate(ctx, "t", client.TemplateSpec{Name: "n"})), `PUT ~/templates/t {"name":"n"}`)
	check(c.DeleteTemplate(ctx, "t"), "DELETE ~/templates/t")
	check(second(c.Build(ctx, "t", "b")), "GET ~/templates/t/builds/b")

	check(second(c.CreatePool(ctx, client.PoolSpec{Name: "n", TemplateID: "t", Warm: 1, MaxSandboxes: 2, SnapshotPolicyID: "p"})),
		`POST ~/pools {"name":"n","template_id":"t","warm":1,"max_sandboxes":2,"snapshot_policy_id":"p"}`)
	check(second(c.Pool(ctx, "p")), "GET ~/pools/p")
	check(second(c.Pools(ctx)), "GET ~/pools")
	check(second(c.UpdatePool(ctx, "p", client.PoolSpec{Name: "n", TemplateID: "t"})), `PUT ~/pools/p {"name":"n","template_id":"t","warm":0}`)
	check(c.DeletePool(ctx, "p"), "DELETE ~/pools/p")

	policy := client.SnapshotPolicySpec{Name: "n", Interval: "5m", KeepLast: 3, MaxAge: "1h", PauseAfterIdle: "2m", WaitDurable: true, OnHostLoss: "end"}
	check(second(c.CreateSnapshotPolicy(ctx, policy)), `POST ~/snapshot-policies {"name":"n","interval":"5m","keep_last":3,`+
		`"max_age":"1h","pause_after_idle":"2m","on_host_loss":"end","wait_durable":true}`)
	check(second(c.SnapshotPolicy(ctx, "p")), "GET ~/snapshot-policies/p")
	check(second(c.SnapshotPolicies(ctx)), "GET ~/snapshot-policies")
	check(second(c.UpdateSnapshotPolicy(ctx, "p", client.SnapshotPolicySpec{Name: "n"})), `PUT ~/snapshot-policies/p {"name":"n"}`)
	check(c.DeleteSnapshotPolicy(ctx, "p"), "DELETE ~/snapshot-policies/p")

	check(second(c.CreateSandbox(ctx, client.CreateSandboxRequest{Template: "t", TimeoutSeconds: 9, AutoPause: true, AutoResume: true})),
		`POST ~/sandboxes {"template":"t","timeout_seconds":9,"auto_pause":true,"auto_resume":true}`)
	check(second(c.Sandbox(ctx, "s")), "GET ~/sandboxes/s")
	filter := client.SandboxFilter{States: []client.SandboxState{client.SandboxPaused, client.SandboxEnded}, Template: "a&b", Limit: 5, NextToken: "x"}
	check(second(c.Sandboxes(ctx, filter)), "GET ~/sandboxes?limit=5&next_token=x&state=paused%2Cended&template=a%26b")
	check(second(c.SetTimeout(ctx, "s", client.TimeoutRequest{TimeoutSeconds: 9})), `POST ~/sandboxes/s/timeout {"timeout_seconds":9}`)
	check(c.DeleteSandbox(ctx, "s"), "DELETE ~/sandboxes/s")
	check(second(c.Pause(ctx, "s", client.PauseRequest{DiskOnly: true, WaitDurable: true})), `POST ~/sandboxes/s/pause {"disk_only":true,"wait_durable":true}`)
	check(second(c.Resume(ctx, "s", client.ResumeRequest{})), "POST ~/sandboxes/s/resume {}")
	check(second(c.Fork(ctx, "s", client.ForkRequest{Count: 2})), `POST ~/sandboxes/s/fork {"count":2}`)
	check(second(c.Rollback(ctx, "s", client.RollbackRequest{Snapshot: "n"})), `POST ~/sandboxes/s/rollback {"snapshot":"n"}`)

	check(second(c.CreateSnapshot(ctx, "s", client.CreateSnapshotRequest{Name: "n"})), `POST ~/sandboxes/s/snapshots {"name":"n"}`)
	check(second(c.Snapshot(ctx, "n")), "GET ~/snapshots/n")
	check(second(c.Snapshots(ctx, client.SnapshotFilter{SandboxID: "s"})), "GET ~/snapshots?sandbox_id=s")
	check(second(c.Ancestry(ctx, "n")), "GET ~/snapshots/n/ancestry")
	check(c.DeleteSnapshot(ctx, "n"), "DELETE ~/snapshots/n")

	check(second(c.Hosts(ctx)), "GET ~/hosts")
	check(c.Health(ctx), "GET /health")
	check(second(c.Verify(ctx)), "POST ~/cluster/verify {}")
	check(second(c.Collect(ctx)), "POST ~/cluster/collect {}")
	check(second(c.PauseAll(ctx, client.PauseAllRequest{})), "POST ~/cluster/pause-all {}")
}

func TestOnlyWarrensOwnAnswerIsNotFound(t *testing.T) {
	t.Parallel()
	sentinels := []error{client.ErrInvalid, client.ErrUnauthorized, client.ErrNotFound, client.ErrConflict, client.ErrBusy, client.ErrUnavailable}
	for _, tc := range []struct {
		status int
		body   string
		want   error
	}{
		{400, `{"code":400,"message":"why"}`, client.ErrInvalid},
		{413, `{"code":413,"message":"why"}`, client.ErrInvalid},
		{401, `{"code":401,"message":"why"}`, client.ErrUnauthorized},
		{404, `{"code":404,"message":"why"}`, client.ErrNotFound},
		{404, `{"code":404,"message":"why","error_code":"unknown_route"}`, nil},
		{404, `<html>why</html>`, nil},
		{404, `{"message":"why"}`, nil},
		{409, `{"code":409,"message":"why"}`, client.ErrConflict},
		{429, `{"code":429,"message":"why"}`, client.ErrBusy},
		{500, `{"code":500,"message":"why"}`, nil},
		{503, `{"code":503,"message":"why"}`, client.ErrUnavailable},
	} {
		var calls atomic.Int32
		c := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			calls.Add(1)
			http.Error(w, tc.body, tc.status)
		})
		_, err := c.Pool(t.Context(), "p")
		if e, ok := errors.AsType[*client.Error](err); !ok || e.Code != tc.status || !strings.Contains(e.Message, "why") || calls.Load() != 1 {
			t.Errorf("%s: got %#v after %d calls", tc.body, err, calls.Load())
		}
		for _, sentinel := range sentinels {
			if got, want := errors.Is(err, sentinel), errors.Is(sentinel, tc.want); got != want {
				t.Errorf("%s: matches %q: got %v", tc.body, sentinel, got)
			}
		}
	}
}

func TestBusyIsRetriedWithTheSameBodyUpToTheBound(t *testing.T) {
	t.Parallel()
	for refusals, want := range map[int32]error{3: nil, 4: client.ErrBusy} {
		var calls atomic.Int32
		c := serve(t, func(w http.ResponseWriter, r *http.Request) {
			if body, _ := io.ReadAll(r.Body); string(body) != `{"template":"t"}` {
				t.Errorf("got the body %q", body)
			}
			if calls.Add(1) <= refusals {
				w.Header().Set("Retry-After", "0")
				w.WriteHeader(http.StatusTooManyRequests)
			}
			fmt.Fprint(w, "{}")
		})
		if _, err := c.CreateSandbox(t.Context(), client.CreateSandboxRequest{Template: "t"}); !errors.Is(err, want) || calls.Load() != 4 {
			t.Errorf("%d refusals: got %v after %d calls", refusals, err, calls.Load())
		}
	}
}

func TestCancellationEndsTheWaitForARetry(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	c := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		defer cancel()
		w.Header().Set("Retry-After", "3600")
		w.Header().Set("Content-Length", "0")
		w.WriteHeader(http.StatusTooManyRequests)
		_ = http.NewResponseController(w).Flush()
	})
	if _, err := c.Hosts(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestListsFollowEveryPage(t *testing.T) {
	t.Parallel()
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, map[string]string{
			"":  `{"items":[{"id":"a"}],"next_token":"2"}`,
			"2": `{"items":[],"next_token":"3"}`,
			"3": `{"items":[{"id":"b"}]}`,
		}[r.URL.Query().Get("next_token")])
	})
	if pools, err := c.Pools(t.Context()); err != nil || len(pools) != 2 || pools[0].ID != "a" || pools[1].ID != "b" {
		t.Errorf("got %+v, %v", pools, err)
	}
}

func TestWaitBuildOutlastsOneLongPoll(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.RequestURI != "/warren/v1/templates/t/builds/b?wait=30" {
			t.Errorf("got %s", r.RequestURI)
		}
		if calls.Add(1) == 1 {
			fmt.Fprint(w, `{"status":"building"}`)
		} else {
			fmt.Fprint(w, `{"status":"failed","failure":"step 1"}`)
		}
	})
	if b, err := c.WaitBuild(t.Context(), "t", "b"); err != nil || b.Status != client.BuildFailed || b.Failure != "step 1" {
		t.Errorf("got %+v, %v", b, err)
	}
}

func TestANameCannotChooseTheRoute(t *testing.T) {
	t.Parallel()
	c := serve(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("got %s %s", r.Method, r.URL) })
	for _, id := range []string{"", ".", ".."} {
		if err := c.DeleteSandbox(t.Context(), id); !errors.Is(err, client.ErrInvalid) {
			t.Errorf("%q: got %v", id, err)
		}
	}
}

func TestRedirectsAreNotFollowed(t *testing.T) {
	t.Parallel()
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/elsewhere" {
			t.Error("the key followed a redirect")
		}
		http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
	})
	if err := c.DeletePool(t.Context(), "p"); err == nil {
		t.Error("a redirect counted as success")
	}
}

func TestNewRefusesBadSettings(t *testing.T) {
	t.Parallel()
	for _, cfg := range []client.Config{
		{Endpoint: "", APIKey: "k"},
		{Endpoint: "localhost:8000", APIKey: "k"},
		{Endpoint: "http://localhost?x=1", APIKey: "k"},
		{Endpoint: "http://localhost"},
		{Endpoint: "http://localhost", APIKey: "k\r"},
	} {
		if _, err := client.New(cfg); err == nil {
			t.Errorf("%+v was accepted", cfg)
		}
	}
}

func TestOnlyTheAgentGetsTheAccessToken(t *testing.T) {
	t.Parallel()
	c, err := client.New(client.Config{Endpoint: "http://localhost:8000/", APIKey: "k"})
	if err != nil {
		t.Fatal(err)
	}
	for port, want := range map[int]string{
		client.AgentPort: "http://localhost:8000 map[E2b-Sandbox-Id:[s] E2b-Sandbox-Port:[49983] X-Access-Token:[secret]]",
		8080:             "http://localhost:8000 map[E2b-Sandbox-Id:[s] E2b-Sandbox-Port:[8080]]",
	} {
		base, header := c.Gateway(client.Sandbox{ID: "s", AccessToken: "secret"}, port)
		if got := fmt.Sprintf("%s %v", base, header); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}
