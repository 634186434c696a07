package client

import (
	"context"
	"net/http"
	"time"
)

// Resources counts what a team has, or may have.
type Resources struct {
	// Sandboxes, CPUCount and MemoryMB are those of the running sandboxes, without warm ones.
	Sandboxes       int `json:"sandboxes"`
	CPUCount        int `json:"cpu_count"`
	MemoryMB        int `json:"memory_mb"`
	PausedSandboxes int `json:"paused_sandboxes"`
	// Snapshots leaves out those that policies take, and Templates leaves out tags.
	Snapshots int `json:"snapshots"`
	Templates int `json:"templates"`
	// DiskMB adds up configured sizes: of the root disks of running and paused sandboxes, of Snapshots, of each tag of a
	// template and of builds in progress, and of volumes.
	DiskMB int `json:"disk_mb,omitempty"`
}

// TeamSpec declares a team.
type TeamSpec struct {
	// Name identifies the team, and cannot be changed.
	Name string `json:"name"`
	// Quota sets no limit where it is zero.
	Quota Resources `json:"quota"`
}

// Team owns keys, sandboxes, templates and all else. The team "default" also runs the cluster.
type Team struct {
	Spec      TeamSpec  `json:"spec"`
	Usage     Resources `json:"usage"`
	CreatedAt time.Time `json:"created_at"`
}

// CreateTeam adds a team, which has no key yet. A name that is taken is ErrConflict.
//
// POST /warren/v1/teams, 201.
func (c *Client) CreateTeam(ctx context.Context, spec TeamSpec) (Team, error) {
	return call[Team](ctx, c, http.MethodPost, at("teams"), spec)
}

// Team returns one team. Only the cluster's admins find another than their own.
//
// GET /warren/v1/teams/{name}, 200.
func (c *Client) Team(ctx context.Context, name string) (Team, error) {
	return call[Team](ctx, c, http.MethodGet, at("teams", name), nil)
}

// Teams returns the team "default", and then the others by name.
//
// GET /warren/v1/teams, 200 with a [Page].
func (c *Client) Teams(ctx context.Context) ([]Team, error) { return list[Team](ctx, c, at("teams")) }

// UpdateTeam replaces a team's quota. What is over a lower quota stays.
//
// PUT /warren/v1/teams/{name}, 200.
func (c *Client) UpdateTeam(ctx context.Context, name string, spec TeamSpec) (Team, error) {
	return call[Team](ctx, c, http.MethodPut, at("teams", name), spec)
}

// DeleteTeam deletes a team with its keys, registry credentials and caches. A team that has
// anything else is ErrConflict.
//
// DELETE /warren/v1/teams/{name}, 204.
func (c *Client) DeleteTeam(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, at("teams", name), nil, nil)
}

// Role is what a key may do in its team. Each role may do all that the one before it may.
type Role string

// The roles.
const (
	RoleUser     Role = "user"     // sandboxes, snapshots and volumes
	RoleOperator Role = "operator" // templates, pools, policies and registries; in the team "default", hosts
	RoleAdmin    Role = "admin"    // keys and the audit log; in the team "default", teams and the cluster
)

// Key is an API key.
type Key struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	Name string `json:"name,omitempty"`
	Role Role   `json:"role"`
	// Secret is what goes in X-API-Key. Only [Client.CreateKey] returns it.
	Secret    string    `json:"secret,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

// CreateKeyRequest is the argument of [Client.CreateKey].
type CreateKeyRequest struct {
	// Team defaults to the caller's. Only the cluster's admins may name another.
	Team string `json:"team,omitempty"`
	// Name is a label for people. It need not be unique.
	Name string `json:"name,omitempty"`
	Role Role   `json:"role"`
	// TTLSeconds is the time until the key expires. Zero is never.
	TTLSeconds int `json:"ttl_seconds,omitempty"`
}

// CreateKey makes an API key.
//
// POST /warren/v1/keys, 201.
func (c *Client) CreateKey(ctx context.Context, req CreateKeyRequest) (Key, error) {
	return call[Key](ctx, c, http.MethodPost, at("keys"), req)
}

// Key returns one key. One that is revoked or has expired is ErrNotFound.
//
// GET /warren/v1/keys/{id}, 200.
func (c *Client) Key(ctx context.Context, id string) (Key, error) {
	return call[Key](ctx, c, http.MethodGet, at("keys", id), nil)
}

// WhoAmI returns the client's own key.
//
// GET /warren/v1/whoami, 200.
func (c *Client) WhoAmI(ctx context.Context) (Key, error) {
	return call[Key](ctx, c, http.MethodGet, at("whoami"), nil)
}

// Keys returns a team's keys, oldest first. An empty team is the caller's.
//
// GET /warren/v1/keys?team=, 200 with a [Page].
func (c *Client) Keys(ctx context.Context, team string) ([]Key, error) {
	return list[Key](ctx, c, at("keys").with("team", team))
}

// RevokeKey ends a key at once. The cluster's last admin key that does not expire is ErrConflict.
//
// DELETE /warren/v1/keys/{id}, 204.
func (c *Client) RevokeKey(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodDelete, at("keys", id), nil, nil)
}

// AuditEntry is one call that asked for a change.
type AuditEntry struct {
	// At is when the call was answered.
	At        time.Time `json:"at"`
	RequestID string    `json:"request_id"`
	// Team, KeyID and KeyName are the caller's.
	Team    string `json:"team"`
	KeyID   string `json:"key_id"`
	KeyName string `json:"key_name,omitempty"`
	Method  string `json:"method"`
	Path    string `json:"path"`
	// Made holds the IDs of what the call made, with spaces between them.
	Made string `json:"made,omitempty"`
	// Status is the HTTP status of the answer.
	Status int `json:"status"`
}

// AuditFilter selects a page of the audit log.
type AuditFilter struct {
	// Team defaults to the caller's. Only the cluster's admins may name another.
	Team string
	// Limit defaults to 100, and can be up to 1,000.
	Limit     int
	NextToken string
}

// Audit returns the calls that a team's keys have made, newest first.
//
// GET /warren/v1/audit?team=&limit=&next_token=, 200.
func (c *Client) Audit(ctx context.Context, f AuditFilter) (Page[AuditEntry], error) {
	return call[Page[AuditEntry]](ctx, c, http.MethodGet, at("audit").with("team", f.Team).paged(f.Limit, f.NextToken), nil)
}
