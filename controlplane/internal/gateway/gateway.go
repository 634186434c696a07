// Package gateway carries clients' HTTP traffic to the guests that it is meant for.
//
// It shares a listener with the API. It checks every token itself, so a guest needs none, and it
// checks them before it wakes a paused sandbox.
package gateway

import (
	"log"
	"log/slog"
	"net/http"
	"strings"
)

// Config configures a gateway.
type Config struct {
	Directory Directory
	// Domain is the parent of the hosts "<port>-<sandbox>.<domain>". A port in it is ignored. If
	// it is empty, any parent will do.
	Domain string
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

type gateway struct {
	directory Directory
	domain    string
	api       http.Handler
	log       *slog.Logger
	proxyLog  *log.Logger
	// searches holds a token for each search for a signature's sandbox that is under way.
	searches chan struct{}
	recent   recent
}

// New returns a handler that serves sandbox traffic and passes every other request to api.
func New(config Config, api http.Handler) http.Handler {
	logger := config.Logger
	if logger == nil {
		logger = slog.Default()
	}
	return &gateway{
		directory: config.Directory,
		domain:    strings.ToLower(withoutPort(config.Domain)),
		api:       api,
		log:       logger,
		// A stream that breaks because its sandbox ended is routine.
		proxyLog: slog.NewLogLogger(logger.Handler(), slog.LevelDebug),
		searches: make(chan struct{}, maxSearches),
	}
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	to, err := g.targetOf(r)
	switch {
	case err != nil:
		g.fail(w, r, to, err)
	case isAgentPreflight(r, to):
		allowPreflight(w, r)
	case to == target{}:
		g.api.ServeHTTP(w, r)
	default:
		if err := g.serve(w, r, &to); err != nil {
			g.fail(w, r, to, err)
		}
	}
}

// serve completes to, and proxies the request if it is let in. It has written nothing if it fails.
func (g *gateway) serve(w http.ResponseWriter, r *http.Request, to *target) (err error) {
	if err := refuseServiceWorker(r, *to); err != nil {
		return err
	}
	if to.sandbox == "" {
		if to.sandbox, err = g.findSigner(r); err != nil {
			return err
		}
	}
	sandbox, err := g.directory.Lookup(r.Context(), to.sandbox)
	if err != nil {
		return err
	}
	to.owner = tokenMatches(r.Header.Get(headerAccessToken), sandbox.AccessToken)
	wake, err := admit(r, *to, sandbox)
	if err != nil {
		return err
	}
	if to.agent() && wake {
		g.recent.add(strings.Clone(to.sandbox), sandbox.AccessToken) // the ID can be part of a long header
	}
	route, err := g.directory.Route(r.Context(), to.sandbox, RouteOptions{Wake: wake})
	if err != nil {
		return err
	}
	return (&exchange{gateway: g, to: *to, sandbox: sandbox, route: route, wake: wake}).run(w, r)
}
