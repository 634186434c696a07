package engine

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/moby/moby/api/pkg/stdcopy"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/imagetest"
)

func TestEveryFailureHasDockersShape(t *testing.T) {
	fail := func(err error) func(*Request) error { return func(*Request) error { return err } }
	handler := NewHandler([]Route{
		{Method: "GET", Path: "/images/{name:.+}/json", Serve: func(r *Request) error {
			filters, err := r.Filters("label")
			if err != nil {
				return err
			}
			return r.JSON(200, fmt.Sprint(r.Param("name"), " ", r.AtLeast(44), r.Bool("all"), filters.MatchLabels(map[string]string{"a": "1"})))
		}},
		{Method: "GET", Path: "/networks", Feature: "networks", Alternative: "Use ports."},
		{Method: "GET", Path: "/revoked", Serve: fail(&client.Error{Code: 401, Message: "bad key"})},
		{Method: "GET", Path: "/older", Serve: fail(&client.Error{Code: 404, ErrorCode: "unknown_route", Message: "no route"})},
	})
	filtered := func(filters string) string { return "/images/a/json?filters=" + url.QueryEscape(filters) }
	for path, want := range map[string]string{
		"/images/r.test:5000/a/b:1/json":   `200 "r.test:5000/a/b:1 true false true"`,
		"/v1.24/images/a/json?all=True":    `200 "a false true true"`,
		"/v1.52/images/a/json?all=False":   `200 "a true false true"`,
		filtered(`{"label":["a=1","a"]}`):  `200 "a true false true"`,
		filtered(`{"label":{"a=2":true}}`): `200 "a true false false"`,
		filtered(`{"until":["1h"]}`):       `400 {"message":"invalid filter 'until'`,
		"/v1.23/images/a/json":             `400 {"message":"client version 1.23 is too old`,
		"/v1.100/images/a/json":            `400 {"message":"client version 1.100 is too new. Maximum supported API version is 1.52`,
		"/v1.44/networks":                  `501 {"message":"GET /networks is not supported: Warren has no networks. Use ports."}`,
		"/nothing":                         `404 {"message":"page not found`,
		"/revoked":                         `403 {"message":"bad key"}`,
		"/older":                           `500 {"message":"no route"}`,
	} {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
		if got := fmt.Sprint(w.Code, " ", w.Body); !strings.HasPrefix(got, want) || w.Header().Get("Api-Version") != Version {
			t.Errorf("%s: got %s, want %s", path, got, want)
		}
	}
}

func TestDockersReaderSeparatesTheOutput(t *testing.T) {
	var wire, stdout, stderr bytes.Buffer
	out := newOutput(&wire, false)
	_, _ = io.WriteString(out.Stdout, "out")
	_, _ = io.WriteString(out.Stderr, "err")
	out.Fail(io.ErrClosedPipe)
	_, err := stdcopy.StdCopy(&stdout, &stderr, &wire)
	if stdout.String() != "out" || stderr.String() != "err" || err == nil || !strings.Contains(err.Error(), io.ErrClosedPipe.Error()) {
		t.Errorf("got %q, %q and %v", &stdout, &stderr, err)
	}
}

func TestAnArchiveMayBeCompressed(t *testing.T) {
	archive := imagetest.Tar(imagetest.File("BZh", 0o644, "content"))
	for _, layer := range []imagetest.Layer{imagetest.Plain(archive), imagetest.Gzip(archive), imagetest.Zstd(archive)} {
		r := Request{Request: httptest.NewRequest(http.MethodPut, "/", bytes.NewReader(layer.Blob))}
		if got := ensure.Value(io.ReadAll(ensure.Value(r.Archive()))); !bytes.Equal(got, archive) {
			t.Errorf("%s: got another archive", layer.MediaType)
		}
	}
}
