package client_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestACallGoesToTheNextEndpointOnlyIfThatIsSafe(t *testing.T) {
	t.Parallel()
	refuse := func(status int, code string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			w.WriteHeader(status)
			fmt.Fprintf(w, `{"code":%d,"error_code":%q,"message":"no"}`, status, code)
		}
	}
	calls := map[string]func(context.Context, *client.Client) error{
		"read": func(ctx context.Context, c *client.Client) error { return second(c.Sandbox(ctx, "i")) },
		"create": func(ctx context.Context, c *client.Client) error {
			return second(c.CreateSandbox(ctx, client.CreateSandboxRequest{}))
		},
		"fork": func(ctx context.Context, c *client.Client) error {
			return second(c.Fork(ctx, "i", client.ForkRequest{}))
		},
		"upload": func(ctx context.Context, c *client.Client) error { return c.Upload(ctx, "u", strings.NewReader("all")) },
	}
	for _, first := range []struct {
		name     string
		serve    http.HandlerFunc
		repeated string
	}{
		{"is down", nil, "read create fork upload"},
		{"has no leader", refuse(503, client.CodeNoLeader), "read create fork"},
		{"loses the outcome", refuse(500, client.CodeUnknownOutcome), "read create"},
		{"dies", func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, "read create"},
		{"has no host", refuse(503, ""), ""},
	} {
		for name, call := range calls {
			keys, bodies := make(chan string, 4), make(chan string, 4)
			a := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				keys <- r.Header.Get("Idempotency-Key")
				first.serve(w, r)
			}))
			b := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if key := r.Header.Get("Idempotency-Key"); name == "create" && (key == "" || len(keys) > 0 && <-keys != key) {
					t.Errorf("a repeated create has the key %q, which is not the first's", key)
				}
				body, _ := io.ReadAll(r.Body)
				bodies <- string(body)
				fmt.Fprint(w, "{}")
			}))
			if first.serve == nil {
				// Nothing can listen there, as it could on a port that was given up.
				a.URL = "http://127.0.0.1:0"
			}
			c, err := client.New(client.Config{Endpoint: a.URL + ", " + b.URL + "/", APIKey: "e2b_00"})
			if err != nil {
				t.Fatal(err)
			}
			err = call(t.Context(), c)
			if want := strings.Contains(first.repeated, name); (err == nil) != want || (len(bodies) == 1) != want {
				t.Errorf("the first endpoint %s: a %s gave %v and reached the second %d times", first.name, name, err, len(bodies))
			} else if base, _ := c.Gateway(client.Sandbox{}, 80); want && (base != b.URL || name == "upload" && <-bodies != "all") {
				t.Errorf("the first endpoint %s: after a %s the gateway is %s, or the body was cut", first.name, name, base)
			}
			a.Close()
			b.Close()
		}
	}
}
