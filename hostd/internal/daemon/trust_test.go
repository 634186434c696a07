package daemon

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/ensure"
)

func serveTLS(t *testing.T, config *tls.Config, h http.Handler) (address string) {
	s := httptest.NewUnstartedServer(h)
	s.Listener, s.Config.ErrorLog = tls.NewListener(s.Listener, config), slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	s.Start()
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}

func TestAHostWithSecretsObeysOnlyEndorsedNodes(t *testing.T) {
	authority := ensure.Value(pki.NewAuthority("c1"))
	unendorsed, early := ensure.Value(authority.Issue(pki.Node, "n1")), ensure.Value(authority.Issue(pki.Node, "n2"))
	authority.Endorser = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	node := ensure.Value(authority.Issue(pki.Node, "n1"))
	trust := &pki.Trust{Endorser: authority.Endorser.Public().(ed25519.PublicKey), NodeKeys: []string{early.KeyDigest()}}

	var hasSecrets, unknown atomic.Bool
	mux := http.NewServeMux()
	pki.Join.Handle(mux, func(_ context.Context, req pki.JoinRequest) (pki.JoinReply, error) {
		unknown.Store(false)
		_, reply, err := authority.Admit(req)
		return reply, err
	})
	hostrpc.ListNodes.Handle(mux, func(context.Context, rpc.Empty) (hostrpc.NodeList, error) {
		if unknown.Load() {
			return hostrpc.NodeList{}, rpc.Errorf(rpc.Conflict, "no record of the host")
		}
		return hostrpc.NodeList{Trust: trust, HasSecrets: hasSecrets.Load()}, nil
	})
	hostrpc.WatchSecrets.Handle(mux, func(context.Context, hostrpc.WantedSecrets) (hostrpc.SecretList, error) {
		return hostrpc.SecretList{}, nil
	})
	cfg := Config{DataDir: t.TempDir(), Server: serveTLS(t, node.ClusterTLS(), mux), Logger: slog.New(slog.DiscardHandler)}
	cfg.JoinTokenFile = filepath.Join(cfg.DataDir, "token")
	ensure.NoError(t, os.WriteFile(cfg.JoinTokenFile, []byte(authority.NewToken()), 0o600))

	l := ensure.Value(openLink(t.Context(), cfg))
	want := func(when string, obeysAny bool) {
		t.Helper()
		host := serveTLS(t, l.identity.ServerTLS(), l.onlyNodes(mux))
		for caller, want := range map[*pki.Identity]bool{node: true, early: true, unendorsed: obeysAny} {
			transport := &http.Transport{TLSClientConfig: caller.HostTLS(l.identity.Name), DisableKeepAlives: true}
			_, err := hostrpc.ListNodes.Call(t.Context(), rpc.Client{HTTP: &http.Client{Transport: transport}, Base: "https://" + host}, rpc.Empty{})
			if (err == nil) != want {
				t.Errorf("%s: the call of %s, endorsed: %v, gave %v", when, caller.Name, caller.Endorsed(), err)
			}
		}
	}
	refresh := func(secrets bool) {
		hasSecrets.Store(secrets)
		ensure.NoError(t, l.refresh(t.Context()))
	}
	refresh(false)
	want("without secrets", true)
	refresh(true)
	want("with secrets", false)
	l = ensure.Value(openLink(t.Context(), cfg))
	want("after a restart", false)
	l.trust.wantedAt = time.Time{}
	refresh(false)
	want("once the secrets are gone", true)
	ensure.Value(hostrpc.WatchSecrets.Call(t.Context(), l.client, hostrpc.WantedSecrets{}))
	want("once its proxy wants one", false)
	refresh(false)
	want("while its proxy wants one", false)

	// A host that the cluster does not know shows its token.
	unknown.Store(true)
	if l.refresh(t.Context()) == nil {
		t.Error("the refusal was not reported")
	}
	refresh(false)
}
