package e2e

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
)

// inventory describes all that the cluster has recorded.
func inventory(t *testing.T, d *harness.Dev) string {
	t.Helper()
	ctx := harness.Context(t)
	templates, err1 := d.Client.Templates(ctx)
	pools, err2 := d.Client.Pools(ctx)
	sandboxes, err3 := d.Client.Sandboxes(ctx, client.SandboxFilter{
		States: []client.SandboxState{client.SandboxRunning, client.SandboxPaused, client.SandboxEnded},
	})
	text, err4 := json.Marshal([]any{templates, pools, sandboxes})
	must(t, errors.Join(err1, err2, err3, err4))
	return string(text)
}

func TestRefusedRequestsLeaveNothingBehind(t *testing.T) {
	d := harness.Shared(t)
	records, baseline := inventory(t, d), restingUsage(t, d)
	wrongKey := "e2b_" + strings.Repeat("0", 40)
	huge := `{"metadata":{"x":"` + strings.Repeat("x", 2<<20) + `"}}`
	check := func(key, path, body string, want int, names string) {
		t.Helper()
		status, reply := harness.Request(t, http.MethodPost, d.Endpoint+path, apiHeader(key), strings.NewReader(body))
		var failure client.Error
		err := json.Unmarshal([]byte(reply), &failure)
		if err != nil || status != want || failure.Code != want || failure.Message == "" || !strings.Contains(failure.Message, names) {
			t.Errorf("POST %s %.60s: got %d %.200s, want %d", path, body, status, reply, want)
		}
	}
	for path, request := range map[string]string{
		"/sandboxes":           `{"templateID":"TEMPLATE"}`,
		"/v2/sandboxes":        `{"templateID":"TEMPLATE"}`,
		"/warren/v1/sandboxes": `{"template":"TEMPLATE"}`,
		"/warren/v1/templates": `{"name":"refused","from_template":"TEMPLATE"}`,
		"/warren/v1/pools":     `{"name":"refused","warm":1,"template_id":"TEMPLATE"}`,
	} {
		good := strings.Replace(request, "TEMPLATE", "base", 1)
		check(wrongKey, path, good, http.StatusUnauthorized, "")
		check("", path, good, http.StatusUnauthorized, "")
		check(d.APIKey, path, strings.Replace(request, "TEMPLATE", "nonesuch", 1), http.StatusNotFound, "nonesuch")
		check(d.APIKey, path, strings.TrimSuffix(good, "}"), http.StatusBadRequest, "")
		check(d.APIKey, path, strings.Replace(request, `"TEMPLATE"`, "7", 1), http.StatusBadRequest, "")
		check(d.APIKey, path, strings.Repeat("[", 100_000), http.StatusBadRequest, "")
		check(d.APIKey, path, huge, http.StatusRequestEntityTooLarge, "")
	}
	wantEqual(t, "the records", inventory(t, d), records)
	awaitBaseline(t, d, baseline)
}

func TestFailedBuildShowsItsOutputAndLeavesNothingBehind(t *testing.T) {
	d := harness.Shared(t)
	records, baseline := inventory(t, d), restingUsage(t, d)
	tpl, err := d.Client.CreateTemplate(harness.Context(t), client.TemplateSpec{
		Name: "broken", CPUCount: 1, MemoryMB: servedMemoryMiB, Run: []string{"echo out$((40+2)); echo err$((40+3)) >&2; exit 7"},
	})
	must(t, err)
	build, err := d.Client.WaitBuild(harness.Context(t), tpl.ID, tpl.Build.ID)
	must(t, err)
	if build.Status != client.BuildFailed || !strings.Contains(build.Failure, "out42") || !strings.Contains(build.Failure, "err43") {
		t.Errorf("the build is %s: %s", build.Status, build.Failure)
	}
	if _, err := d.Client.CreateSandbox(harness.Context(t), client.CreateSandboxRequest{Template: tpl.ID}); err == nil {
		t.Error("a sandbox started from a template that was never built")
	}
	must(t, d.Client.DeleteTemplate(harness.Context(t), tpl.ID))
	wantEqual(t, "the records", inventory(t, d), records)
	awaitBaseline(t, d, baseline)
}

func TestAccessTokenOpensOnlyItsOwnSandbox(t *testing.T) {
	d := harness.Shared(t)
	sb, other := createServed(t, d), createServed(t, d)
	for _, token := range []string{"", other.AccessToken, d.APIKey} {
		agent := envd.Client{Base: sb.Agent.Base, Header: sb.Agent.Header.Clone()}
		agent.Header.Set("X-Access-Token", token)
		if _, err := agent.Run(harness.Context(t), harness.Script("", "touch ~/entered"), nil, nil); !errors.Is(err, envd.Unauthenticated) {
			t.Errorf("got %v, want Unauthenticated", err)
		}
	}
	sb.Sh(t, "test ! -e ~/entered")
}
