package controlplane_test

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gorilla/mux"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/api"
	"github.com/warren-vm/warren/testkit/simhost"
)

// scope says what a route acts on, and so what another team's admin gets from it.
type scope int

const (
	// object is one of the team's records, which others do not find.
	object scope = iota
	// own is whatever the caller's team has, which shows nothing of another's.
	own
	// whole is the cluster, which others may not touch.
	whole
	// token is a route that no API key opens.
	token
	// public needs nothing.
	public
)

const (
	user     = client.RoleUser
	operator = client.RoleOperator
	admin    = client.RoleAdmin
)

// routeCase is a call that the least role can make. Each <kind> in it becomes a new record of the
// default team.
type routeCase struct {
	call  string
	least client.Role
	scope scope
}

var routeCases = []routeCase{
	{"GET /health", "", public},
	{"HEAD /health", "", public},

	{`POST /warren/v1/teams {"name":"<name>"}`, admin, whole},
	{"GET /warren/v1/teams", admin, whole},
	{"GET /warren/v1/teams/default", user, object},
	{"PUT /warren/v1/teams/other {}", admin, whole},
	{"DELETE /warren/v1/teams/<team>", admin, whole},
	{"GET /warren/v1/whoami", user, own},
	{"GET /warren/v1/activity", user, own},
	{"GET /warren/v1/cluster/activity", operator, whole},
	{`POST /warren/v1/keys {"role":"user"}`, admin, own},
	{`POST /warren/v1/keys {"role":"admin","team":"default"}`, admin, object},
	{"GET /warren/v1/keys", admin, own},
	{"GET /warren/v1/keys?team=default", admin, object},
	{"GET /warren/v1/keys/<key>", admin, object},
	{"DELETE /warren/v1/keys/<key>", admin, object},
	{"GET /warren/v1/audit?team=default", admin, object},

	{`POST /warren/v1/builds {"spec":{"name":"<name>","from_template":"<template>"}}`, operator, object},
	{`POST /warren/v1/templates {"name":"<name>","from_template":"<snapshot>"}`, operator, object},
	{"GET /warren/v1/templates", user, own},
	{"GET /warren/v1/templates/<template>", user, object},
	{`PUT /warren/v1/templates/<template> {"name":"<name>"}`, operator, object},
	{"DELETE /warren/v1/templates/<template>", operator, object},
	{"GET /warren/v1/templates/<template>/builds/<build>", operator, object},
	{"GET /warren/v1/templates/<template>/builds/<build>/log", operator, object},
	{"PUT /warren/v1/uploads/<name> x", operator, own},
	{"GET /warren/v1/uploads/<upload>", operator, object},
	{"DELETE /warren/v1/images/<image>", operator, object},
	{`PUT /warren/v1/registries/one.test {"username":"u","password":"p"}`, operator, own},
	{"DELETE /warren/v1/registries/<registry>", operator, object},
	{"GET /warren/v1/registries", operator, own},
	{`POST /warren/v1/pulls {"image":"scratch"} -> 400`, user, own},
	{`POST /warren/v1/docker-images {"id":"sha256:` + strings.Repeat("0", 64) + `","source":"base"}`, user, own},
	{"GET /warren/v1/docker-images/<dockerimage>", user, object},
	{"GET /warren/v1/docker-images", user, own},
	{"DELETE /warren/v1/docker-images/<dockerimage>", user, object},

	{`POST /warren/v1/pools {"name":"<name>","template_id":"<template>"}`, operator, object},
	{"GET /warren/v1/pools", user, own},
	{"GET /warren/v1/pools/<pool>", user, object},
	{`PUT /warren/v1/pools/<pool> {"name":"<name>","template_id":"<template>"}`, operator, object},
	{"DELETE /warren/v1/pools/<pool>", operator, object},
	{`POST /warren/v1/snapshot-policies {"name":"<name>"}`, operator, own},
	{"GET /warren/v1/snapshot-policies/<policy>", user, object},
	{`PUT /warren/v1/snapshot-policies/<policy> {"name":"<name>"}`, operator, object},
	{"DELETE /warren/v1/snapshot-policies/<policy>", operator, object},
	{"GET /warren/v1/snapshot-policies", user, own},

	{`POST /warren/v1/sandboxes {"template":"<template>"}`, user, object},
	{"GET /warren/v1/sandboxes", user, own},
	{"GET /warren/v1/live-use", user, own},
	{`POST /warren/v1/sandboxes/<sandbox>/diff {"snapshot":"<snapshot>"}`, user, object},
	{"GET /warren/v1/sandboxes/<sandbox>", user, object},
	{"DELETE /warren/v1/sandboxes/<sandbox>", user, object},
	{`POST /warren/v1/sandboxes/<sandbox>/timeout {"timeout_seconds":600}`, user, object},
	{`PUT /warren/v1/sandboxes/<sandbox>/egress {"no_internet":true}`, user, object},
	{"POST /warren/v1/sandboxes/<sandbox>/pause", user, object},
	{"POST /warren/v1/sandboxes/<paused>/resume", user, object},
	{"POST /warren/v1/sandboxes/<sandbox>/fork", user, object},
	{`POST /warren/v1/sandboxes/<sandbox>/rollback {"snapshot":"<snapshot>"}`, user, object},
	{"POST /warren/v1/sandboxes/<sandbox>/snapshots", user, object},
	{"GET /warren/v1/records", user, own},
	{"GET /warren/v1/records/<sandbox>", user, object},
	{"GET /warren/v1/lineage/<snapshot>", user, object},
	{"GET /warren/v1/lineage/<sandbox>/children", user, object},
	{"GET /warren/v1/usage", user, own},
	{"GET /warren/v1/usage?team=default", user, object},
	{"GET /warren/v1/snapshots", user, own},
	{"GET /warren/v1/snapshots/<snapshot>", user, object},
	{"GET /warren/v1/snapshots/<snapshot>/ancestry", user, object},
	{"DELETE /warren/v1/snapshots/<snapshot>", user, object},

	{`POST /v3/templates {"name":"<name>"}`, operator, own},
	{"GET /templates", user, own},
	{"GET /v2/templates", user, own},
	{"GET /v2/templates/<template>", user, object},
	{"GET /templates/<template>/builds", user, object},
	{"GET /templates/aliases/<template>", user, object},
	{"GET /templates/<template>/files/hash", operator, object},
	{"PUT /templates/uploads/hash x", "", token},
	{`POST /v2/templates/<reserved> {"fromTemplate":"base"}`, operator, object},
	{"GET /templates/<template>/builds/<build>/status", operator, object},
	{`POST /templates/tags {"target":"<template>","tags":["v1"]}`, operator, object},
	{`DELETE /templates/tags {"name":"<template>","tags":["v1"]}`, operator, object},
	{"GET /templates/<template>/tags", user, object},
	{"PATCH /templates/<template>", operator, object},
	{"PATCH /v2/templates/<template>", operator, object},
	{"DELETE /templates/<template>", operator, object},
	{"DELETE /templates/<snapshot>", user, object},

	{`POST /sandboxes {"templateID":"<snapshot>"}`, user, object},
	{`POST /v2/sandboxes {"templateID":"<template>"}`, user, object},
	{"GET /sandboxes", user, own},
	{"GET /v2/sandboxes", user, own},
	{"GET /sandboxes/metrics?sandbox_ids=<sandbox>", user, own},
	{"GET /sandboxes/<sandbox>", user, object},
	{"GET /sandboxes/<sandbox>/metrics", user, object},
	{"GET /sandboxes/<sandbox>/logs", user, object},
	{"GET /v2/sandboxes/<sandbox>/logs", user, object},
	{"POST /sandboxes/<sandbox>/refreshes", user, object},
	{"DELETE /sandboxes/<sandbox>", user, object},
	{"POST /sandboxes/<paused>/connect", user, object},
	{"POST /v2/sandboxes/<sandbox>/connect", user, object},
	{`POST /sandboxes/<sandbox>/timeout {"timeout":600}`, user, object},
	{"POST /sandboxes/<sandbox>/pause", user, object},
	{"POST /sandboxes/<paused>/resume", user, object},
	{"POST /sandboxes/<sandbox>/fork", user, object},
	{"PUT /sandboxes/<sandbox>/network", user, object},
	{`PUT /sandboxes/<paused>/paused-retention {"pausedRetentionSeconds":3600}`, user, object},
	{"POST /sandboxes/<sandbox>/snapshots", user, object},
	{"GET /snapshots", user, own},

	{`POST /warren/v1/volumes {"name":"<name>"}`, user, own},
	{"GET /warren/v1/volumes/<volume>", user, object},
	{"GET /warren/v1/volumes", user, own},
	{`PUT /warren/v1/volumes/<volume> {"name":"<name>"}`, user, object},
	{"DELETE /warren/v1/volumes/<volume>", user, object},
	{`POST /volumes {"name":"<name>"}`, user, own},
	{"GET /volumes/<volume>", user, object},
	{"GET /volumes", user, own},
	{"DELETE /volumes/<volume>", user, object},
	{"GET /volumecontent/<volume>/file", "", token},
	{"PUT /volumecontent/<volume>/file", "", token},
	{"GET /volumecontent/<volume>/dir", "", token},
	{"POST /volumecontent/<volume>/dir", "", token},
	{"GET /volumecontent/<volume>/path", "", token},
	{"PATCH /volumecontent/<volume>/path", "", token},
	{"DELETE /volumecontent/<volume>/path", "", token},

	{`POST /warren/v1/secrets {"name":"<name>","value":"v"}`, user, own},
	{"GET /warren/v1/secrets/<secret>", user, object},
	{"GET /warren/v1/secrets", user, own},
	{`POST /warren/v1/secrets/<secret> {"domains":["a.test"]}`, operator, object},
	{`POST /warren/v1/secrets/<secret> {"value":"v"}`, user, object},
	{"DELETE /warren/v1/secrets/<secret>", user, object},
	{`POST /secrets {"name":"<name>","value":"v"}`, user, own},
	{"GET /secrets/<secret>", user, object},
	{"GET /secrets", user, own},
	{`POST /secrets/<secret> {"value":"v"}`, user, object},
	{"DELETE /secrets/<secret>", user, object},

	{"GET /warren/v1/hosts", operator, whole},
	{"GET /warren/v1/cluster/nodes", operator, whole},
	{"DELETE /warren/v1/cluster/nodes/<node> -> 409", admin, whole},
	{`POST /warren/v1/cluster/join-tokens {"role":"host"}`, admin, whole},
	{"GET /warren/v1/cluster/join-tokens", admin, whole},
	{"DELETE /warren/v1/cluster/join-tokens/nosuch -> 404", admin, whole},
	{"POST /warren/v1/cluster/backups", admin, whole},
	{"GET /warren/v1/cluster/backups", operator, whole},
	{"DELETE /warren/v1/cluster/backups/<backup>", admin, whole},
	{"GET /warren/v1/cluster/store", operator, whole},
	{`POST /warren/v1/cluster/store/adopt {"host":"<host>"}`, admin, whole},
	{"POST /warren/v1/cluster/store/confirm -> 409", admin, whole},
	{"GET /warren/v1/hosts/<host>", operator, whole},
	{"POST /warren/v1/hosts/<host>/uncordon", operator, whole},
	{"POST /warren/v1/hosts/<host>/cordon", operator, whole},
	{"POST /warren/v1/hosts/<host>/drain", operator, whole},
	{"DELETE /warren/v1/hosts/<host>", admin, whole},
	{"POST /warren/v1/cluster/compact", operator, whole},
	{"POST /warren/v1/cluster/verify", operator, whole},
	{"POST /warren/v1/cluster/collect", operator, whole},
	{"POST /warren/v1/cluster/pause-all", admin, whole},
}

// records makes what the cases name, and remembers every ID.
type records struct {
	*cluster
	names    int
	ids      []string
	template client.Template
}

func (r *records) make(kind string) (id string) {
	r.names++
	name := fmt.Sprint("name", r.names)
	switch kind {
	case "<name>":
		return name
	case "<team>":
		return must(r.CreateTeam(r.ctx, client.TeamSpec{Name: name})).Spec.Name
	case "<build>":
		return r.template.Build.ID
	case "<node>":
		return must(r.Nodes(r.ctx))[0].ID
	case "<backup>":
		id = must(r.CreateBackup(r.ctx, io.Discard))
	case "<host>":
		id = r.join(simhost.Config{CPU: name}).ID()
	case "<key>":
		id = must(r.CreateKey(r.ctx, client.CreateKeyRequest{Role: user})).ID
	case "<template>":
		r.template = r.build(client.TemplateSpec{Name: name})
		id = r.template.ID
	case "<reserved>":
		var reserved struct{ TemplateID, BuildID string }
		r.want(202, "POST", "/v3/templates", `{"name":"`+name+`"}`).into(&reserved)
		id = reserved.TemplateID + "/builds/" + reserved.BuildID
	case "<upload>":
		id = "upload-" + name
		r.want(204, "PUT", "/warren/v1/uploads/"+id, "x")
	case "<image>":
		id = "registry.test/" + name + ":1"
		r.store.Publish(id, imageOf("layer"))
		r.create(id)
		id = url.PathEscape(id)
	case "<dockerimage>":
		id = must(r.PutDockerImage(r.ctx, client.DockerImage{ID: imageOf(name).Digest, Source: "base"})).ID
	case "<registry>":
		id = must(r.PutRegistry(r.ctx, name+".test", client.RegistryCredentials{IdentityToken: "t"})).Host
	case "<pool>":
		id = must(r.CreatePool(r.ctx, client.PoolSpec{Name: name, TemplateID: r.make("<template>")})).ID
	case "<policy>":
		id = must(r.CreateSnapshotPolicy(r.ctx, client.SnapshotPolicySpec{Name: name})).ID
	case "<secret>":
		id = must(r.CreateSecret(r.ctx, client.SecretSpec{Name: name, Value: "v"})).ID
	case "<volume>":
		id = r.volume(name).ID
	case "<sandbox>":
		id = r.create("base").ID
	case "<paused>":
		id = r.pause(r.create("base").ID).ID
	case "<snapshot>":
		id = r.snapshot(r.create("base").ID, "").ID
	default:
		r.t.Fatalf("there is no way to make a %s", kind)
	}
	r.ids = append(r.ids, id)
	return id
}

func TestEveryRouteRefusesWhoeverMayNotCallIt(t *testing.T) {
	c := startCluster(t)
	roles := []client.Role{user, operator, admin}
	keys := map[client.Role]string{}
	for _, role := range roles {
		keys[role] = c.newKey("default", role).Secret
	}
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "other"}))
	other, revoked := c.newKey("other", admin).Secret, c.newKey("default", admin)
	must(c.as(revoked).Teams(c.ctx))
	check(t, c.RevokeKey(c.ctx, revoked.ID))

	router, untested := api.New(api.Config{}), map[string]bool{}
	check(t, router.Walk(func(route *mux.Route, _ *mux.Router, _ []*mux.Route) error {
		for _, method := range must(route.GetMethods()) {
			untested[method+" "+must(route.GetPathTemplate())] = true
		}
		return nil
	}))

	made, kinds := &records{cluster: c}, regexp.MustCompile(`<\w+>`)
	for _, rc := range routeCases {
		call, answer, fails := strings.Cut(kinds.ReplaceAllStringFunc(rc.call, made.make), " -> ")
		method, rest, _ := strings.Cut(call, " ")
		path, body, _ := strings.Cut(rest, " ")
		var match mux.RouteMatch
		if router.Match(must(http.NewRequestWithContext(c.ctx, method, path, nil)), &match); match.MatchErr != nil {
			t.Errorf("%s: %v", rc.call, match.MatchErr)
			continue
		}
		delete(untested, method+" "+must(match.Route.GetPathTemplate()))

		refused := func(who, key string, statuses ...int) {
			if res := c.send(method, path, body, "X-API-Key", key); !slices.Contains(statuses, res.status) {
				t.Errorf("%s with %s: got %d %s, want %v", rc.call, who, res.status, res.body, statuses)
			}
		}
		served := func(who, key string) string {
			res := c.send(method, path, body, "X-API-Key", key)
			if fails && fmt.Sprint(res.status) != answer || !fails && res.status/100 != 2 {
				t.Errorf("%s with %s: got %d %s", rc.call, who, res.status, res.body)
			}
			return res.body
		}
		switch rc.scope {
		case public:
			served("no key", "")
			continue
		case token:
			for who, key := range map[string]string{"no key": "", "a revoked key": revoked.Secret, "an admin's key": c.key, "another team's key": other} {
				refused(who, key, 401, 403)
			}
			continue
		case object:
			refused("another team's key", other, 404)
		case whole:
			refused("another team's key", other, 403)
		case own:
			shown := served("another team's key", other)
			if i := slices.IndexFunc(made.ids, func(id string) bool { return strings.Contains(shown, id) }); i >= 0 {
				t.Errorf("%s shows %s to another team", rc.call, made.ids[i])
			}
		}
		refused("no key", "", 401)
		refused("a revoked key", revoked.Secret, 401)
		for _, role := range roles[:slices.Index(roles, rc.least)] {
			refused("the role "+string(role), keys[role], 403)
		}
		// This shows that the call is a good one, so that the refusals were for the key alone.
		served("the least role", keys[rc.least])
	}
	for route := range untested {
		t.Errorf("%s is not in routeCases", route)
	}
}
