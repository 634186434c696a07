package api

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	defaultTokenSeconds = 3600
	maxTokenSeconds     = 366 * 24 * 3600
)

// Cluster is what the leader's node does about the control plane itself.
type Cluster interface {
	Nodes(ctx context.Context) []client.Node
	RemoveNode(ctx context.Context, id string) error
	NewJoinToken(role pki.Role, life time.Duration) (client.JoinToken, error)
	RevokeJoinToken(id string) error
	// Backup protects the stored captures, and returns a function that writes the backup's file.
	Backup(ctx context.Context) (id string, write func(io.Writer) error, err error)
	DeleteBackup(id string) error
	// Compact snapshots the state and trims the log.
	Compact() error
}

// clusterRoutes are below /warren/v1.
func (a clusterAPI) clusterRoutes() []route {
	return []route{
		{http.MethodGet, "/cluster/nodes", clusterOperator, a.listNodes},
		{http.MethodDelete, "/cluster/nodes/{id}", clusterAdmin, a.removeNode},
		{http.MethodPost, "/cluster/compact", clusterOperator, func(request) (reply, error) { return noContent, a.Cluster.Compact() }},
		{http.MethodPost, "/cluster/join-tokens", clusterAdmin, withBody(a.createJoinToken)},
		{http.MethodGet, "/cluster/join-tokens", clusterAdmin, a.listJoinTokens},
		{http.MethodDelete, "/cluster/join-tokens/{id}", clusterAdmin, a.revokeJoinToken},
		{http.MethodPost, "/cluster/backups", clusterAdmin, a.createBackup},
		{http.MethodGet, "/cluster/backups", clusterOperator, a.listBackups},
		{http.MethodDelete, "/cluster/backups/{id}", clusterAdmin, a.deleteBackup},
		{http.MethodGet, "/cluster/store", clusterOperator, a.describeStore},
		{http.MethodPost, "/cluster/store/adopt", clusterAdmin, withBody(a.adoptStore)},
		{http.MethodPost, "/cluster/store/confirm", clusterAdmin, withBody(a.confirmRestore)},
		{http.MethodPost, "/cluster/verify", clusterOperator, withBody(a.verify)},
		{http.MethodPost, "/cluster/collect", clusterOperator, withBody(a.collect)},
		{http.MethodPost, "/cluster/pause-all", clusterAdmin, a.pauseAll},
	}
}

func (a clusterAPI) listNodes(r request) (reply, error) {
	return ok(client.Page[client.Node]{Items: a.Cluster.Nodes(r.Context())}), nil
}

func (a clusterAPI) removeNode(r request) (reply, error) {
	return noContent, a.Cluster.RemoveNode(r.Context(), r.param("id"))
}

func (a clusterAPI) createJoinToken(r request, req client.JoinTokenRequest) (reply, error) {
	member := pki.Role(req.Role)
	if member != pki.Node && member != pki.Host {
		return reply{}, invalidf(`role is %.100q, and must be "node" or "host"`, req.Role)
	}
	if err := checkRange("ttl_seconds", req.TTLSeconds, 0, maxTokenSeconds); err != nil {
		return reply{}, err
	}
	token, err := a.Cluster.NewJoinToken(member, time.Duration(cmp.Or(req.TTLSeconds, defaultTokenSeconds))*time.Second)
	r.made(token.ID)
	return reply{http.StatusCreated, token}, err
}

func (a clusterAPI) createBackup(r request) (reply, error) {
	id, write, err := a.Cluster.Backup(r.Context())
	if err != nil {
		return reply{}, err
	}
	r.made(id)
	r.w.Header().Set("Content-Type", "application/gzip")
	r.w.Header().Set(client.HeaderBackupID, id)
	r.w.WriteHeader(http.StatusCreated)
	if write(r.w) != nil {
		panic(http.ErrAbortHandler) // so that a part of the file is not taken for the whole
	}
	return reply{}, nil
}

func (a clusterAPI) listBackups(request) (reply, error) {
	return ok(whole(a.Store.View().Backups(), func(b state.Backup) client.Backup {
		return client.Backup{ID: b.ID, Captures: len(b.Captures), CreatedAt: b.CreatedAt}
	})), nil
}

func (a clusterAPI) deleteBackup(r request) (reply, error) {
	return noContent, a.Cluster.DeleteBackup(r.param("id"))
}

func (a clusterAPI) describeStore(r request) (reply, error) {
	s := r.leader.Storage.State()
	return ok(client.Store{
		ID: s.ID, Locations: s.Locations, Full: s.Full, Superseded: s.Superseded,
		Unconfirmed: s.RestoredTerm != 0, UnknownVMs: s.UnknownVMs, UnknownCaptures: s.UnknownCaptures, UncountedHosts: s.UncountedHosts,
	}), nil
}

func (a clusterAPI) adoptStore(r request, req client.AdoptStoreRequest) (reply, error) {
	if req.Host == "" {
		return reply{}, invalidf("host is missing")
	}
	if err := r.leader.Storage.Adopt(r.Context(), req.Host); err != nil {
		return reply{}, err
	}
	return a.describeStore(r)
}

func (a clusterAPI) confirmRestore(r request, _ noFields) (reply, error) {
	if err := r.leader.Storage.Confirm(r.Context()); err != nil {
		return reply{}, err
	}
	return a.describeStore(r)
}

func (a clusterAPI) verify(r request, _ noFields) (reply, error) {
	result, captures, err := r.leader.Storage.Verify(r.Context())
	w := client.VerifyResult{Captures: captures, Layers: result.Layers, Bytes: result.Bytes}
	view := a.Store.View()
	for _, p := range result.Problems {
		w.Problems = append(w.Problems, client.VerifyProblem{CaptureID: p.Capture, UsedBy: view.CaptureUsers(p.Capture), Object: p.Object, Message: p.Message})
	}
	return ok(w), err
}

func (a clusterAPI) collect(r request, _ noFields) (reply, error) {
	result, err := r.leader.Storage.Collect(r.Context())
	return ok(client.CollectResult{Objects: result.Objects, Bytes: result.Bytes}), err
}

func (a clusterAPI) pauseAll(r request) (reply, error) {
	var req struct {
		WaitDurable *bool `json:"wait_durable"`
	}
	if err := r.decode(&req); err != nil {
		return reply{}, err
	}
	paused, failed := r.leader.Sandboxes.PauseAll(r.Context(), req.WaitDurable)
	w := client.PauseAllResult{Paused: paused, Failed: map[string]string{}}
	for id, err := range failed {
		w.Failed[id] = err.Error()
	}
	return ok(w), nil
}

func (a clusterAPI) listJoinTokens(request) (reply, error) {
	page := whole(a.Store.View().Members().JoinTokens(time.Now()), func(t state.JoinToken) client.JoinToken {
		return client.JoinToken{ID: t.ID(), Role: t.Role, CreatedAt: t.CreatedAt, ExpiresAt: t.ExpiresAt}
	})
	slices.SortStableFunc(page.Items, func(a, b client.JoinToken) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return ok(page), nil
}

func (a clusterAPI) revokeJoinToken(r request) (reply, error) {
	return noContent, a.Cluster.RevokeJoinToken(r.param("id"))
}
