package envd_test

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/contract/envd"
)

// canned is an agent that gives every request the same answer.
type canned struct {
	status   int
	body     string
	requests int
}

func (c *canned) RoundTrip(r *http.Request) (*http.Response, error) {
	c.requests++
	return &http.Response{
		StatusCode: c.status, Header: http.Header{"Location": {"/elsewhere"}},
		Body: io.NopCloser(strings.NewReader(c.body)), Request: r,
	}, nil
}

func (c *canned) client() envd.Client {
	return envd.Client{HTTP: &http.Client{Transport: c}, Base: "http://guest.invalid"}
}

func frame(flags byte, payload string) string {
	return string(envd.AppendFrame(nil, flags, []byte(payload)))
}

var (
	start = frame(0, `{"event":{"start":{"pid":9}}}`)
	data  = frame(0, `{"event":{"data":{"stdout":"aGk="}}}`)
	end   = frame(0, `{"event":{"end":{"exited":true}}}`)
)

func TestRunSkipsEventsThatItDoesNotKnow(t *testing.T) {
	agent := canned{status: 200, body: start + frame(0, `{"event":{"future":{}}}`) + data + end + frame(envd.FlagEnd, "{}")}
	var stdout strings.Builder
	exit, err := agent.client().Run(t.Context(), envd.Shell("x"), &stdout, nil)
	if err != nil || exit != (envd.Exit{Exited: true}) || stdout.String() != "hi" {
		t.Errorf("got %q, %+v, %v", stdout.String(), exit, err)
	}
}

func TestEveryBadAnswerIsATypedError(t *testing.T) {
	for name, test := range map[string]struct {
		agent canned
		want  envd.Code
	}{
		"cut between frames": {canned{status: 200, body: start + data}, envd.Unavailable},
		"cut inside a frame": {canned{status: 200, body: start + data[:9]}, envd.Unavailable},
		"no exit status":     {canned{status: 200, body: start + frame(envd.FlagEnd, "{}")}, envd.Internal},
		"no start":           {canned{status: 200, body: data + end}, envd.Internal},
		"huge frame":         {canned{status: 200, body: start + "\x00\xff\xff\xff\xff"}, envd.Internal},
		"not JSON":           {canned{status: 200, body: start + frame(0, "{")}, envd.Internal},
		"long refusal": {canned{status: 200, body: frame(envd.FlagEnd,
			`{"error":{"code":"deadline_exceeded","message":"`+strings.Repeat("x", 100_000)+`"}}`)}, envd.DeadlineExceeded},
		"named code":    {canned{status: 400, body: `{"code":"failed_precondition","message":"m"}`}, envd.FailedPrecondition},
		"numbered code": {canned{status: 502, body: `{"code":502,"message":"The sandbox was not found"}`}, envd.Unavailable},
		"plain text":    {canned{status: 404, body: strings.Repeat("x", 100_000)}, envd.NotFound},
		"redirect":      {canned{status: 307}, envd.Unknown},
	} {
		_, err := test.agent.client().Run(t.Context(), envd.Shell("x"), nil, nil)
		if !errors.Is(err, test.want) || len(err.Error()) > 2000 || test.agent.requests != 1 {
			t.Errorf("%s: got %.100v after %d requests, want %s", name, err, test.agent.requests, test.want)
		}
	}
}

func TestHugeReplyIsRefused(t *testing.T) {
	agent := canned{status: 200, body: `{"entry":{"name":"` + strings.Repeat("x", 5<<20) + `"}}`}
	if _, err := agent.client().Stat(t.Context(), "", "f"); !errors.Is(err, envd.Internal) {
		t.Errorf("got %v", err)
	}
}

// FuzzRun checks that no answer makes the client panic, or fail without a code.
func FuzzRun(f *testing.F) {
	f.Add(true, start+data+end)
	f.Add(true, start+frame(envd.FlagEnd, `{"error":{"code":"internal"}}`))
	f.Add(false, `{"code":[],"message":"m"}`)
	f.Fuzz(func(t *testing.T, ok bool, body string) {
		agent := canned{status: 500, body: body}
		if ok {
			agent.status = 200
		}
		_, err := agent.client().Run(t.Context(), envd.Shell("x"), nil, nil)
		if code := envd.Code(""); err != nil && !errors.As(err, &code) {
			t.Errorf("%v has no code", err)
		}
	})
}
