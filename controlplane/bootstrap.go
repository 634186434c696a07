package controlplane

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/builds"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/pki"
)

// bootstrap begins each term. It makes the cluster if there is none, and gives a founder its identity
// and its files. Each step can be repeated after a crash.
func (n *node) bootstrap(ctx context.Context) error {
	_, existed := n.store.View().Cluster()
	if !existed {
		if err := n.initCluster(); err != nil {
			return fmt.Errorf("make the cluster: %w", err)
		}
	}
	// A leader can do all else without the key, so it does not insist. keyKeeper.keep tries again, and says why it fails.
	_, _ = n.keys.adopt(ctx, existed), n.keys.fetch(ctx)
	authority, err := n.authority()
	if err != nil {
		return err
	}
	if n.identity == nil {
		identity, err := authority.Issue(pki.Node, n.raft.ID)
		if err == nil {
			err = identity.Save(raftDir(n.cfg.DataDir))
		}
		if err != nil {
			return fmt.Errorf("make this node's identity: %w", err)
		}
		n.setIdentity(identity)
	}
	// This also puts a command in every term, which is what other nodes catch up with.
	if err := n.recordNode(n.raft.ID, hostname()); err != nil {
		return err
	}
	if err := n.limitEndlessTokens(); err != nil {
		return err
	}
	// A new or restored cluster has its rule for certificates before it serves.
	if n.raft.Alone() {
		_ = n.keys.establishTrust(ctx)
	}
	if err := n.keys.requireTrust(); err != nil {
		return err
	}
	if n.hasSecrets || len(n.cfg.Join) > 0 {
		return nil
	}
	if err = n.ensureAdminKey(); err == nil {
		err = n.refreshTokenFile(n.tokenInPlaceOf)
	}
	n.hasSecrets = err == nil
	return err
}

func (n *node) initCluster() error {
	authority, err := pki.NewAuthority(ids.New(ids.Cluster))
	if err != nil {
		return err
	}
	cluster := state.Cluster{ID: authority.ClusterID(), Team: state.SystemTeam, CreatedAt: time.Now().UTC()}
	if cluster.AuthorityCert, cluster.AuthorityKey, err = authority.Marshal(); err != nil {
		return err
	}
	return n.raft.Apply(state.InitCluster{Cluster: cluster, Base: builds.NewBase()})
}

// ensureAdminKey leaves a key that the cluster accepts in admin.key. Raft keeps only hashes, so a
// lost file is replaced by a new key. The old one stays valid.
func (n *node) ensureAdminKey() error {
	path := filepath.Join(n.cfg.DataDir, "admin.key")
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if _, ok := n.store.View().Teams().KeyByHash(ids.Hash(strings.TrimSpace(string(data)))); ok {
		return nil
	}
	secret := ids.NewAPIKey()
	key := state.Key{ID: ids.New(ids.Key), Team: state.DefaultTeam, Role: state.RoleAdmin, Hash: ids.Hash(secret), CreatedAt: time.Now().UTC()}
	if err := n.raft.Apply(state.AddKey{Key: key}); err != nil {
		return fmt.Errorf("record admin.key: %w", err)
	}
	n.cfg.Logger.Info("made a new secret", "file", path)
	return atomicfile.Write(path, []byte(secret+"\n"), 0o600)
}
