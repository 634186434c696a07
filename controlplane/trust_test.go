package controlplane_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/simhost"
)

func stateIn(backup []byte) state.View {
	var text bytes.Buffer
	must(text.ReadFrom(must(gzip.NewReader(bytes.NewReader(backup)))))
	must(text.ReadString('\n')) // the header
	store := state.NewStore()
	must(0, store.Restore(&text))
	return store.View()
}

func authorityIn(backup []byte) *pki.Authority {
	cluster, _ := stateIn(backup).Cluster()
	return must(pki.ParseAuthority(cluster.AuthorityCert, cluster.AuthorityKey))
}

// admittedBy returns a host whose name follows from its key, and that only the authority has admitted.
func admittedBy(t *testing.T, a *pki.Authority) *pki.Identity {
	return must(pki.Enroll(t.Context(), pki.Host, t.TempDir(), serveJoinAs(t, a), a.NewToken()))
}

// serveJoinAs admits anyone, as a node that has only the authority.
func serveJoinAs(t *testing.T, a *pki.Authority) (address string) {
	mux := http.NewServeMux()
	pki.Join.Handle(mux, func(_ context.Context, req pki.JoinRequest) (pki.JoinReply, error) {
		_, reply, err := a.Admit(req)
		return reply, err
	})
	s := httptest.NewUnstartedServer(mux)
	s.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	s.Listener = tls.NewListener(s.Listener, must(a.Issue(pki.Node, "n1")).ClusterTLS())
	s.Start()
	t.Cleanup(s.Close)
	return s.Listener.Addr().String()
}

func TestABackupAloneMakesNoMember(t *testing.T) {
	n := startNodes(t, 2)
	backup := n.backup() // from before the first secret
	must(n.CreateSecret(n.ctx, client.SecretSpec{Name: "key", Value: "hush"}))
	authority, view := authorityIn(backup), stateIn(backup)
	key, _ := view.Secrets().Key()
	node, namesake, stranger := must(authority.Issue(pki.Node, n.all[0].id)), must(authority.Issue(pki.Host, n.host.ID())), admittedBy(t, authority)
	wantRefused := func(m *member) {
		t.Helper()
		wantError(t, errOf(readKey.Call(n.ctx, as(node, m), key.ID)), rpc.Denied, "endorsement")
		wantError(t, errOf(hostrpc.ListNodes.Call(n.ctx, as(namesake, m), rpc.Empty{})), rpc.Denied, "endorsement")
		wantError(t, errOf(hostrpc.ListNodes.Call(n.ctx, as(stranger, m), rpc.Empty{})), nil, "no record of host")

		config := node.ClientTLS()
		config.NextProtos = []string{consensus.Protocol}
		c := must((&tls.Dialer{Config: config}).DialContext(n.ctx, "tcp", m.cfg.ClusterListen))
		defer c.Close()
		check(t, c.SetReadDeadline(time.Now().Add(time.Minute)))
		if _, err := c.Read(make([]byte, 1)); os.IsTimeout(err) {
			t.Errorf("node %s lets the certificate speak Raft", m.id)
		}
	}
	for _, m := range n.all {
		wantRefused(m)
	}

	// A token is not shown to a server that has only the authority.
	for _, token := range []string{n.nodeToken(), must(n.CreateJoinToken(n.ctx, client.JoinTokenRequest{Role: "host"})).Token} {
		wantError(t, errOf(pki.Enroll(n.ctx, pki.Host, t.TempDir(), serveJoinAs(t, authority), token)), nil, "no endorsement")
	}

	// Nor does the authority's key sign the URL of an upload.
	cluster, _ := view.Cluster()
	for k := range view.Teams().Keys(state.DefaultTeam) {
		name, expires := fmt.Sprintf("%064d", 0), fmt.Sprint(time.Now().Add(time.Hour).Unix())
		mac := hmac.New(sha256.New, cluster.AuthorityKey)
		fmt.Fprintf(mac, "upload %q %q %q", k.ID, name, expires)
		n.want(http.StatusForbidden, http.MethodPut, fmt.Sprintf("/templates/uploads/%s?key=%s&expires=%s&token=%x", name, k.ID, expires, mac.Sum(nil)), "")
	}

	// A token gives a host that has no endorsement one, under the same name.
	check(t, stranger.Rejoin(n.ctx, n.anyAddress(), n.secret("join.token"), t.TempDir()))
	if list := must(hostrpc.ListNodes.Call(n.ctx, as(stranger, n.all[1]), rpc.Empty{})); list.Trust == nil || !list.HasSecrets {
		t.Errorf("hosts are told %+v", list)
	}
	stranger = admittedBy(t, authority)

	// A node that has restarted has no leader, and so an empty replica.
	for _, m := range n.all {
		n.crash(m)
	}
	for _, m := range n.all {
		n.startNode(m)
		wantRefused(m)
		n.crash(m)
	}
}

func TestWhichRestoredNodesAndOldHostsAcceptEachOther(t *testing.T) {
	c := startCluster(t)
	backup, key, token := c.backup(), keyFileOf(c.dir), c.secret("join.token")
	late, dir := c.join(simhost.Config{}), t.TempDir()
	careful := must(pki.Enroll(c.ctx, pki.Host, dir, c.clusterAddress(), token))
	list := func(id *pki.Identity) (hostrpc.NodeList, error) {
		return hostrpc.ListNodes.Call(c.ctx, as(id, &member{cfg: controlplane.Config{ClusterListen: c.clusterAddress()}}), rpc.Empty{})
	}
	check(t, careful.Require(must(list(careful)).Trust, dir)) // as hostd does once there are secrets
	restore := func(backup []byte, opts controlplane.RestoreOptions) {
		c.stop()
		c.dir = t.TempDir()
		must(controlplane.RestoreWith(c.dir, bytes.NewReader(backup), opts))
		c.start()
	}

	// Without secrets, the backup alone is enough, also for a host that it does not know and for an old token.
	restore(backup, controlplane.RestoreOptions{})
	c.awaitReady(c.host)
	c.awaitReady(late)
	check(t, c.enroll(token))
	wantError(t, errOf(list(must(pki.Load(dir)))), nil, "trust.json")
	must(c.ConfirmRestore(c.ctx))
	wantError(t, errOf(list(admittedBy(t, authorityIn(backup)))), rpc.Conflict, "--join-token-file")

	restore(backup, controlplane.RestoreOptions{KeyFile: key})
	must(list(careful))

	// A backup of the first release names no key, and takes the one that it is given.
	var old bytes.Buffer
	packed, store := gzip.NewWriter(&old), state.NewStore()
	var text bytes.Buffer
	check(t, stateIn(backup).Save(&text), store.Restore(&text), store.Apply(state.ForgetSecretsKey{}))
	must(fmt.Fprintf(packed, `{"format":"warren-backup","version":1,"created_at":%q}`+"\n", time.Now().Format(time.RFC3339)))
	check(t, store.View().Save(packed), packed.Close())
	restore(old.Bytes(), controlplane.RestoreOptions{KeyFile: key})
	must(list(careful))
}
