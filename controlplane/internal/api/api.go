// Package api serves Warren's own HTTP API under /warren/v1/, and E2B's control API at the root.
// Reads come from the local replica of the state, and changes go through the leader.
package api

import (
	"context"
	"log/slog"
	"net/http"
	"net/url"

	"github.com/gorilla/mux"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/rpc"
)

// Config holds what the API works with.
type Config struct {
	Store *state.Store
	Fleet *fleet.Fleet
	// Leader returns the leader, after waiting briefly if there is none.
	Leader func(context.Context) (*leader.Leader, error)
	// Stopping ends when the server begins to shut down, and long polls with it.
	Stopping context.Context
	// Domain is the one under which sandboxes' ports are reached. It may be empty.
	Domain string
	Logger *slog.Logger
}

type api struct {
	Config
}

// request is an authenticated request.
type request struct {
	*http.Request
	w    http.ResponseWriter
	team string
	// leader is nil for a GET.
	leader *leader.Leader
}

// param returns a variable of the route's path.
func (r request) param(name string) string {
	value, _ := url.PathUnescape(mux.Vars(r.Request)[name]) // the server has checked the escapes
	return value
}

// reply is a successful answer. Its body is sent as JSON, unless it is nil.
type reply struct {
	status int
	body   any
}

var noContent = reply{status: http.StatusNoContent}

// route is a route that needs an API key.
type route struct {
	method, path string
	serve        func(request) (reply, error)
}

// New returns the handler of both APIs.
func New(cfg Config) http.Handler {
	a := &api{cfg}
	router := mux.NewRouter().UseEncodedPath().SkipClean(true)
	router.HandleFunc("/health", a.health).Methods(http.MethodGet, http.MethodHead)
	router.HandleFunc(signedUploadPath, a.putSignedUpload).Methods(http.MethodPut)
	for _, rt := range a.buildRoutes() {
		router.Handle("/warren/v1"+rt.path, a.handle(rt)).Methods(rt.method)
	}
	for _, rt := range a.e2bTemplateRoutes() {
		router.Handle(rt.path, a.handle(rt)).Methods(rt.method)
	}
	for _, rt := range a.warrenRoutes() {
		router.Handle("/warren/v1"+rt.path, a.handle(rt)).Methods(rt.method)
	}
	for _, rt := range a.e2bRoutes() {
		router.Handle(rt.path, a.handle(rt)).Methods(rt.method)
	}
	for _, rt := range refusedRoutes() {
		router.Handle(rt.path, a.handle(rt)).Methods(rt.method)
	}
	unknown := func(status int) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			a.fail(w, r, statusErrorf(status, "unknown_route", "Warren does not serve %s %.200q", r.Method, r.URL.Path))
		}
	}
	router.NotFoundHandler, router.MethodNotAllowedHandler = unknown(http.StatusNotFound), unknown(http.StatusMethodNotAllowed)
	return router
}

func (a *api) handle(rt route) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		answer, err := a.serve(rt, request{Request: r, w: w})
		if err != nil {
			a.fail(w, r, err)
			return
		}
		writeJSON(w, answer.status, answer.body)
	}
}

func (a *api) serve(rt route, r request) (_ reply, err error) {
	secret := r.Header.Get("X-API-Key")
	if secret == "" {
		return reply{}, statusErrorf(http.StatusUnauthorized, "", "the X-API-Key header is missing")
	}
	key, ok := a.Store.View().KeyByHash(ids.Hash(secret))
	if !ok {
		return reply{}, statusErrorf(http.StatusUnauthorized, "", "the API key is not valid")
	}
	if r.team = key.Team; r.Method != http.MethodGet {
		if r.leader, err = a.Leader(r.Context()); err != nil {
			return reply{}, err
		}
	}
	return rt.serve(r)
}

func (a *api) health(w http.ResponseWriter, r *http.Request) {
	l, err := a.Leader(r.Context())
	if err == nil {
		err = l.Health()
	}
	if err != nil {
		a.fail(w, r, rpc.Errorf(rpc.Unavailable, "%v", err))
		return
	}
	writeJSON(w, http.StatusOK, map[string]string{"status": "ok"})
}
