package gateway

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

func TestRequestsReachTheTargetThatTheyName(t *testing.T) {
	f := start(t, mirror)
	signature := url.QueryEscape(sign("/a", "read", "", "private-token"))
	for _, c := range []struct {
		line    string
		headers []string
		want    string
	}{
		{"GET /", to("open", "8080"), "open 8080"},
		{"GET /sandboxes", []string{"Host", "3000-open.warren.test"}, "open 3000"},
		{"GET /", []string{"Host", "3000-OPEN.Warren.Test.:443"}, "open 3000"},
		{"GET /", to("private", "1", "Host", "3000-open.warren.test"), "open 3000"},
		{"GET /files?path=/a&signature=" + signature, nil, "private 49983"},
	} {
		h := decode[seen](t, f.do(c.line, nil, c.headers...)).Header
		if got := h.Get(hostrpc.HeaderSandbox) + " " + h.Get(hostrpc.HeaderPort); got != c.want || h.Get(hostrpc.HeaderEpoch) != "1" {
			t.Errorf("%s %v reached %q at epoch %q, want %q at 1", c.line, c.headers, got, h.Get(hostrpc.HeaderEpoch), c.want)
		}
	}
	for _, host := range []string{"api.warren.test", "3000-open.elsewhere.test", "3000-open.x.warren.test", "127.0.0.1"} {
		if got := f.do("GET /files?path=/a", nil, "Host", host).StatusCode; got != http.StatusTeapot {
			t.Errorf("a request for %s gave %d and did not reach the API", host, got)
		}
	}
}

func TestOnlyTheRightCredentialAdmitsOrWakes(t *testing.T) {
	f := start(t, mirror)
	const past, future = "1000000000", "99999999999"
	signed := func(method, query string, fields ...string) string {
		return method + " /files?" + query + "&signature=" + url.QueryEscape(sign(fields...))
	}
	read := signed("GET", "path=a", "a", "read", "", "open-token")
	agent := to("open", "49983")
	for name, c := range map[string]struct {
		line    string
		headers []string
		want    int
	}{
		"access token":             {"POST /process.Process/List", asOwner(), 200},
		"no token":                 {"POST /process.Process/List", agent, 401},
		"another's token":          {"POST /process.Process/List", to("open", "49983", headerAccessToken, "private-token"), 401},
		"sandbox without a token":  {"POST /process.Process/List", to("blank", "49983", headerAccessToken, ""), 401},
		"padded agent port":        {"POST /process.Process/List", to("open", "049983"), 401},
		"path below health":        {"GET /health/../files", agent, 401},
		"traffic token":            {"GET /", to("private", "80", headerTrafficToken, "traffic-token"), 200},
		"no traffic token":         {"GET /", to("private", "80", headerAccessToken, "private-token"), 403},
		"agent of private sandbox": {"GET /files", to("private", "49983", headerAccessToken, "private-token"), 200},
		"unsigned files":           {"GET /files?path=a", agent, 401},
		"signed read":              {read, agent, 200},
		"signed write":             {signed("POST", "path=a&username=root", "a", "write", "root", "open-token"), nil, 200},
		"unexpired":                {signed("GET", "signature_expiration="+future, "", "read", "", "open-token", future), nil, 200},
		"extended expiry":          {signed("GET", "signature_expiration="+future, "", "read", "", "open-token", past), nil, 401},
		"read used to write":       {strings.Replace(read, "GET", "POST", 1), agent, 401},
		"signature elsewhere":      {strings.Replace(read, "/files", "/envs", 1), agent, 401},
		"second path":              {read + "&path=b", agent, 401},
		"added user":               {read + "&username=root", nil, 401},
		"another's signature":      {read, to("private", "49983"), 401},
		"signed with no token":     {signed("GET", "path=a", "a", "read", "", ""), nil, 401},
		"wrong token beats it":     {read, to("open", "49983", headerAccessToken, "wrong"), 401},
		"oversized path":           {signed("GET", "path="+strings.Repeat("a", 9000), "a"), nil, 414},
		"no port":                  {"GET /", []string{headerSandboxID, "open"}, 400},
		"port out of range":        {"GET /", to("open", "65536"), 400},
		"malformed ID":             {"GET /", to("../open", "80"), 400},
	} {
		res := f.do(c.line, nil, c.headers...)
		var want []RouteOptions
		if c.want == http.StatusOK {
			want = []RouteOptions{{Wake: true}}
		} else if got := decode[refusal](t, res); got.Code != c.want || got.Message == "" {
			t.Errorf("%s: the body is %+v", name, got)
		}
		if routed := f.takeRouted(); res.StatusCode != c.want || !slices.Equal(routed, want) {
			t.Errorf("%s: status %d after routing %v, want %d after %v", name, res.StatusCode, routed, c.want, want)
		}
	}

	res := f.do("GET /health", nil, agent...)
	if routed := f.takeRouted(); res.StatusCode != http.StatusOK || !slices.Equal(routed, []RouteOptions{{}}) {
		t.Errorf("health without a token: status %d after routing %v, want 200 without waking", res.StatusCode, routed)
	}
	res = f.do(signed("GET", "signature_expiration="+past, "", "read", "", "open-token", past), nil)
	if got, want := text(t, res), `{"code":401,"message":"signature is already expired"}`; got != want {
		t.Errorf("an expired URL gave %s, want %s", got, want)
	}
}

func TestGuestsSeeNoCredentialsAndClientsSetNoInternalHeaders(t *testing.T) {
	f := start(t, mirror)
	got := decode[seen](t, f.do("GET /files", nil, asOwner(
		headerAPIKey, "key", "warren-control", "1", hostrpc.HeaderEpoch, "9", hostrpc.HeaderSandbox, "private",
		"Connection", hostrpc.HeaderPort, "Warren-Output-Offset", "7", "Authorization", "Basic cm9vdDo=")...))
	for name, want := range map[string]string{
		headerAPIKey: "", headerAccessToken: "", "Warren-Control": "", hostrpc.HeaderEpoch: "1", hostrpc.HeaderSandbox: "open",
		hostrpc.HeaderPort: "49983", "Warren-Output-Offset": "7", "Authorization": "Basic cm9vdDo=",
	} {
		if value := strings.Join(got.Header[name], ","); value != want {
			t.Errorf("%s is %q, want %q", name, value, want)
		}
	}

	const uri = "/a%2Fb//c?x=1;y=%zz"
	got = decode[seen](t, f.do("GET "+uri, nil,
		"Host", "80-private.warren.test", headerTrafficToken, "traffic-token", headerAPIKey, "e2b_00", headerAPIKey, "the app's"))
	if !slices.Equal(got.Header[headerAPIKey], []string{"the app's"}) || got.Header.Get(headerTrafficToken) != "" {
		t.Errorf("a workload got the headers %v", got.Header)
	}
	if got.Host != "localhost:80" || got.URI != uri {
		t.Errorf("a workload got %s%s, want localhost:80%s", got.Host, got.URI, uri)
	}
	if got := decode[seen](t, f.do("GET /", nil, "Host", "80-open.warren.test")).Host; got != "80-open.warren.test" {
		t.Errorf("an unmasked host arrived as %s", got)
	}
}

func TestFailuresHaveTheTextsThatSDKsMatch(t *testing.T) {
	f := start(t, func(w http.ResponseWriter, r *http.Request) { hostRefuses(w, r.URL.Query().Get("why")) })
	const notFound = `{"code":502,"message":"The sandbox was not found","sandboxId":`
	ended := &NotRunningError{Reason: "kernel panic"}
	for _, c := range []struct {
		why     string
		headers []string
		route   error
		want    string
	}{
		{"", to("unknown", "49983"), nil, notFound + `"unknown"}`},
		{"", asOwner(), ended, `{"code":502,"message":"The sandbox was not found: kernel panic","sandboxId":"open","reason":"kernel panic"}`},
		{"", to("open", "80"), ended, notFound + `"open"}`},
		{hostrpc.RefusalNoVM, to("open", "80"), nil, `{"code":503,"message":"The sandbox cannot be reached now","sandboxId":"open"}`},
		{hostrpc.RefusalFrozen, to("open", "80"), nil, `{"code":503,"message":"The sandbox cannot be reached now","sandboxId":"open"}`},
		{hostrpc.RefusalPortClosed, to("open", "80"), nil,
			`{"code":502,"message":"The sandbox is running but port is not open","sandboxId":"open","port":80}`},
		{hostrpc.RefusalBroken, to("open", "80"), nil,
			`{"code":502,"message":"The sandbox closed the connection without a reply","sandboxId":"open","port":80}`},
		{"", asOwner(), rpc.Errorf(rpc.Busy, "full"), `{"code":429,"message":"` + messageNoRoom + `","sandboxId":"open"}`},
		{"", asOwner(), errors.New("no leader"), `{"code":503,"message":"The sandbox cannot be reached now: no leader","sandboxId":"open"}`},
	} {
		f.routeWith(func(RouteOptions) (uint64, error) { return 1, c.route })
		if got := text(t, f.do("GET /health?why="+c.why, nil, c.headers...)); got != c.want {
			t.Errorf("got  %s\nwant %s", got, c.want)
		}
	}
}

func TestUnreachableHostIsNotReportedAsDeadSandbox(t *testing.T) {
	f := start(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	if got := f.do("GET /health", nil, asOwner()...).StatusCode; got != http.StatusServiceUnavailable {
		t.Errorf("status %d, want 503", got)
	}
}

func TestBrowsersMayCallTheAgent(t *testing.T) {
	f := start(t, mirror)
	res := f.do("OPTIONS /process.Process/Start", nil,
		"Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "e2b-sandbox-id,x-access-token")
	if got := res.Header.Get("Access-Control-Allow-Headers"); res.StatusCode != http.StatusNoContent || got != "e2b-sandbox-id,x-access-token" {
		t.Errorf("a preflight gave %d and allowed %q", res.StatusCode, got)
	}
	if got := f.do("GET /files", nil, asOwner()...).Header.Get("Access-Control-Allow-Origin"); got != "*" {
		t.Errorf("the agent's reply allows the origin %q", got)
	}
	if got := f.do("GET /", nil, to("open", "80")...).Header.Get("Access-Control-Allow-Origin"); got != "" {
		t.Errorf("a workload's reply was opened to the origin %q", got)
	}
}
