package pki_test

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/ensure"
)

func serve(t *testing.T, config *tls.Config, h http.Handler) string {
	s := httptest.NewUnstartedServer(h)
	s.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	s.TLS = config
	s.StartTLS()
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}

func serveJoin(t *testing.T, a *pki.Authority, as pki.Role, token string) string {
	mux := http.NewServeMux()
	pki.Join.Handle(mux, func(_ context.Context, req pki.JoinRequest) (pki.JoinReply, error) {
		if req.Token != token {
			return pki.JoinReply{}, rpc.Errorf(rpc.Denied, "wrong token")
		}
		_, reply, err := a.Admit(req)
		return reply, err
	})
	return serve(t, ensure.Value(a.Issue(as, "n1")).ClusterTLS(), mux)
}

func TestHostJoinsOnceAndKeepsItsIdentity(t *testing.T) {
	a := ensure.Value(pki.NewAuthority("c1"))
	token, dir := a.NewToken(), t.TempDir()
	first := ensure.Value(pki.Enroll(t.Context(), pki.Host, dir, serveJoin(t, a, pki.Node, token), token+"\n"))
	again := ensure.Value(pki.Enroll(t.Context(), pki.Host, dir, "", ""))
	if first.Name == "" || again.Name != first.Name || again.ClusterID != "c1" {
		t.Errorf("joined as %q, came back as %q of %q", first.Name, again.Name, again.ClusterID)
	}
	if mode := ensure.Value(os.Stat(filepath.Join(dir, "identity.json"))).Mode(); mode != 0o600 {
		t.Errorf("the key's file has mode %v", mode)
	}
	other := ensure.Value(pki.NewAuthority("c2")).NewToken()
	if _, err := pki.Enroll(t.Context(), pki.Host, dir, "", other); !errors.Is(err, rpc.Denied) {
		t.Errorf("with another cluster's token: %v", err)
	}
}

func TestWrongTokensAreDenied(t *testing.T) {
	a := ensure.Value(pki.NewAuthority("c1"))
	server := serveJoin(t, a, pki.Node, a.NewToken())
	for name, token := range map[string]string{
		"none":            "",
		"malformed":       "secret",
		"wrong secret":    a.NewToken(),
		"another cluster": ensure.Value(pki.NewAuthority("c2")).NewToken(),
	} {
		if _, err := pki.Enroll(t.Context(), pki.Host, t.TempDir(), server, token); !errors.Is(err, rpc.Denied) {
			t.Errorf("%s: got %v, want Denied", name, err)
		}
	}
}

func TestHostDoesNotJoinThroughAnotherHost(t *testing.T) {
	a := ensure.Value(pki.NewAuthority("c1"))
	token := a.NewToken()
	if _, err := pki.Enroll(t.Context(), pki.Host, t.TempDir(), serveJoin(t, a, pki.Host, token), token); err == nil {
		t.Error("joined through a server with a host's certificate")
	}
}

func TestOnlyTheIntendedMembersConnect(t *testing.T) {
	a, stranger := ensure.Value(pki.NewAuthority("c1")), ensure.Value(pki.NewAuthority("c2"))
	node, h1, h2 := ensure.Value(a.Issue(pki.Node, "n1")), ensure.Value(a.Issue(pki.Host, "h1")), ensure.Value(a.Issue(pki.Host, "h2"))
	address := serve(t, h1.ServerTLS(), http.NotFoundHandler())
	for name, c := range map[string]struct {
		config *tls.Config
		want   bool
	}{
		"node":                      {node.HostTLS("h1"), true},
		"node that wants h2":        {node.HostTLS("h2"), false},
		"node that wants a node":    {node.ClientTLS(), false},
		"another host":              {h2.HostTLS("h1"), false},
		"node of a foreign cluster": {ensure.Value(stranger.Issue(pki.Node, "n1")).HostTLS("h1"), false},
	} {
		client := http.Client{Transport: &http.Transport{TLSClientConfig: c.config, DisableKeepAlives: true}}
		res, err := client.Do(ensure.Value(http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+address, nil)))
		if err == nil {
			res.Body.Close()
		}
		if (err == nil) != c.want {
			t.Errorf("%s: error %v, want success %v", name, err, c.want)
		}
	}
}
