package controlplane_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

// as returns a client of a node's cluster listener that has the identity.
func as(id *pki.Identity, m *member) rpc.Client {
	return rpc.Client{HTTP: &http.Client{Transport: &http.Transport{TLSClientConfig: id.ClientTLS(), DisableKeepAlives: true}}, Base: "https://" + m.cfg.ClusterListen}
}

func TestOnlyATokenForNodesAdmitsANode(t *testing.T) {
	n := startNodes(t, 1)
	brief := must(n.CreateJoinToken(n.ctx, client.JoinTokenRequest{Role: "node", TTLSeconds: 1}))
	eventually(t, "the token has expired", func() bool { return time.Now().After(brief.ExpiresAt) })
	for token, want := range map[string]string{
		"":                     "no join token",
		"secret":               "malformed",
		n.nodeToken() + "0":    "not valid",
		brief.Token:            "expired",
		n.secret("join.token"): "hosts only",
	} {
		wantError(t, controlplane.Run(n.ctx, n.joiner(token).cfg), rpc.Denied, want)
	}
	wantError(t, errOf(pki.Enroll(n.ctx, pki.Host, t.TempDir(), n.anyAddress(), n.nodeToken())), rpc.Denied, "nodes only")
	wantError(t, errOf(n.CreateJoinToken(n.ctx, client.JoinTokenRequest{Role: "guest"})), client.ErrInvalid, "guest")

	nowhere := n.joiner(n.nodeToken())
	nowhere.cfg.ClusterAdvertise = "0.0.0.0:8001"
	wantError(t, controlplane.Run(n.ctx, nowhere.cfg), rpc.Invalid, "--cluster-advertise")
	wantError(t, n.RemoveNode(n.ctx, n.all[0].id), client.ErrConflict, "last")
	wantError(t, n.RemoveNode(n.ctx, "nosuch"), client.ErrNotFound, "nosuch")
	if listed := must(n.Nodes(n.ctx)); len(listed) != 1 {
		t.Errorf("the nodes are %+v", listed)
	}
}

func TestNodesMoveLeaveAndAreReplaced(t *testing.T) {
	n := startNodes(t, 3)
	sb := n.create("base")
	n.write(sb, "kept")
	leader, followers := n.leader(), n.followers()
	mover, dead := followers[0], followers[1]

	n.stopNode(mover)
	astray := mover.cfg
	astray.ClusterAdvertise = "0.0.0.0:8001"
	wantError(t, controlplane.Run(n.ctx, astray), rpc.Invalid, "--cluster-advertise")
	n.listenOn(mover, strings.Split(mover.cfg.ClusterListen, ":")[0]+":0")
	n.startNode(mover)
	n.awaitVoter(mover)

	// A new node at a dead one's address waits for its removal, and cannot speak for it meanwhile.
	n.crash(dead)
	heir := n.joiner(n.nodeToken())
	n.listenOn(heir, dead.cfg.ClusterListen)
	n.startNode(heir)
	wantError(t, n.RemoveNode(n.ctx, mover.id), client.ErrConflict, "no majority")
	check(t, n.RemoveNode(n.ctx, dead.id))
	n.awaitVoter(heir)
	n.listenOn(dead, strings.Split(mover.cfg.ClusterListen, ":")[0]+":0")
	n.heal(dead)
	wantError(t, controlplane.Run(n.ctx, dead.cfg), rpc.Denied, "removed")

	check(t, n.via(leader).RemoveNode(n.ctx, leader.id))
	wantError(t, <-leader.exited, rpc.Denied, "removed")
	n.stopNode(leader)
	n.leader()
	n.via(heir).wantGuest(sb, "kept", "kept")
	if listed := must(n.via(heir).Nodes(n.ctx)); len(listed) != 2 || listed[0].ID != mover.id || listed[1].ID != heir.id {
		t.Errorf("the nodes are %+v", listed)
	}
	if _, err := os.Stat(filepath.Join(n.leader().cfg.DataDir, "admin.key")); err == nil {
		t.Error("a node that joined made a key of its own")
	}
	host := must(pki.Enroll(n.ctx, pki.Host, t.TempDir(), n.anyAddress(), n.secret("join.token")))
	if list := must(hostrpc.ListNodes.Call(n.ctx, as(host, heir), rpc.Empty{})); len(list.Addresses) != 2 || len(list.Removed) != 2 {
		t.Errorf("hosts are told %+v", list)
	}
}

func TestCertificatesAreRenewedEvenAfterTheyExpire(t *testing.T) {
	t.Parallel()
	n := newNodes(t, nil)
	n.found(n.newMember())
	second := n.addNode()
	expiry := func(m *member) time.Time { return must(pki.Load(filepath.Join(m.cfg.DataDir, "raft"))).Expiry() }
	for _, m := range n.all {
		n.stopNode(m)
		m.cfg.CertLifetime = 4 * time.Second
		n.startNode(m)
		eventually(t, "the shorter lifetime applies", func() bool { return time.Until(expiry(m)) < time.Minute })
	}
	first := expiry(second)
	eventually(t, "a running node renews its certificate", func() bool { return expiry(second).After(first) })

	dir, token := t.TempDir(), n.secret("join.token")
	var host *pki.Identity
	eventually(t, "a host renews its certificate", func() bool {
		id, err := pki.Enroll(n.ctx, pki.Host, dir, n.anyAddress(), token)
		if err != nil {
			return false
		}
		if host, first = id, id.Expiry(); time.Now().After(first) {
			_ = id.Rejoin(n.ctx, n.anyAddress(), token, dir) // the machine is that slow
			return false
		}
		return id.RenewAt(n.ctx, as(id, second), dir) == nil && must(pki.Load(dir)).Expiry().After(first)
	})

	for _, m := range n.all {
		n.crash(m)
	}
	eventually(t, "every certificate has expired", func() bool {
		now := time.Now().Add(-time.Second)
		return now.After(expiry(n.all[0])) && now.After(expiry(second)) && now.After(host.Expiry())
	})
	for _, m := range n.all {
		m.cfg.CertLifetime = time.Hour
		n.startNode(m)
	}
	n.leader()
	wantError(t, errOf(hostrpc.ListNodes.Call(n.ctx, as(host, second), rpc.Empty{})), nil, "")
	wantError(t, host.Rejoin(n.ctx, n.anyAddress(), "", dir), rpc.Denied, "expired")
	check(t, host.Rejoin(n.ctx, n.anyAddress(), token, dir))
	must(hostrpc.ListNodes.Call(n.ctx, as(host, second), rpc.Empty{}))
	if again := must(pki.Load(dir)); again.Name != host.Name {
		t.Errorf("host %s came back as %s", host.Name, again.Name)
	}
}
