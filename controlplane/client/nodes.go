package client

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"
)

// NodeRole says what part a node has in the control plane.
type NodeRole string

// The roles of a node.
const (
	NodeLeader   NodeRole = "leader"
	NodeFollower NodeRole = "follower"
	// NodeJoining has no vote until it has caught up with the log.
	NodeJoining NodeRole = "joining"
)

// Node is one node of the control plane.
type Node struct {
	ID       string `json:"id"`
	Hostname string `json:"hostname"`
	// Address is that of its cluster listener.
	Address string   `json:"address"`
	Role    NodeRole `json:"role"`
	// Reachable says that it answered the leader during the call.
	Reachable bool      `json:"reachable"`
	JoinedAt  time.Time `json:"joined_at,omitzero"`
}

// Nodes returns the nodes of the control plane, in the order of their joining.
//
// GET /warren/v1/cluster/nodes, 200 with a [Page].
func (c *Client) Nodes(ctx context.Context) ([]Node, error) {
	return list[Node](ctx, c, at("cluster", "nodes"))
}

// RemoveNode takes a node, alive or dead, out of the cluster for good, and ends the validity of its
// certificate. It is ErrConflict if the nodes that are left would have no majority.
//
// DELETE /warren/v1/cluster/nodes/{id}, 204. If the node is the leader, it hands over and answers
// with [CodeNoLeader], and the call has to be repeated. This method does that.
func (c *Client) RemoveNode(ctx context.Context, id string) error {
	r := at("cluster", "nodes", id)
	r.awaitLeader = true
	return c.do(ctx, http.MethodDelete, r, nil, nil)
}

// JoinTokenRequest is the argument of [Client.CreateJoinToken].
type JoinTokenRequest struct {
	// Role is "node" or "host".
	Role string `json:"role"`
	// TTLSeconds is how long the token admits members, at most a year. Zero means an hour.
	TTLSeconds int `json:"ttl_seconds,omitempty"`
}

// JoinToken admits any number of nodes, or of hosts, until it expires or is revoked.
type JoinToken struct {
	// ID is the first 16 hex digits of the token's SHA-256.
	ID string `json:"id"`
	// Token is shown only once.
	Token string `json:"token,omitempty"`
	Role  string `json:"role"`
	// CreatedAt is missing if the first release made the token.
	CreatedAt time.Time `json:"created_at,omitzero"`
	ExpiresAt time.Time `json:"expires_at"`
}

// CreateJoinToken makes a token. Whoever has one for nodes can read all of the cluster's secrets.
//
// POST /warren/v1/cluster/join-tokens, 201.
func (c *Client) CreateJoinToken(ctx context.Context, req JoinTokenRequest) (JoinToken, error) {
	return call[JoinToken](ctx, c, http.MethodPost, at("cluster", "join-tokens"), req)
}

// JoinTokens returns the tokens that are valid, oldest first and without their secrets.
//
// GET /warren/v1/cluster/join-tokens, 200 with a [Page].
func (c *Client) JoinTokens(ctx context.Context) ([]JoinToken, error) {
	return list[JoinToken](ctx, c, at("cluster", "join-tokens"))
}

// RevokeJoinToken makes the token with that ID invalid. The nodes and hosts that joined with it stay.
//
// DELETE /warren/v1/cluster/join-tokens/{id}, 204.
func (c *Client) RevokeJoinToken(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodDelete, at("cluster", "join-tokens", id), nil, nil)
}

// Backup is the cluster's record of a backup's file. It keeps the file's captures in the store.
type Backup struct {
	ID        string    `json:"id"`
	Captures  int       `json:"captures"`
	CreatedAt time.Time `json:"created_at"`
}

// HeaderBackupID names the backup in the reply that carries its file.
const HeaderBackupID = "Warren-Backup-Id"

// CreateBackup writes the control plane's state, secrets included, to w, and returns the backup's
// ID. The store keeps all that the backup refers to until [Client.DeleteBackup]. That holds also
// if there is both an ID and an error.
//
// POST /warren/v1/cluster/backups, 201 with the file.
func (c *Client) CreateBackup(ctx context.Context, w io.Writer) (id string, err error) {
	res, err := c.stream(ctx, http.MethodPost, at("cluster", "backups"), nil)
	if err != nil {
		return "", err
	}
	defer res.Body.Close()
	id = res.Header.Get(HeaderBackupID)
	if _, err := io.Copy(w, res.Body); err != nil {
		return id, fmt.Errorf("receive backup %s: %w", id, err)
	}
	return id, nil
}

// Backups returns the backups whose captures the store keeps.
//
// GET /warren/v1/cluster/backups, 200 with a [Page].
func (c *Client) Backups(ctx context.Context) ([]Backup, error) {
	return list[Backup](ctx, c, at("cluster", "backups"))
}

// DeleteBackup leaves to collection what only the backup kept. Its file is of no use after that.
//
// DELETE /warren/v1/cluster/backups/{id}, 204.
func (c *Client) DeleteBackup(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodDelete, at("cluster", "backups", id), nil, nil)
}

// Compact has the leader write a snapshot of the state and trim its log, as every node does when its
// log has grown.
//
// POST /warren/v1/cluster/compact, 204.
func (c *Client) Compact(ctx context.Context) error {
	return c.do(ctx, http.MethodPost, at("cluster", "compact"), nil, nil)
}
