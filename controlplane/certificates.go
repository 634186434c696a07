package controlplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	// joinRest spaces a new node's tries to reach the cluster.
	joinRest = 500 * time.Millisecond

	authorityFile    = "authority.json"
	authorityVersion = 1
)

// storedAuthority is a copy of what the log holds. A replica is filled only once there is a leader,
// so without it nodes that were all down until their certificates expired could never elect one.
type storedAuthority struct {
	Version     int    `json:"version"`
	Certificate []byte `json:"certificate"`
	Key         []byte `json:"key"`
}

// loadOrJoin returns the node's identity, or nil for a node that gets one by leading a cluster of one.
func loadOrJoin(ctx context.Context, cfg Config) (*pki.Identity, error) {
	dir := raftDir(cfg.DataDir)
	id, err := pki.Load(dir)
	if isNew := errors.Is(err, fs.ErrNotExist); isNew && (len(cfg.Join) == 0 || consensus.Exists(dir)) {
		return nil, nil
	} else if err != nil && !isNew || len(cfg.Join) == 0 {
		return id, err
	}
	for try := 0; ; try++ {
		// The file is not needed after the first start.
		token, unread := pki.ReadToken(cfg.JoinTokenFile)
		id, err := pki.Enroll(ctx, pki.Node, dir, cfg.Join[try%len(cfg.Join)], token)
		switch {
		case err == nil:
			return id, nil
		case unread != nil:
			return nil, fmt.Errorf("read the join token: %w", unread)
		case errors.Is(err, rpc.Denied), errors.Is(err, rpc.Invalid):
			return nil, err
		case try%60 == 0:
			cfg.Logger.Warn("waiting for the cluster", "error", err)
		}
		if !await.Sleep(ctx, joinRest) {
			return nil, ctx.Err()
		}
	}
}

// authority returns the cluster's, from the replica or else from the node's copy. If the node has
// neither yet, the error is fs.ErrNotExist.
func (n *node) authority() (*pki.Authority, error) {
	cluster, ok := n.store.View().Cluster()
	stored := storedAuthority{authorityVersion, cluster.AuthorityCert, cluster.AuthorityKey}
	if !ok {
		if err := jsonfile.ReadVersion(filepath.Join(raftDir(n.cfg.DataDir), authorityFile), &stored, &stored.Version, authorityVersion); err != nil {
			return nil, err
		}
	}
	a, err := pki.ParseAuthority(stored.Certificate, stored.Key)
	if err != nil {
		return nil, err
	}
	a.Lifetime = n.cfg.CertLifetime
	if key, err := n.keys.ring.Current(); err == nil {
		a.Endorser = key.Endorser()
	}
	return a, nil
}

// keepCertificate renews the node's certificate until ctx ends.
func (n *node) keepCertificate(ctx context.Context) {
	for {
		// Not longer than a minute, since the clock can jump.
		wait := time.Second
		if err := n.renewCertificate(); err == nil && n.identity.Endorsed() {
			wait = min(max(time.Until(n.identity.RenewalDue()), joinRest), time.Minute)
		} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
			n.cfg.Logger.Error("cannot renew this node's certificate", "expiry", n.identity.Expiry(), "error", err)
			wait = time.Minute
		}
		if !await.Sleep(ctx, wait) {
			return
		}
	}
}

func (n *node) renewCertificate() error {
	a, err := n.authority()
	if err != nil {
		return err
	}
	dir := raftDir(n.cfg.DataDir)
	if _, err := os.Stat(filepath.Join(dir, authorityFile)); err != nil {
		stored := storedAuthority{Version: authorityVersion}
		if stored.Certificate, stored.Key, err = a.Marshal(); err != nil {
			return err
		}
		if err := jsonfile.Write(filepath.Join(dir, authorityFile), stored, 0o600); err != nil {
			return err
		}
	}
	// A shorter lifetime takes effect at once.
	tooLong := time.Until(n.identity.Expiry()) > cmp.Or(a.Lifetime, pki.DefaultLifetime)+time.Hour
	unendorsed := a.Endorser != nil && !n.identity.Endorsed()
	if !tooLong && !unendorsed && time.Now().Before(n.identity.RenewalDue()) {
		return nil
	}
	return n.identity.RenewFrom(a, dir)
}

// join admits a node or a host. A node gets all of the cluster's secrets, so a token is for one role.
func (n *node) join(_ context.Context, req pki.JoinRequest) (pki.JoinReply, error) {
	view := n.store.View()
	token, _ := view.Members().JoinToken(ids.Hash(req.Token))
	switch role := cmp.Or(req.Role, pki.Host); {
	case time.Now().After(token.ExpiresAt):
		return pki.JoinReply{}, rpc.Errorf(rpc.Denied, "the join token is not valid, has expired or was revoked; `warren cluster token` makes a new one")
	case token.Role != string(role):
		return pki.JoinReply{}, rpc.Errorf(rpc.Denied, "the join token admits %ss only; `warren cluster token` makes one for another role", token.Role)
	}
	a, err := n.authority()
	if err != nil {
		return pki.JoinReply{}, err
	}
	name, reply, err := a.Admit(req)
	if view.Members().Removed(name) {
		return pki.JoinReply{}, rpc.Errorf(rpc.Denied, "%s was removed from the cluster", name)
	}
	trust := view.Secrets().Trust()
	if _, recorded := view.Hosts().Get(name); trust != nil && a.Endorser == nil && !recorded {
		return pki.JoinReply{}, rpc.Errorf(rpc.Unavailable, "the leader lacks secrets.key, which it needs to admit a new member; put a copy in its data directory, and restart it")
	}
	// Hosts are told with the list of nodes.
	if req.Role == pki.Node {
		reply.Trust = trust
	}
	return reply, err
}

func (n *node) renewHost(ctx context.Context, req pki.RenewRequest) (pki.JoinReply, error) {
	a, err := n.authority()
	if err != nil {
		return pki.JoinReply{}, err
	}
	host := callerOf(ctx)
	_, recorded := n.store.View().Hosts().Get(host)
	return a.RenewHost(host, recorded, certificateOf(ctx), req)
}
