package api

import (
	"net/http"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// role is the least that a route asks of its caller. New refuses a route whose role is zero.
type role int

const (
	// anyone needs no API key. The handler checks a token of its own, and has no team and no leader.
	anyone role = iota + 1
	user
	operator
	admin
	// clusterOperator and clusterAdmin are the operators and admins of the default team.
	clusterOperator
	clusterAdmin
	// uploader is an operator who is known by a URL that was signed for their key.
	uploader
)

var keyRoles = map[string]role{state.RoleUser: user, state.RoleOperator: operator, state.RoleAdmin: admin}

// check says why the key falls short of the role, if it does.
func (least role) check(key state.Key) error {
	wanted, cluster := state.RoleUser, least == clusterOperator || least == clusterAdmin
	switch least {
	case operator, clusterOperator, uploader:
		wanted = state.RoleOperator
	case admin, clusterAdmin:
		wanted = state.RoleAdmin
	}
	if cluster && key.Team != state.DefaultTeam {
		return statusErrorf(http.StatusForbidden, "role", "this concerns the whole cluster, and needs a key of team %q; this one is of team %q", state.DefaultTeam, key.Team)
	}
	if keyRoles[key.Role] < keyRoles[wanted] {
		return statusErrorf(http.StatusForbidden, "role", "this needs a key with the role %q; this one has %q", wanted, key.Role)
	}
	return nil
}

// authenticate returns the caller's key. Nothing is cached, so a revocation holds from its commit.
func (a *api) authenticate(least role, r request) (state.Key, error) {
	if least == uploader {
		return a.uploadKey(r)
	}
	secret := r.Header.Get("X-API-Key")
	if secret == "" {
		return state.Key{}, statusErrorf(http.StatusUnauthorized, "", "the X-API-Key header is missing")
	}
	key, ok := a.Store.View().Teams().KeyByHash(ids.Hash(secret))
	if !ok {
		return state.Key{}, statusErrorf(http.StatusUnauthorized, "", "the API key is not valid")
	}
	if key.Expired(time.Now()) {
		return state.Key{}, statusErrorf(http.StatusUnauthorized, "", "the API key expired at %s", key.ExpiresAt.Format(time.RFC3339))
	}
	return key, nil
}

// teamFor returns the team that a request names, which by default is the caller's. Only the
// cluster's admins may name another; to others it does not exist.
func (a *api) teamFor(r request, name string) (state.Team, error) {
	if name == "" {
		name = r.team
	} else if name != r.team && clusterAdmin.check(r.key) != nil {
		return state.Team{}, statusErrorf(http.StatusNotFound, "", "team %.200q was not found", name)
	}
	return a.Store.View().Teams().Find(name)
}
