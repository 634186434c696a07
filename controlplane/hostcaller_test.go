package controlplane_test

import (
	"bytes"
	"errors"
	"net/http"
	"net/http/httptrace"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

// hidesCertificate asks proxies to drop the header in which a node passes the caller's certificate on.
type hidesCertificate struct{ http.RoundTripper }

func (h hidesCertificate) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Connection", "Warren-Caller-Certificate")
	return h.RoundTripper.RoundTrip(r)
}

func TestAnUnconfirmedRestoreAdmitsNoHostForGood(t *testing.T) {
	testsize.OnlyFull(t, "it waits for a node to join, and for an election")
	old := startCluster(t)
	backup := old.backup()
	old.stop()
	n := newNodes(t, old.store)
	seed := n.newMember()
	must(controlplane.RestoreWith(seed.cfg.DataDir, bytes.NewReader(backup), controlplane.RestoreOptions{KeyFile: keyFileOf(old.dir)}))
	n.found(seed)
	second := n.addNode()
	n.join(simhost.Config{}) // it writes the confirmation into the store

	stranger, silent := admittedBy(t, authorityIn(backup)), must(pki.Enroll(n.ctx, pki.Host, t.TempDir(), n.anyAddress(), n.secret("join.token")))
	for _, m := range n.all {
		for id, want := range map[*pki.Identity]bool{stranger: false, silent: true} {
			check(t, id.RenewAt(n.ctx, as(id, m), t.TempDir()))
			if id.Endorsed() != want {
				t.Fatalf("after a renewal at node %s, a host without a record is endorsed: %v", m.id, !want)
			}
		}
	}
	must(n.ConfirmRestore(n.ctx))

	// After a restart the first node has only the restore's snapshot, until there is a leader.
	n.crash(second)
	n.crash(seed)
	n.startNode(seed)
	caller, sent, result := as(stranger, seed), make(chan struct{}), make(chan error, 1)
	caller.HTTP.Transport = hidesCertificate{caller.HTTP.Transport}
	wrote := sync.OnceFunc(func() { close(sent) })
	ctx := httptrace.WithClientTrace(n.ctx, &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) { wrote() }})
	go func() {
		defer wrote()
		result <- errOf(hostrpc.ListNodes.Call(ctx, caller, rpc.Empty{}))
	}()
	<-sent
	n.startNode(second)
	if err := <-result; !errors.Is(err, rpc.Conflict) && !errors.Is(err, rpc.Unavailable) { // the election may be slow
		t.Errorf("the call that waited for a leader gave %v", err)
	}
}

func TestARestoreThatMakesAKeyReplacesTheTokenFile(t *testing.T) {
	c := startCluster(t)
	must(c.CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: "hush"}))
	token := must(c.CreateJoinToken(c.ctx, client.JoinTokenRequest{Role: "host", TTLSeconds: 24 * 60 * 60})).Token // names the endorser
	backup := c.backup()
	c.stop()
	c.dir = t.TempDir()
	check(t, os.WriteFile(filepath.Join(c.dir, "join.token"), []byte(token), 0o600))
	must(controlplane.RestoreWith(c.dir, bytes.NewReader(backup), controlplane.RestoreOptions{WithoutSecrets: true}))
	c.start()
	check(t, c.enroll(c.secret("join.token")))
}
