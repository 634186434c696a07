package store

import (
	"context"
	"errors"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/minio"
	"github.com/warren-vm/warren/testkit/testnet"
)

func wantFailures(t *testing.T, outcomes []Outcome, want ...string) {
	t.Helper()
	var failed []string
	for _, o := range outcomes {
		if o.Err != nil {
			failed = append(failed, o.Operation)
		}
	}
	if !slices.Equal(failed, want) {
		t.Errorf("want %q to fail, and got %v", want, outcomes)
	}
}

func TestTrialNamesWhatFails(t *testing.T) {
	deny := func(denied func(*http.Request) bool) func(*fake) {
		return func(f *fake) {
			f.front = func(w http.ResponseWriter, r *http.Request) bool {
				return denied(r) && refuse(w, http.StatusForbidden, "AccessDenied", "")
			}
		}
	}
	for name, c := range map[string]struct {
		spoil func(*fake)
		want  []string
	}{
		"no bucket": {func(f *fake) {
			f.front = func(w http.ResponseWriter, _ *http.Request) bool {
				return refuse(w, http.StatusNotFound, "NoSuchBucket", "")
			}
		}, []string{"reach"}},
		"ignored condition": {func(f *fake) { f.condition = condition{} }, []string{"create"}},
		"no conditions":     {func(f *fake) { f.front = unconditional }, []string{"create"}},
		"no paging":         {func(f *fake) { f.noTokens = true }, []string{"list"}},
		"no ranges":         {deny(func(r *http.Request) bool { r.Header.Del("Range"); return false }), []string{"read range"}},
		"read only":         {deny(func(r *http.Request) bool { return r.Method != http.MethodGet }), []string{"create", "write"}},
		"small bodies only": {deny(func(r *http.Request) bool { return r.ContentLength > 1<<20 }), []string{"write"}},
		"no listing":        {deny(func(r *http.Request) bool { return r.URL.Query().Has("prefix") }), []string{"list", "delete"}},
		"no deletes":        {deny(func(r *http.Request) bool { return r.Method == http.MethodDelete }), []string{"delete", "clean up"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := plain()
			c.spoil(f)
			wantFailures(t, try(t.Context(), f.open(t, "trial").backend), c.want...)
			if left := f.keys(); len(left) > 0 != slices.Contains(c.want, "clean up") {
				t.Errorf("the bucket has %q", left)
			}
		})
	}
}

func TestAnInterruptedTrialCleansUp(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	f := plain()
	f.front = func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Header.Get("If-None-Match") != "" {
			interrupt()
		}
		return false
	}
	wantFailures(t, try(ctx, f.open(t, "trial").backend), "create")
	if left := f.keys(); len(left) > 0 {
		t.Errorf("the bucket has %q", left)
	}
}

// MinIO checks signatures, which the fakes do not.
func TestMinIOInAnotherRegion(t *testing.T) {
	testnet.Require(t)
	server, err := minio.StartIn(t.TempDir(), "eu-west-1")
	if errors.Is(err, exec.ErrNotFound) {
		t.Skip("minio is not on PATH; `make deps` installs it")
	}
	ensure.NoError(t, err)
	t.Cleanup(server.Stop)
	setAWS(t, append(server.Env("http://"+server.Address), "AWS_REGION=")...)
	ctx, url := t.Context(), server.URL("a b+c")
	ensure.NoError(t, ensure.Value(Open(ctx, url, time.Second)).Claim(ctx, "cluster"))

	outcomes := Try(ctx, url)
	wantFailures(t, outcomes)
	if !strings.Contains(outcomes[0].Detail, "eu-west-1, with path-style") {
		t.Errorf("the trial reached %s", outcomes[0].Detail)
	}
	if keys := ensure.Value(server.Keys(ctx, "")); len(keys) != 1 {
		t.Errorf("the bucket has %v", keys)
	}
	ensure.NoError(t, ensure.Value(Open(ctx, url, time.Second)).CheckOwner(ctx, "cluster"))
}
