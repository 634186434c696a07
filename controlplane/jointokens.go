package controlplane

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	// tokenFile is where a node that was started without --join keeps a token for hosts.
	tokenFile = "join.token"
	// fileTokenLife is how long that token is valid. The node replaces it after half of that.
	fileTokenLife = 24 * time.Hour
	// tokenCheck is how often the node looks at the file.
	tokenCheck = time.Second
	// endlessTokenGrace is the time left to a token that an earlier release made without an expiry.
	endlessTokenGrace = 7 * 24 * time.Hour
)

// replaceFileToken is served by the leader. Given the hash of what a node has in its tokenFile, it
// returns a new token, or "" if the old one still serves.
const replaceFileToken rpc.Method[string, string] = "/node/v1/replace-file-token"

// NewJoinToken implements api.Cluster.
func (n *node) NewJoinToken(role pki.Role, life time.Duration) (client.JoinToken, error) {
	a, err := n.authority()
	if err != nil {
		return client.JoinToken{}, err
	}
	// A token that names no endorser still works after a restore without the key.
	if role == pki.Host && !n.store.View().Secrets().Any() {
		a.Endorser = nil
	}
	now, secret := time.Now().UTC(), a.NewToken()
	record := state.JoinToken{Hash: ids.Hash(secret), Team: state.SystemTeam, Role: string(role), CreatedAt: now, ExpiresAt: now.Add(life)}
	t := client.JoinToken{ID: record.ID(), Token: secret, Role: record.Role, CreatedAt: now, ExpiresAt: record.ExpiresAt}
	return t, n.raft.Apply(state.PutJoinToken{Token: record, At: now})
}

// RevokeJoinToken implements api.Cluster.
func (n *node) RevokeJoinToken(id string) error {
	now := time.Now().UTC()
	for t := range n.store.View().Members().JoinTokens(now) {
		if t.ID() == id {
			// So long ago that it has expired by the clock of any later leader.
			t.ExpiresAt = time.Time{}
			return n.raft.Apply(state.PutJoinToken{Token: t, At: now})
		}
	}
	return rpc.Errorf(rpc.NotFound, "join token %.*q was not found, or is no longer valid", pki.TokenIDLength, id)
}

// limitEndlessTokens gives an expiry to the tokens that an earlier release made without one. It uses
// only commands that the nodes of that release know, so they keep running through a rolling upgrade.
func (n *node) limitEndlessTokens() error {
	view, now := n.store.View(), time.Now().UTC()
	endless := view.Members().EndlessJoinTokens()
	if len(endless) == 0 {
		return nil
	}
	expiry := now.Add(endlessTokenGrace)
	for _, hash := range endless {
		if err := n.raft.Apply(state.PutJoinToken{Token: state.JoinToken{Hash: hash, Team: state.SystemTeam, Role: string(pki.Host), ExpiresAt: expiry}, At: now}); err != nil {
			return fmt.Errorf("give an old join token an expiry: %w", err)
		}
	}
	n.cfg.Logger.Warn("copies of join.token no longer admit hosts for good; `warren cluster token host` makes others", "expiry", expiry)
	return n.raft.Apply(state.AddJoinToken{Hash: state.TokensLimited})
}

// keepTokenFile replaces the token in tokenFile when it is lost, revoked or half spent, until ctx ends.
func (n *node) keepTokenFile(ctx context.Context) {
	for rest := tokenCheck; len(n.cfg.Join) == 0 && await.Sleep(ctx, rest); {
		err := n.refreshTokenFile(func(hash string) (string, error) {
			return askLeader(ctx, n, replaceFileToken, n.replaceFileToken, hash)
		})
		if err == nil {
			rest = tokenCheck
		} else if ctx.Err() == nil {
			n.cfg.Logger.Warn("cannot replace "+tokenFile, "error", err)
			rest = min(2*rest, 10*time.Minute) // each try may leave a token that could not be saved
		}
	}
}

// refreshTokenFile calls replace, which is replaceFileToken, unless the replica shows that the token serves.
func (n *node) refreshTokenFile(replace func(hash string) (string, error)) error {
	path := filepath.Join(n.cfg.DataDir, tokenFile)
	old, err := pki.ReadToken(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if n.servesInFile(ids.Hash(old)) {
		return nil
	}
	token, err := replace(ids.Hash(old))
	if err != nil || token == "" {
		return err
	}
	n.cfg.Logger.Info("made a new join token", "file", path, "id", pki.TokenID(token))
	return atomicfile.Write(path, []byte(token+"\n"), 0o600)
}

func (n *node) servesInFile(hash string) bool {
	t, _ := n.store.View().Members().JoinToken(hash)
	return t.Role == string(pki.Host) && time.Until(t.ExpiresAt) > fileTokenLife/2
}

func (n *node) replaceFileToken(_ context.Context, _ *leader.Leader, hash string) (string, error) {
	return n.tokenInPlaceOf(hash)
}

// tokenInPlaceOf is replaceFileToken for the node that leads.
func (n *node) tokenInPlaceOf(hash string) (string, error) {
	if n.servesInFile(hash) {
		return "", nil
	}
	t, err := n.NewJoinToken(pki.Host, fileTokenLife)
	return t.Token, err
}
