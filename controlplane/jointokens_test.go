package controlplane_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

func (c *cluster) enroll(token string) error {
	return errOf(pki.Enroll(c.ctx, pki.Host, c.t.TempDir(), c.clusterAddress(), token))
}

// listedToken returns the list's entry for a token, or the zero value.
func (c *cluster) listedToken(token string) client.JoinToken {
	listed := must(c.JoinTokens(c.ctx))
	if i := slices.IndexFunc(listed, func(t client.JoinToken) bool { return t.ID == pki.TokenID(token) }); i >= 0 {
		return listed[i]
	}
	return client.JoinToken{}
}

func TestJoinTokensAreListedAndRevoked(t *testing.T) {
	c := startCluster(t)
	first, made := c.secret("join.token"), must(c.CreateJoinToken(c.ctx, client.JoinTokenRequest{Role: "host"}))
	if got := c.listedToken(first); got.Role != "host" || got.Token != "" || got.ExpiresAt.Sub(got.CreatedAt) != 24*time.Hour {
		t.Errorf("join.token is listed as %+v", got)
	}
	for _, token := range []string{made.Token, first} {
		id := c.listedToken(token).ID
		check(t, c.enroll(token))
		check(t, c.RevokeJoinToken(c.ctx, id))
		wantError(t, c.enroll(token), rpc.Denied, "revoked")
		wantError(t, c.RevokeJoinToken(c.ctx, id), client.ErrNotFound, id)
	}
	eventually(t, "the node replaces join.token", func() bool { return c.secret("join.token") != first })
	check(t, c.enroll(c.secret("join.token")))
	if listed := must(c.JoinTokens(c.ctx)); len(listed) != 1 {
		t.Errorf("the tokens are %+v", listed)
	}

	c.restart()
	wantError(t, c.enroll(first), rpc.Denied, "revoked")
	c.create("base") // on the host that joined with it
}

func TestTheFirstNodeRenewsItsTokenFileAsAFollower(t *testing.T) {
	n := startNodes(t, 3)
	founder := n.all[0]
	eventually(t, "another node leads", func() bool {
		if n.leader() != founder {
			return true
		}
		n.stopNode(founder)
		n.startNode(founder)
		return false
	})
	brief := must(n.CreateJoinToken(n.ctx, client.JoinTokenRequest{Role: "host", TTLSeconds: 11 * 3600}))
	check(t, os.WriteFile(filepath.Join(founder.cfg.DataDir, "join.token"), []byte(brief.Token), 0o600))
	eventually(t, "a token with under half a day left is replaced", func() bool { return n.secret("join.token") != brief.Token })
	for _, token := range []string{brief.Token, n.secret("join.token")} {
		must(pki.Enroll(n.ctx, pki.Host, t.TempDir(), n.anyAddress(), token))
	}
}

func TestATokenThatWasStoredWithoutAnExpiryGetsOne(t *testing.T) {
	c := startBare(t)
	// The first release kept such a token's hash in the cluster's record.
	endless := c.secret("join.token") + "00"
	var backup, edited bytes.Buffer
	must(c.CreateBackup(c.ctx, &backup))
	text := string(must(io.ReadAll(must(gzip.NewReader(&backup)))))
	packed := gzip.NewWriter(&edited)
	must(io.WriteString(packed, strings.Replace(text, `"authority_key":`, `"join_token_hashes":["`+ids.Hash(endless)+`"],"authority_key":`, 1)))
	check(t, packed.Close())
	c.stop()
	c.dir = filepath.Join(c.dir, "restored")
	must(controlplane.Restore(c.dir, &edited))
	c.start()

	check(t, c.enroll(endless))
	listed := c.listedToken(endless)
	if left := time.Until(listed.ExpiresAt); left < 6*24*time.Hour || left > 7*24*time.Hour {
		t.Errorf("it is listed as %+v, want a week left", listed)
	}
	c.restart()
	if again := c.listedToken(endless); again != listed {
		t.Errorf("a restart changed it to %+v", again)
	}
	check(t, c.RevokeJoinToken(c.ctx, listed.ID))
	must(c.CreateJoinToken(c.ctx, client.JoinTokenRequest{Role: "host"})) // which drops its record
	c.restart()
	wantError(t, c.enroll(endless), rpc.Denied, "revoked")
}
