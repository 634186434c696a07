package gateway

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
)

// crowd is a Directory of many sandboxes, whose tokens are their IDs. It counts those that it yields.
type crowd struct {
	Directory
	tried int
}

const crowdSize = 10000

func (c *crowd) AccessTokens() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for i := range crowdSize {
			if c.tried++; !yield(fmt.Sprint(i), fmt.Sprint(i)) {
				return
			}
		}
	}
}

func (*crowd) Lookup(_ context.Context, id string) (Sandbox, error) {
	return Sandbox{AccessToken: id}, nil
}

// Route ends a request that was let in.
func (*crowd) Route(context.Context, string, RouteOptions) (Route, error) {
	return Route{}, errLetIn
}

var errLetIn = errors.New("the request was let in")

func TestFewSignedURLsSearchAllSandboxes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &crowd{}
		g, _ := New(Config{Directory: c}, nil).(*gateway)
		signed := func(token, expiry string) *http.Request {
			fields := strings.TrimSuffix("a:read::"+token+":"+expiry, ":")
			return filesRequest(http.MethodGet, "path=a&signature_expiration="+expiry+"&signature="+url.QueryEscape(sign(fields)))
		}
		want := func(what string, r *http.Request, sandbox string, outcome error, tried int) {
			t.Helper()
			c.tried = 0
			if err := g.serve(nil, r, &target{sandbox: sandbox, port: 49983}); !errors.Is(err, outcome) || c.tried != tried {
				t.Errorf("%s: got %v after %d tokens, want %v after %d", what, err, c.tried, outcome, tried)
			}
		}
		want("a sandbox's first URL", signed("9000", ""), "", errLetIn, 9001)
		want("its next", signed("9000", "99999999999"), "", errLetIn, 0)
		want("an expired URL", signed("9001", "1"), "", errExpired, 0)
		want("its owner's call", &http.Request{URL: &url.URL{}, Header: http.Header{headerAccessToken: {"9002"}}}, "9002", errLetIn, 0)
		want("a URL after that", signed("9002", ""), "", errLetIn, 0)

		// Searches that find nothing keep their turns for a while, and recent sandboxes need none.
		for range maxSearches {
			want("a wrong signature", signed("wrong", ""), "", errBadSignature, crowdSize)
		}
		if len(g.searches) != maxSearches {
			t.Errorf("%d searches rest", len(g.searches))
		}
		want("a recent sandbox meanwhile", signed("9000", ""), "", errLetIn, 0)
		want("another sandbox afterwards", signed("5", ""), "", errLetIn, 6)
	})
}

func TestRecentSandboxesAreBounded(t *testing.T) {
	var r recent
	for i := range 3 * maxRecent {
		r.add(fmt.Sprint(i), "")
		r.add("busy", "")
	}
	n, busy := 0, false
	for id := range r.all {
		n, busy = n+1, busy || id == "busy"
	}
	if n < maxRecent/2 || n > maxRecent || !busy {
		t.Errorf("%d are remembered, the busy one among them: %v", n, busy)
	}
}
