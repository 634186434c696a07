package controlplane_test

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

// startReleased runs a node as a process of an earlier release, and returns once it serves.
func (n *nodes) startReleased(bin string, m *member) {
	args := []string{"server", "--data-dir", m.cfg.DataDir, "--listen", m.cfg.Listen, "--cluster-listen", m.cfg.ClusterListen}
	if m.cfg.Join != nil {
		args = append(args, "--join", m.cfg.Join[0], "--join-token-file", m.cfg.JoinTokenFile)
	}
	cmd := exec.Command(filepath.Join(bin, "warren"), args...)
	cmd.Stderr = n.t.Output()
	check(n.t, cmd.Start())
	m.stop = func() { _, _ = cmd.Process.Signal(syscall.SIGTERM), cmd.Wait() }
	var at struct{ API, Cluster, Node string }
	eventually(n.t, "the released node writes its addresses", func() bool {
		data, err := os.ReadFile(filepath.Join(m.cfg.DataDir, "addresses.json"))
		return err == nil && json.Unmarshal(data, &at) == nil
	})
	n.mu.Lock()
	defer n.mu.Unlock()
	m.id, m.endpoint, m.cfg.Listen, m.cfg.ClusterListen = at.Node, at.API, strings.TrimPrefix(at.API, "http://"), at.Cluster
}

func TestARollingUpgradeEncryptsLoginsAndErasesTheirPlainText(t *testing.T) {
	testsize.OnlyFull(t, "it builds the first release, and waits for elections")
	bin := harness.ReleaseBin(t, harness.FirstRelease)
	t.Parallel()
	n := newNodes(t, &simhost.Store{})
	founder := n.newMember()
	n.startReleased(bin, founder)
	n.dir, n.endpoint = founder.cfg.DataDir, founder.endpoint
	n.key = n.secret("admin.key")
	n.useAll()

	// The leader has logins in its snapshot and its log, and one only in what it has since replaced.
	passwords := []string{"the-replaced-password", longLogin.Password, "the-deleted-password"}
	must(n.PutRegistry(n.ctx, "private.example", client.RegistryCredentials{Username: "u", Password: passwords[0]}))
	check(t, n.Compact(n.ctx))
	for range 2 {
		m := n.joiner(n.nodeToken())
		n.startReleased(bin, m)
		n.awaitVoter(m)
	}
	n.useAll()
	n.host = n.join(simhost.Config{ListsAll: true})
	must(n.PutRegistry(n.ctx, "private.example", longLogin))
	must(n.PutRegistry(n.ctx, "deleted.example", client.RegistryCredentials{Username: "u", Password: passwords[2]}))
	check(t, n.DeleteRegistry(n.ctx, "deleted.example"))
	plain := func(m *member) (files []string) {
		for _, password := range passwords {
			files = append(files, filesWith(m.cfg.DataDir, password)...)
		}
		return files
	}
	if files := plain(founder); len(files) < 4 {
		t.Fatalf("the release has passwords only in %q, so this test shows too little", files)
	}

	leader, followers := n.leader(), n.followers()
	for _, m := range followers {
		n.stopNode(m)
		n.startNode(m)
		n.awaitVoter(m)
		must(n.via(m).Registries(n.ctx))
	}
	// The last node stays down until the others have erased the entries that it would catch up from.
	n.stopNode(leader)
	settled := func(members ...*member) {
		for _, m := range members {
			eventually(t, "a node has the key and no plain text", func() bool {
				_, err := os.Stat(keyFileOf(m.cfg.DataDir))
				return err == nil && plain(m) == nil
			})
		}
	}
	settled(followers...)
	secret := client.SecretSpec{Name: "key", Value: "hush"}
	wantError(t, errOf(n.via(n.leader()).CreateSecret(n.ctx, secret)), client.ErrUnavailable, "every node runs this release")
	n.startNode(leader)
	settled(leader)

	// The members of the first release stay, and the authority's key makes no others.
	eventually(t, "the cluster takes a secret", func() bool { return errOf(n.CreateSecret(n.ctx, secret)) == nil })
	authority := authorityIn(n.backup())
	for _, m := range n.all {
		eventually(t, "a node refuses a namesake of the founder", func() bool {
			return errors.Is(errOf(readKey.Call(n.ctx, as(must(authority.Issue(pki.Node, founder.id)), m), "")), rpc.Denied)
		})
	}

	// Each node comes back from its rewritten files, and any of them can read the login.
	for _, m := range n.all {
		n.stopNode(m)
	}
	n.startNode(leader)
	n.startNode(followers[0])
	n.leader()
	n.awaitHealth()
	n.store.Publish("private.example/a:1", longLoginImage())
	n.create("private.example/a:1")
	if logins := must(n.Registries(n.ctx)); len(logins) != 1 || logins[0].Username != longLogin.Username {
		t.Errorf("the logins are %+v", logins)
	}
}
