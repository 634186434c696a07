package api

import (
	"cmp"
	"math"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	maxKeySeconds = 10 * 365 * 24 * 60 * 60
	maxAuditPage  = 1000
)

// accessRoutes are below /warren/v1.
func (a clusterAPI) accessRoutes() []route {
	return []route{
		{http.MethodPost, "/teams", clusterAdmin, withBody(a.putTeam)},
		{http.MethodGet, "/teams", clusterAdmin, a.listTeams},
		{http.MethodGet, "/teams/{ref}", user, a.getTeam},
		{http.MethodPut, "/teams/{ref}", clusterAdmin, withBody(a.putTeam)},
		{http.MethodDelete, "/teams/{ref}", clusterAdmin, a.deleteTeam},

		{http.MethodGet, "/whoami", user, func(r request) (reply, error) { return ok(wireKey(r.key)), nil }},
		{http.MethodPost, "/keys", admin, withBody(a.createKey)},
		{http.MethodGet, "/keys", admin, a.listKeys},
		{http.MethodGet, "/keys/{id}", admin, a.getKey},
		{http.MethodDelete, "/keys/{id}", admin, a.revokeKey},

		{http.MethodGet, "/audit", admin, a.listAudit},
	}
}

func wireUsage(u state.Usage) client.Resources {
	return client.Resources{
		Sandboxes: u.Sandboxes, CPUCount: u.CPUs, MemoryMB: u.MemoryMiB, PausedSandboxes: u.Paused, Snapshots: u.Snapshots, Templates: u.Templates,
		DiskMB: u.DiskMiB,
	}
}

func (a clusterAPI) wireTeam(t state.Team) client.Team {
	return client.Team{Spec: client.TeamSpec{Name: t.Name, Quota: wireUsage(t.Quota)}, Usage: wireUsage(a.Store.View().Teams().Usage(t.Name)), CreatedAt: t.CreatedAt}
}

func (a clusterAPI) putTeam(r request, s client.TeamSpec) (reply, error) {
	q, name, replace := s.Quota, cmp.Or(r.param("ref"), s.Name), r.Method == http.MethodPut
	if s.Name != "" && s.Name != name {
		return reply{}, invalidf("a team cannot be renamed")
	}
	limit := func(field string, n int) error { return checkRange("quota."+field, n, 0, math.MaxInt32) }
	if err := cmp.Or(checkName(name), limit("sandboxes", q.Sandboxes), limit("cpu_count", q.CPUCount), limit("memory_mb", q.MemoryMB),
		limit("paused_sandboxes", q.PausedSandboxes), limit("snapshots", q.Snapshots), limit("templates", q.Templates), limit("disk_mb", q.DiskMB)); err != nil {
		return reply{}, err
	}
	t, err := r.leader.Teams.Put(name, state.Usage{
		Sandboxes: q.Sandboxes, CPUs: q.CPUCount, MemoryMiB: q.MemoryMB, Paused: q.PausedSandboxes, Snapshots: q.Snapshots, Templates: q.Templates,
		DiskMiB: q.DiskMB,
	}, replace)
	r.made(name)
	return reply{putStatus(r, http.StatusCreated), a.wireTeam(t)}, err
}

func (a clusterAPI) listTeams(request) (reply, error) {
	return ok(whole(a.Store.View().Teams().All(), a.wireTeam)), nil
}

func (a clusterAPI) getTeam(r request) (reply, error) {
	t, err := a.teamFor(r, r.param("ref"))
	return ok(a.wireTeam(t)), err
}

func (a clusterAPI) deleteTeam(r request) (reply, error) {
	return noContent, r.leader.Teams.Delete(r.param("ref"))
}

func wireKey(k state.Key) client.Key {
	return client.Key{ID: k.ID, Team: k.Team, Name: k.Name, Role: client.Role(k.Role), CreatedAt: k.CreatedAt, ExpiresAt: k.ExpiresAt}
}

func (a clusterAPI) createKey(r request, req client.CreateKeyRequest) (reply, error) {
	if _, ok := keyRoles[string(req.Role)]; !ok {
		return reply{}, invalidf(`role is %.100q, and must be "user", "operator" or "admin"`, req.Role)
	}
	t, err := a.teamFor(r, req.Team)
	if err = cmp.Or(checkName(cmp.Or(req.Name, "none")), checkRange("ttl_seconds", req.TTLSeconds, 0, maxKeySeconds), err); err != nil {
		return reply{}, err
	}
	k, secret, err := r.leader.Teams.CreateKey(t.Name, req.Name, string(req.Role), time.Duration(req.TTLSeconds)*time.Second)
	w := wireKey(k)
	w.Secret = secret
	r.made(k.ID)
	r.w.Header().Set("Cache-Control", "no-store")
	return reply{http.StatusCreated, w}, err
}

func (a clusterAPI) listKeys(r request) (reply, error) {
	t, err := a.teamFor(r, r.URL.Query().Get("team"))
	live := slices.DeleteFunc(slices.Collect(a.Store.View().Teams().Keys(t.Name)), func(k state.Key) bool { return k.Expired(time.Now()) })
	return ok(whole(slices.Values(live), wireKey)), err
}

func (a clusterAPI) findKey(r request) (state.Key, error) {
	if k, found := a.Store.View().Teams().Key(r.param("id")); found && !k.Expired(time.Now()) {
		if _, err := a.teamFor(r, k.Team); err == nil {
			return k, nil
		}
	}
	return state.Key{}, rpc.Errorf(rpc.NotFound, "key %.200q was not found", r.param("id"))
}

func (a clusterAPI) getKey(r request) (reply, error) {
	k, err := a.findKey(r)
	return ok(wireKey(k)), err
}

func (a clusterAPI) revokeKey(r request) (reply, error) {
	k, err := a.findKey(r)
	if err != nil {
		return reply{}, err
	}
	return noContent, r.leader.Teams.RevokeKey(k.ID)
}

func (a clusterAPI) listAudit(r request) (reply, error) {
	// The cluster's admins also read the log of a deleted team, and its namesake's admins do not.
	t := state.Team{Name: cmp.Or(r.URL.Query().Get("team"), r.team)}
	var unknown error
	if clusterAdmin.check(r.key) != nil {
		t, unknown = a.teamFor(r, t.Name)
	}
	before, badToken := r.number("next_token", 0)
	limit, badLimit := r.number("limit", maxPageSize)
	if err := cmp.Or(unknown, badToken, badLimit, checkName(t.Name), checkRange("limit", int(limit), 1, maxAuditPage)); err != nil {
		return reply{}, err
	}
	r.leader.Teams.RecordAudit()
	found := client.Page[client.AuditEntry]{Items: []client.AuditEntry{}}
	for e := range a.Store.View().Teams().Audit(t.Name, uint64(before)) {
		if e.At.Before(t.CreatedAt) {
			break
		}
		if len(found.Items) == int(limit) {
			found.NextToken = strconv.FormatUint(e.Seq+1, 10)
			break
		}
		found.Items = append(found.Items, client.AuditEntry{
			At: e.At, RequestID: e.Request, Team: t.Name, KeyID: e.Key, KeyName: e.KeyName, Method: e.Method, Path: e.Path, Made: e.Made, Status: e.Status,
		})
	}
	return ok(found), nil
}
