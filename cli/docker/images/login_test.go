package images

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/warren-vm/warren/cli/docker/engine"
)

func TestALoginIsTriedAtItsRegistry(t *testing.T) {
	endpoint := engine.NewHandler(NewStore(nil, nil).Routes())
	for _, scheme := range []string{"Basic", "Bearer"} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch _, password, _ := r.BasicAuth(); {
			case password == "hush":
				fmt.Fprint(w, `{"token":"granted"}`)
			case r.Header.Get("Authorization") != "Bearer granted":
				w.Header().Set("WWW-Authenticate", scheme+` realm="http://`+r.Host+`/token"`)
				w.WriteHeader(http.StatusUnauthorized)
			}
		}))
		defer server.Close()
		host := server.Listener.Addr().String()
		for _, c := range []struct {
			address, password string
			want              int
		}{{host, "hush", 200}, {"https://" + host + "/v1/", "hush", 200}, {host, "wrong", 401}, {host, "", 400}} {
			w, body := httptest.NewRecorder(), fmt.Sprintf(`{"username":"ann","password":%q,"serveraddress":%q}`, c.password, c.address)
			if endpoint.ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/auth", strings.NewReader(body))); w.Code != c.want {
				t.Errorf("%s with %+v gives %d %s", scheme, c, w.Code, w.Body)
			}
		}
	}
}

// This is checked as a function, so that no test dials such an address if the rule is wrong.
func TestAPasswordGoesInTheClearOnlyToLoopback(t *testing.T) {
	for host, want := range map[string]bool{"localhost": true, "127.0.0.1": true, "::1": true, "10.0.0.5": false, "registry.local": false} {
		if safeForPasswords("http", host) != want || !safeForPasswords("https", host) {
			t.Errorf("the rule is wrong for %s", host)
		}
	}
}
