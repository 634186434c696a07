// Package docker serves the Docker Engine API, and makes each container a sandbox.
//
// It is a client of Warren's public API with the user's key. Containers and images are recorded in
// the cluster, so a restart loses only what a restart of Docker loses: the records of execs.
package docker

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/cli/docker/images"
	"github.com/warren-vm/warren/controlplane/client"
)

// idleConnections are kept open to the cluster, since a harness has many calls under way at once.
const idleConnections = 256

// Config says which cluster an endpoint stands for.
type Config struct {
	// Cluster's HTTPClient is replaced by the endpoint's own.
	Cluster client.Config
	// Owner marks the containers that this endpoint creates. An endpoint with the same owner
	// publishes their ports again, and RemoveOwned removes them.
	Owner  string
	Logger *slog.Logger
}

// Server is one endpoint.
type Server struct {
	api   *client.Client
	http  *http.Client
	owner string
	log   *slog.Logger

	// life ends with Close, which then waits for the goroutines of background.
	life       context.Context
	end        context.CancelFunc
	background sync.WaitGroup

	// creating is held for reading by each create, which goes on even if its client has left.
	creating sync.RWMutex

	containers *containers
	execs      *execs
	images     *images.Store
	ports      *ports
}

// New returns an endpoint that needs Close. It makes no request.
func New(cfg Config) (*Server, error) {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, MaxIdleConnsPerHost: idleConnections, DisableCompression: true}
	// HTTP/2 cannot carry a tunnel to a port, and would let one stalled stream hold up the others.
	transport.Protocols = new(http.Protocols)
	transport.Protocols.SetHTTP1(true)
	s := &Server{owner: cfg.Owner, log: cfg.Logger, http: &http.Client{
		Transport: transport,
		// Following a redirect would hand the key to another server.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	cfg.Cluster.HTTPClient = s.http
	var err error
	if s.api, err = client.New(cfg.Cluster); err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancel(context.Background())
	s.containers, s.execs = newContainers(s), &execs{Server: s, byID: map[string]*exec{}}
	s.images, s.ports = images.NewStore(s.api, s.imagesInUse), newPorts(s)
	return s, nil
}

// Routes lists every route of the Engine API, served or refused.
func (s *Server) Routes() []engine.Route {
	return slices.Concat(s.systemRoutes(), s.execs.routes(), s.archiveRoutes(), s.commitRoutes(), s.containerRoutes(), s.images.Routes(), refusedRoutes())
}

// Serve answers on the listener until ctx ends, and then closes it. Containers go on running.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	routes := engine.NewHandler(s.Routes())
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.HasSuffix(r.URL.Path, "/containers/create") {
				s.creating.RLock()
				defer s.creating.RUnlock()
			}
			routes.ServeHTTP(w, r)
		}),
		BaseContext: func(net.Listener) context.Context { return s.life },
		ErrorLog:    slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
	}
	s.background.Go(func() { s.containers.tend(s.life) })
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// Close ends the calls in progress, and closes the published ports.
func (s *Server) Close() {
	s.end()
	s.background.Wait()
	s.ports.closeAll()
	s.http.CloseIdleConnections()
}

// RemoveOwned removes the containers that have this endpoint's owner. Call it after Serve has returned.
func (s *Server) RemoveOwned(ctx context.Context) error {
	// The first round makes room, for which a create that is still under way may be waiting.
	if err := s.containers.removeOwned(ctx); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, s.end)()
	s.creating.Lock()
	defer s.creating.Unlock()
	return s.containers.removeOwned(ctx)
}
