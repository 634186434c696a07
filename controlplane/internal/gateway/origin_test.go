package gateway

import (
	"net/http"
	"net/url"
	"slices"
	"testing"
)

func servePage(w http.ResponseWriter, _ *http.Request) {
	h := w.Header()
	h.Set("Content-Type", "text/html")
	h.Set("Content-Disposition", `inline; filename="a.html"`)
	h.Set("Cache-Control", "max-age=3600")
	h.Set("Content-Security-Policy", "img-src *")
	h.Set("Clear-Site-Data", `"storage"`)
}

var signedPage = "GET /files?path=a.html&signature=" + url.QueryEscape(sign("a.html", "read", "", "open-token"))

func TestAReplyUnderTheAPIsNameCannotActForItsOrigin(t *testing.T) {
	f := start(t, servePage)
	for _, c := range []struct {
		res                 *http.Response
		policy, disposition string
	}{
		{f.do("GET /console/", nil, to("open", "8080")...), policyForPorts, `inline; filename="a.html"`},
		{f.do("GET /files?path=a.html", nil, asOwner()...), policyForFiles, `inline; filename="a.html"`},
		{f.do(signedPage, nil), policyForFiles, `attachment; filename="a.html"`},
	} {
		h := c.res.Header
		if c.res.StatusCode != http.StatusOK || !slices.Equal(h["Content-Security-Policy"], []string{"img-src *", c.policy}) ||
			h.Get("Cache-Control") != "no-store" || h.Get("Clear-Site-Data") != "" || h.Get("Content-Disposition") != c.disposition {
			t.Errorf("%s: got %d with %v", c.res.Request.URL, c.res.StatusCode, h)
		}
	}
}

func TestAReplyUnderTheSandboxsNameIsLeftAlone(t *testing.T) {
	h := start(t, servePage).do("GET /", nil, "Host", "8080-open.warren.test", "Service-Worker", "script").Header
	if len(h["Content-Security-Policy"]) != 1 || h.Get("Cache-Control") != "max-age=3600" || h.Get("Clear-Site-Data") == "" {
		t.Errorf("got %v", h)
	}
}

func TestNoServiceWorkerComesFromASandboxUnderTheAPIsName(t *testing.T) {
	f := start(t, servePage)
	for _, res := range []*http.Response{
		f.do(signedPage, nil, "Service-Worker", "script"),
		f.do("GET /worker.js", nil, to("open", "8080", "Service-Worker", "script")...),
	} {
		if res.StatusCode != http.StatusForbidden {
			t.Errorf("%s: got %d", res.Request.URL, res.StatusCode)
		}
	}
}
