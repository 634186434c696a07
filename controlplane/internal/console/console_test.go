package console

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func request(line, accept string) *httptest.ResponseRecorder {
	method, target, _ := strings.Cut(line, " ")
	r, w := httptest.NewRequest(method, target, nil), httptest.NewRecorder()
	r.Header.Set("Accept", accept)
	New(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })).ServeHTTP(w, r)
	return w
}

func TestOnlyTheConsolesAddressesAreTakenFromTheAPI(t *testing.T) {
	for line, want := range map[string]int{
		"GET /console": http.StatusOK, "HEAD /console/sandboxes/x/files": http.StatusOK, "GET /console/assets/icon.svg": http.StatusOK,
		"GET /console/assets/": http.StatusNotFound, "GET /console/assets/no.js": http.StatusNotFound, "GET /console/assets/../page.html": http.StatusNotFound,
		"POST /console": http.StatusTeapot, "GET /consoles": http.StatusTeapot, "GET /": http.StatusTeapot, "GET /health": http.StatusTeapot,
	} {
		if got := request(line, "*/*").Code; got != want {
			t.Errorf("%s: got %d, want %d", line, got, want)
		}
	}
	if to := request("GET /", "text/html,*/*").Header().Get("Location"); to != Path {
		t.Errorf("a browser at the root is sent to %q", to)
	}
}

func TestEachPageHasItsOwnNonce(t *testing.T) {
	nonceOf := func() string {
		res := request("GET /console", "")
		nonce := regexp.MustCompile(`script-src 'nonce-(\w+)';`).FindStringSubmatch(res.Header().Get("Content-Security-Policy"))
		if nonce == nil || !strings.Contains(res.Body.String(), `<script type="module" nonce="`+nonce[1]+`"`) {
			t.Fatalf("got %v\n%s", res.Header(), res.Body)
		}
		return nonce[1]
	}
	if first, second := nonceOf(), nonceOf(); first == second {
		t.Error("two pages have one nonce")
	}
}

func TestEveryAssetIsServedAndNamesNoOtherServer(t *testing.T) {
	ensure.NoError(t, fs.WalkDir(assets, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		res := request("GET "+Path+"/"+name, "")
		// The name of SVG's namespace looks like a URL, but nothing fetches it.
		if body := strings.ReplaceAll(res.Body.String(), "http://www.w3.org/2000/svg", ""); res.Code != http.StatusOK || strings.Contains(body, "://") {
			t.Errorf("%s has status %d, or a URL in it", name, res.Code)
		}
		return nil
	}))
}
