package registry

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

const (
	ecrHost    = "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
	ecrAPI     = "api.ecr.eu-west-1.amazonaws.com"
	googleHost = "europe-docker.pkg.dev"
)

var accessKey = hostrpc.RegistryLogin{Username: "AKIAIOSFODNN7EXAMPLE", Password: "the key's secret"}

// cloud is a local registry whose tokens expire by a clock that the test moves.
type cloud struct {
	*site
	mu     sync.Mutex
	now    time.Time
	tokens map[string]time.Time
	issued int
	// issuer, if set, answers in the place of the service that gives tokens.
	issuer http.HandlerFunc
}

// startCloud runs intercept under the cloud's lock.
func startCloud(t *testing.T, intercept func(*cloud, http.ResponseWriter, *http.Request) bool) *cloud {
	c := &cloud{now: time.Now(), tokens: map[string]time.Time{}}
	c.site = startSite(t, "127.0.0.1", func(w http.ResponseWriter, r *http.Request) bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return intercept(c, w, r)
	})
	return c
}

func (c *cloud) change(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

func (c *cloud) advance(d time.Duration) { c.change(func() { c.now = c.now.Add(d) }) }

func (c *cloud) issue(life time.Duration) string {
	c.issued++
	token := fmt.Sprint("secret-", c.issued)
	c.tokens[token] = c.now.Add(life)
	return token
}

func (c *cloud) wantIssued(t *testing.T, want int) {
	t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.issued != want {
		t.Errorf("%d tokens were issued, want %d", c.issued, want)
	}
}

// clientAllowing returns a client on the cloud's clock, for which every name is at the cloud's local address.
func (c *cloud) clientAllowing(names ...string) *Client {
	client := c.client(names)
	dial := client.remote.DialContext
	client.remote.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return dial(ctx, network, c.Listener.Addr().String())
	}
	client.passwords.now = func() (now time.Time) {
		c.change(func() { now = c.now })
		return now
	}
	return client
}

// reader returns a check that one long-lived repository still serves a range, as for an overlaybd image.
func reader(t *testing.T, c *Client, ref string, login hostrpc.RegistryLogin) func() {
	r := NewRepository(ref, func(context.Context) (hostrpc.RegistryLogin, *Client, error) { return login, c, nil })
	return func() {
		t.Helper()
		p := make([]byte, 100)
		if err := r.ReadAt(t.Context(), hostrpc.ImageLayer{Digest: layer.DiffID, Bytes: int64(len(layer.Blob))}, p, 0); err != nil || !bytes.HasPrefix(layer.Blob, p) {
			t.Errorf("a range gives %v", err)
		}
	}
}

// signedBy checks a request's Signature Version 4 without the library that made it.
func signedBy(r *http.Request, key hostrpc.RegistryLogin) bool {
	_, rest, _ := strings.Cut(r.Header.Get("Authorization"), "SignedHeaders=")
	names, _, _ := strings.Cut(rest, ",")
	canonical := r.Method + "\n/\n\n"
	r.Header.Set("Host", r.Host)
	for name := range strings.SplitSeq(names, ";") {
		canonical += name + ":" + r.Header.Get(name) + "\n"
	}
	canonical += fmt.Sprintf("\n%s\n%x", names, sha256.Sum256(ensure.Value(io.ReadAll(r.Body))))
	date := r.Header.Get("X-Amz-Date")
	scope := fmt.Sprintf("%.8s/eu-west-1/ecr/aws4_request", date)
	signature := []byte("AWS4" + key.Password)
	for _, part := range append(strings.Split(scope, "/"), fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", date, scope, sha256.Sum256([]byte(canonical)))) {
		mac := hmac.New(sha256.New, signature)
		mac.Write([]byte(part))
		signature = mac.Sum(nil)
	}
	return r.Header.Get("Authorization") == fmt.Sprintf("AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%x", key.Username, scope, names, signature)
}

func startECR(t *testing.T) *cloud {
	return startCloud(t, func(c *cloud, w http.ResponseWriter, r *http.Request) bool {
		switch user, password, _ := r.BasicAuth(); {
		case r.Host != ecrHost && r.Host != ecrAPI || password == accessKey.Password:
			t.Errorf("%s%s was asked with %q", r.Host, r.URL, password)
		case r.Host == ecrHost && user == "AWS" && c.tokens[password].After(c.now):
			return false
		case r.Host == ecrHost:
			w.Header().Set("WWW-Authenticate", `Basic realm="https://`+ecrHost+`/",service="ecr.amazonaws.com"`)
			w.WriteHeader(http.StatusUnauthorized)
		case c.issuer != nil:
			c.issuer(w, r)
		case !signedBy(r, accessKey) || r.Header.Get("X-Amz-Target") != "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken":
			http.Error(w, `{"__type":"InvalidSignatureException","message":"secret"}`, http.StatusBadRequest)
		default:
			token := c.issue(12 * time.Hour)
			data := map[string]any{"authorizationToken": []byte("AWS:" + token), "expiresAt": float64(c.tokens[token].UnixMilli()) / 1000}
			_ = json.NewEncoder(w).Encode(map[string]any{"authorizationData": []any{data}})
		}
		return true
	})
}

func TestECRsPasswordsRenewThemselves(t *testing.T) {
	const ref = ecrHost + "/app:1"
	ecr := startECR(t)
	c := ecr.clientAllowing(ecrHost, ecrAPI)
	var pulls sync.WaitGroup
	for range 4 {
		pulls.Go(func() { wantPull(t, c, ref, accessKey, nil) })
	}
	pulls.Wait()
	read := reader(t, c, ref, accessKey)
	read()
	ecr.wantIssued(t, 1)

	ecr.advance(13 * time.Hour)
	read()
	wantPull(t, c, ref, accessKey, nil)
	ecr.wantIssued(t, 2)
	if _, err := pull(t, c, ref, hostrpc.RegistryLogin{Username: "AWS", Password: "secret-1"}); !errors.Is(err, ErrLogin) || !strings.Contains(err.Error(), "expire after 12 hours") {
		t.Errorf("a password that has expired gives %v", err)
	}

	// While the API is down, the password serves until it expires.
	ecr.change(func() {
		ecr.issuer = func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "secret", http.StatusServiceUnavailable) }
	})
	ecr.advance(7 * time.Hour)
	wantPull(t, c, ref, accessKey, nil)
	ecr.advance(6 * time.Hour)
	wantPull(t, c, ref, accessKey, ErrUnavailable)
	ecr.change(func() { ecr.issuer = nil })
	read()

	// A password that was revoked is not used again.
	ecr.change(func() { clear(ecr.tokens) })
	wantPull(t, c, ref, accessKey, ErrLogin)
	wantPull(t, c, ref, accessKey, nil)
}

func TestECRServesOnlyWhoeverHasTheKey(t *testing.T) {
	const ref = ecrHost + "/app:1"
	t.Setenv("AWS_ACCESS_KEY_ID", accessKey.Username)
	t.Setenv("AWS_SECRET_ACCESS_KEY", accessKey.Password)
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	ecr := startECR(t)
	c := ecr.clientAllowing(ecrHost, ecrAPI, "elsewhere.test")
	wantPull(t, c, ref, accessKey, nil)
	wantPull(t, c, ref, hostrpc.RegistryLogin{}, ErrLogin)
	if _, err := pull(t, c, ref, hostrpc.RegistryLogin{Username: accessKey.Username, Password: "a guess"}); !errors.Is(err, ErrLogin) || !strings.Contains(err.Error(), "secret is wrong") {
		t.Errorf("the key's ID with another secret gives %v", err)
	}
	wantPull(t, ecr.clientAllowing(ecrHost), ref, accessKey, ErrAddress)
	ecr.wantIssued(t, 1)

	// A key that is refused stops working at once, and a redirect is not followed.
	ecr.advance(7 * time.Hour)
	ecr.change(func() {
		ecr.issuer = func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, `{"__type":"com.amazon#AccessDeniedException"}`, http.StatusBadRequest)
		}
	})
	wantPull(t, c, ref, accessKey, ErrLogin)
	ecr.change(func() {
		ecr.issuer = http.RedirectHandler("https://elsewhere.test/", http.StatusTemporaryRedirect).ServeHTTP
	})
	wantPull(t, c, ref, accessKey, ErrUnavailable)
}

func TestArtifactRegistrysTokensRenewThemselves(t *testing.T) {
	const ref = googleHost + "/app:1"
	keyFile := hostrpc.RegistryLogin{Username: "_json_key", Password: "{\n  \"private_key\": \"secret\",\n  \"token_uri\": \"https://elsewhere.test/\"\n}"}
	google := startCloud(t, func(c *cloud, w http.ResponseWriter, r *http.Request) bool {
		switch user, password, _ := r.BasicAuth(); {
		case r.Host != googleHost:
			t.Errorf("%s was asked", r.Host)
		case r.URL.Path == "/v2/token" && user == keyFile.Username && password == keyFile.Password:
			fmt.Fprintf(w, `{"token":%q,"expires_in":3600}`, c.issue(time.Hour))
		case !c.tokens[strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")].After(c.now):
			w.Header().Set("WWW-Authenticate", `Bearer realm="https://`+googleHost+`/v2/token"`)
			w.WriteHeader(http.StatusUnauthorized)
		case isLayer(r) && r.Header.Get("Range") == "": // the download is cut after its token has expired
			c.now = c.now.Add(2 * time.Hour)
			w.Header().Set("Content-Length", fmt.Sprint(len(layer.Blob)))
			_, _ = w.Write(layer.Blob[:20000])
		default:
			return false
		}
		return true
	})
	c := google.clientAllowing(googleHost, "elsewhere.test")
	read := reader(t, c, ref, keyFile)
	read()
	wantPull(t, c, ref, keyFile, nil)
	read()
	if _, err := pull(t, c, ref, hostrpc.RegistryLogin{Username: "oauth2accesstoken", Password: "old"}); !errors.Is(err, ErrLogin) || !strings.Contains(err.Error(), "_json_key") {
		t.Errorf("an access token that has expired gives %v", err)
	}
}

func TestAHelperServesOnlyTheTeamAndTheRegistryOfItsGrant(t *testing.T) {
	registry := startCloud(t, func(c *cloud, w http.ResponseWriter, r *http.Request) bool {
		if _, password, _ := r.BasicAuth(); c.tokens[password].After(c.now) {
			return false
		}
		w.WriteHeader(http.StatusUnauthorized)
		return true
	})
	program := filepath.Join(t.TempDir(), "helper")
	ensure.NoError(t, os.WriteFile(program, []byte("#!/bin/sh\necho $1 $(cat) >>\"$0.log\"\ncat \"$0.answer\"\n"), 0o700))
	answer := func(text string) { ensure.NoError(t, os.WriteFile(program+".answer", []byte(text), 0o600)) }
	renew := func() {
		registry.advance(2 * time.Hour)
		registry.change(func() { answer(fmt.Sprintf(`{"Username":"host","Secret":%q}`, registry.issue(time.Hour))) })
	}
	c := registry.clientAllowing("*.test").WithHelpers([]Helper{ensure.Value(ParseHelper("a@one.test=" + program)), ensure.Value(ParseHelper("*@all.test=" + program))})
	want := func(team, host string, own hostrpc.RegistryLogin, want error) {
		t.Helper()
		_, err := c.Resolve(t.Context(), hostrpc.ImageSource{Ref: host + "/app:1", Team: team, Login: own})
		if !errors.Is(err, want) || err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("team %q at %s gets %v, want %v", team, host, err, want)
		}
		// The storage server gets the same login.
		relayed, _ := c.LoginFor(t.Context(), hostrpc.LoginRef{Team: team, Registry: host}, own)
		if (relayed.Username == "host") != (want == nil) {
			t.Errorf("team %q at %s is relayed the login of %q", team, host, relayed.Username)
		}
	}
	var none hostrpc.RegistryLogin
	renew()
	want("a", "one.test", none, nil)
	want("b", "one.test", none, ErrLogin)
	want("", "one.test", none, ErrLogin)
	want("a", "two.test", none, ErrLogin)
	want("a", "one.test", login, ErrLogin)
	want("b", "all.test", none, nil)
	renew()
	want("a", "one.test", none, nil)
	if got := string(ensure.Value(os.ReadFile(program + ".log"))); got != "get one.test\nget all.test\nget one.test\n" {
		t.Errorf("the helper was asked:\n%s", got)
	}
	renew()
	answer("secret, but no JSON")
	want("a", "one.test", none, ErrUnavailable)

	for _, bad := range []string{"one.test=" + program, "@one.test=" + program, "a@one.test", "a@one.test/path=" + program, "a@one.test=" + program + ".absent"} {
		if _, err := ParseHelper(bad); err == nil {
			t.Errorf("%s is accepted", bad)
		}
	}
}
