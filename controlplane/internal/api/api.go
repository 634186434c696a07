// Package api serves Warren's own HTTP API under /warren/v1/, and E2B's control API at the root.
// It runs on a leader that a majority has just confirmed, so what it reads is linearizable.
package api

import (
	"cmp"
	"context"
	"iter"
	"log/slog"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/gorilla/mux"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/keyring"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// ownPrefix begins the paths of Warren's own API.
const ownPrefix = "/warren/v1"

// unknownRoute stands for the path of a request that no route matches.
const unknownRoute = "unknown"

// Config holds what the API works with.
type Config struct {
	Store   *state.Store
	Archive *archive.Archive
	Fleet   *fleet.Fleet
	Keys    *keyring.Ring
	Cluster Cluster
	// Leader returns the leader, after waiting briefly if there is none.
	Leader func(context.Context) (*leader.Leader, error)
	// Stopping ends when the server begins to shut down, and long polls with it.
	Stopping context.Context
	// Domain is the one under which sandboxes' ports are reached. It may be empty.
	Domain string
	Logger *slog.Logger
	// Metrics may be nil.
	Metrics prometheus.Registerer
	// MaxRequests bounds the requests in progress: reads, deletes and other changes each.
	MaxRequests int
}

// api has what all routes share: authentication, bounds and accounting.
type api struct {
	Config
	gates   map[lane]*gate
	metrics metrics
}

// The handlers, by subject. Package client defines the bodies and statuses of Warren's own.
type (
	sandboxAPI  struct{ *api } // sandboxes and snapshots
	declaredAPI struct{ *api } // templates, builds, images, pools, policies and volumes
	clusterAPI  struct{ *api } // nodes, hosts, the store, teams and keys
	e2bAPI      struct{ *api } // all of E2B's routes
)

// request is an authenticated request.
type request struct {
	*http.Request
	w      http.ResponseWriter
	id     string
	key    state.Key
	team   string
	leader *leader.Leader
	// audited says that the request was let in to change something.
	audited bool
	results *[]string
}

// param returns a variable of the route's path.
func (r request) param(name string) string {
	value, _ := url.PathUnescape(mux.Vars(r.Request)[name]) // the server has checked the escapes
	return value
}

// reply is a successful answer. Its body is sent as JSON, unless it is nil. The zero reply says
// that the handler has answered by itself.
type reply struct {
	status int
	body   any
}

var noContent = reply{status: http.StatusNoContent}

type route struct {
	method, path string
	least        role
	serve        func(request) (reply, error)
}

// routes lists every route but the health check. The first that matches a request serves it.
func (a *api) routes() []route {
	declared, cluster, e2b := declaredAPI{a}, clusterAPI{a}, e2bAPI{a}
	own := slices.Concat(
		sandboxAPI{a}.sandboxRoutes(),
		recordAPI{a}.recordRoutes(),
		declared.declaredRoutes(), declared.buildRoutes(), declared.volumeRoutes(), declared.dockerRoutes(), declared.secretRoutes(),
		cluster.accessRoutes(), cluster.clusterRoutes(), cluster.hostRoutes(),
		cluster.activityRoutes(),
	)
	for i := range own {
		own[i].path = ownPrefix + own[i].path
	}
	return slices.Concat(own, e2b.e2bTemplateRoutes(), e2b.e2bRoutes(), e2b.e2bVolumeRoutes(), e2b.e2bSecretRoutes())
}

// New returns the handler of both APIs.
func New(cfg Config) *mux.Router {
	a := &api{Config: cfg, gates: map[lane]*gate{}}
	for _, name := range []lane{reads, deletes, changes} {
		a.gates[name] = &gate{limit: cmp.Or(cfg.MaxRequests, DefaultMaxRequests), teams: map[string]int{}}
	}
	a.register()
	router := mux.NewRouter().UseEncodedPath().SkipClean(true)
	router.HandleFunc("/health", a.health).Methods(http.MethodGet, http.MethodHead)
	for _, rt := range a.routes() {
		if rt.least == 0 {
			panic(rt.method + " " + rt.path + " does not say who may call it")
		}
		router.Handle(rt.path, a.handle(rt)).Methods(rt.method)
	}
	unknown := func(status int) http.HandlerFunc {
		return a.handle(route{"other", unknownRoute, anyone, func(r request) (reply, error) {
			return reply{}, statusErrorf(status, "unknown_route", "Warren does not serve %s %.200q", r.Method, r.URL.Path)
		}})
	}
	router.NotFoundHandler, router.MethodNotAllowedHandler = unknown(http.StatusNotFound), unknown(http.StatusMethodNotAllowed)
	return router
}

func (a *api) handle(rt route) http.HandlerFunc {
	return func(w http.ResponseWriter, raw *http.Request) {
		id, began := requestID(raw), time.Now()
		w.Header().Set(rpc.HeaderRequestID, id)
		r := request{Request: raw.WithContext(rpc.WithRequestID(raw.Context(), id)), w: w, id: id, results: new([]string)}
		answer, err := a.serve(rt, &r)
		if err != nil {
			a.account(rt, r, began, wireError(err).Code, err)
			fail(w, rt.reword(err))
			return
		}
		a.reportPhases(r)
		if a.account(rt, r, began, cmp.Or(answer.status, http.StatusOK), nil); answer.status != 0 {
			writeJSON(w, answer.status, answer.body)
		}
	}
}

// serve completes r, and calls the route if the caller may and there is room.
func (a *api) serve(rt route, r *request) (_ reply, err error) {
	if rt.least != anyone {
		if r.key, err = a.authenticate(rt.least, *r); err != nil {
			return reply{}, err
		}
		r.team = r.key.Team
	}
	gate := a.gates[laneOf(rt.method)]
	if err := gate.enter(r.team); err != nil {
		return reply{}, err
	}
	defer gate.leave(r.team)
	if rt.least == anyone {
		if err := rt.checkQuery(r.Request); err != nil && rt.path != unknownRoute {
			// These are the routes of volumes' contents, where an error's code is a string.
			return reply{http.StatusBadRequest, map[string]string{"code": "400", "message": err.Error()}}, nil
		}
		return rt.serve(*r)
	}
	if r.leader, err = a.Leader(r.Context()); err != nil {
		return reply{}, err
	}
	if r.audited = laneOf(rt.method) != reads; r.audited {
		r.leader = r.leader.For(r.Context(), r.id)
	}
	// This comes after the leader is known, so that a refusal is in the audit log.
	if err := cmp.Or(rt.least.check(r.key), rt.checkQuery(r.Request)); err != nil {
		return reply{}, err
	}
	return rt.serve(*r)
}

func (a *api) health(w http.ResponseWriter, r *http.Request) {
	l, err := a.Leader(r.Context())
	if err == nil {
		err = l.Builds.Health()
	}
	if err != nil {
		fail(w, rpc.Errorf(rpc.Unavailable, "%v", err))
		return
	}
	writeJSON(w, http.StatusOK, map[string]string{"status": "ok"})
}

func ok(body any) reply { return reply{http.StatusOK, body} }

// whole converts a listing that has a single page.
func whole[R, W any](records iter.Seq[R], wire func(R) W) client.Page[W] {
	items := []W{}
	for r := range records {
		items = append(items, wire(r))
	}
	return client.Page[W]{Items: items}
}
