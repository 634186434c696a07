package gateway

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"io"
	"iter"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

var sandboxes = map[string]Sandbox{
	"open":    {AccessToken: "open-token"},
	"private": {AccessToken: "private-token", TrafficToken: "traffic-token", MaskHost: "localhost:${PORT}"},
	"blank":   {},
}

// fixture is a gateway between a real client and a stand-in for hostd. It is its own Directory.
type fixture struct {
	t       *testing.T
	front   *httptest.Server
	host    *httptest.Server
	pool    *http.Transport
	mu      sync.Mutex
	routed  []RouteOptions
	reroute func(RouteOptions) (epoch uint64, err error)
	// stopped is what WhyStopped says.
	stopped string
	// firstRelease is an epoch whose host does not call relay.Accept.
	firstRelease uint64
}

func start(t *testing.T, hostd http.HandlerFunc) *fixture {
	t.Parallel()
	f := &fixture{t: t, host: httptest.NewTLSServer(hostd)}
	f.pool = NewTransport(f.host.Client().Transport.(*http.Transport).TLSClientConfig)
	api := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })
	f.front = httptest.NewServer(New(Config{Directory: f, Domain: "Warren.test:8000", Logger: slog.New(slog.DiscardHandler)}, api))
	f.front.Client().Timeout = time.Minute
	t.Cleanup(func() {
		f.front.Close()
		f.pool.CloseIdleConnections()
		f.host.Close()
	})
	return f
}

func (f *fixture) Lookup(_ context.Context, id string) (Sandbox, error) {
	if s, ok := sandboxes[id]; ok {
		return s, nil
	}
	return Sandbox{}, &NotRunningError{}
}

func (f *fixture) Route(_ context.Context, _ string, opts RouteOptions) (route Route, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.routed = append(f.routed, opts)
	route = Route{Address: f.host.Listener.Addr().String(), Transport: f.pool, Epoch: 1}
	if f.reroute != nil {
		route.Epoch, err = f.reroute(opts)
	}
	route.AskFirst = route.Epoch != f.firstRelease
	return route, err
}

func (f *fixture) WhyStopped(context.Context, string, Route) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.stopped
}

func (f *fixture) AccessTokens() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for id, s := range sandboxes {
			if !yield(id, s.AccessToken) {
				return
			}
		}
	}
}

func (f *fixture) routeWith(reroute func(RouteOptions) (uint64, error)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.reroute = reroute
}

// takeRouted returns the calls of Route since the last time.
func (f *fixture) takeRouted() []RouteOptions {
	f.mu.Lock()
	defer f.mu.Unlock()
	routed := f.routed
	f.routed = nil
	return routed
}

// do sends a request such as "GET /health". Headers are pairs of a name and a value.
func (f *fixture) do(line string, body io.Reader, headers ...string) *http.Response {
	f.t.Helper()
	method, uri, _ := strings.Cut(line, " ")
	r, err := http.NewRequestWithContext(f.t.Context(), method, f.front.URL+uri, body)
	if err != nil {
		f.t.Fatal(err)
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Add(headers[i], headers[i+1])
	}
	r.Host = r.Header.Get("Host")
	res, err := f.front.Client().Do(r)
	if err != nil {
		f.t.Fatalf("%s: %v", line, err)
	}
	f.t.Cleanup(func() { _ = res.Body.Close() })
	return res
}

func to(id, port string, more ...string) []string {
	return append([]string{headerSandboxID, id, headerSandboxPort, port}, more...)
}

func asOwner(more ...string) []string {
	return to("open", "49983", append(more, headerAccessToken, "open-token")...)
}

// seen is what mirror replies with.
type seen struct {
	Host, URI string
	Header    http.Header
}

func mirror(w http.ResponseWriter, r *http.Request) {
	_ = json.NewEncoder(w).Encode(seen{r.Host, r.RequestURI, r.Header})
}

func hostRefuses(w http.ResponseWriter, why string) {
	w.Header().Set(hostrpc.HeaderRefusal, why)
	w.WriteHeader(http.StatusBadGateway)
}

func decode[T any](t *testing.T, res *http.Response) (v T) {
	t.Helper()
	if err := json.NewDecoder(res.Body).Decode(&v); err != nil {
		t.Fatalf("decode a reply with status %d: %v", res.StatusCode, err)
	}
	return v
}

func text(t *testing.T, res *http.Response) string {
	t.Helper()
	body, err := io.ReadAll(res.Body)
	if err != nil {
		t.Fatal(err)
	}
	return string(body)
}

// sign makes a signature as the SDKs do.
func sign(fields ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(fields, ":")))
	return "v1_" + strings.TrimRight(base64.StdEncoding.EncodeToString(sum[:]), "=")
}
