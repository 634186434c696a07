package api

import (
	"slices"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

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
