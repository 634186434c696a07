// Package controlplane runs one node of Warren's control plane: its API, the gateway to sandboxes,
// the replicated state, and the leader's duties.
package controlplane

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/api"
	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/console"
	"github.com/warren-vm/warren/controlplane/internal/gateway"
	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/internal/relay"
)

// Config says where a node keeps its state and where it listens.
type Config struct {
	// DataDir holds the Raft log. A node that founds a cluster writes admin.key and join.token to it,
	// every node secrets.key, and every start writes addresses.json once the node serves.
	DataDir string
	// Listen is the address of the API and the gateway. The default is 127.0.0.1:8000.
	Listen string
	// ClusterListen is the address for hosts and other nodes. The default is 127.0.0.1:8001.
	ClusterListen string
	// ClusterAdvertise is where other nodes and hosts reach ClusterListen, if not at that address.
	ClusterAdvertise string
	// Join lists cluster addresses of other nodes. With it a new node joins their cluster, by the
	// token in JoinTokenFile. Without it a new node founds a cluster.
	Join          []string
	JoinTokenFile string
	// CertLifetime is how long the certificates of nodes and hosts are valid, by default 30 days.
	// They are renewed after a third of it.
	CertLifetime time.Duration
	// TLSCertFile and TLSKeyFile, if set, make Listen serve TLS.
	TLSCertFile string
	TLSKeyFile  string
	// Domain is the one under which a sandbox's port is reached, as PORT-ID.Domain. It may have a port.
	Domain string
	// TrustTags is how long creating a sandbox of an image uses what its tag last resolved to. The
	// default is 5 minutes.
	TrustTags time.Duration
	// KeepImages is how long an unused image is kept, by default a week. MaxImages is the number
	// past which the least recently used are evicted sooner, by default two million.
	KeepImages time.Duration
	MaxImages  int
	// ImageMemoryMB is the memory of an image's sandbox whose create asks for none, by default 4096.
	ImageMemoryMB int
	// HostLease is how long a host that hears nothing runs the sandboxes whose policy is to restore
	// them, by default 15 seconds. HostLostAfter is the silence after which a host's other sandboxes
	// end, by default 5 minutes.
	HostLease     time.Duration
	HostLostAfter time.Duration
	// CollectGrace is how long collection keeps what nothing refers to, by default an hour.
	CollectGrace time.Duration
	// KeepRecords is how long a sandbox's record outlives it, by default a week. The oldest records go sooner if they
	// would take more than MaxRecordsMB on this node's disk, by default 16,384, or if that disk is short of room.
	KeepRecords  time.Duration
	MaxRecordsMB int
	// MetricsListen, if set, is the address of /metrics, /livez and /readyz, which ask for no key.
	MetricsListen string
	// MaxRequests bounds the API's reads, deletes and other changes in progress, each by itself. One
	// team gets at most half. The default is 8192.
	MaxRequests int
	// Logger defaults to slog.Default().
	Logger *slog.Logger

	// dial, if set, connects to other nodes. Tests partition a cluster with it.
	dial func(ctx context.Context, network, address string) (net.Conn, error)
}

const (
	// drainTimeout is how long a shutdown waits for requests. Streams to sandboxes never end by themselves.
	drainTimeout  = 3 * time.Second
	headerTimeout = 30 * time.Second
	// idleTimeout is longer than any for which an E2B client keeps a connection.
	idleTimeout = 640 * time.Second
)

// Run serves until ctx ends, and then returns nil. Sandboxes keep running without it.
func Run(ctx context.Context, cfg Config) (err error) {
	if cfg.DataDir == "" {
		return errors.New("no data directory was given")
	}
	for _, address := range append([]string{cmp.Or(cfg.ClusterAdvertise, "unset:1")}, cfg.Join...) {
		if host, port, err := net.SplitHostPort(address); err != nil || host == "" || port == "" {
			return fmt.Errorf("%q is not a node's cluster address, such as 10.0.0.1:8001", address)
		}
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	apiTLS, err := loadAPITLS(cfg)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(cfg.DataDir, 0o700); err != nil {
		return err
	}
	var lc net.ListenConfig
	apiListener, err := lc.Listen(ctx, "tcp", cmp.Or(cfg.Listen, "127.0.0.1:8000"))
	if err != nil {
		return fmt.Errorf("listen for the API: %w", err)
	}
	defer apiListener.Close()
	clusterListener, err := lc.Listen(ctx, "tcp", cmp.Or(cfg.ClusterListen, "127.0.0.1:8001"))
	if err != nil {
		return fmt.Errorf("listen for the cluster: %w", err)
	}
	defer clusterListener.Close()

	watcher, stopWatching, err := watch(cfg.MetricsListen)
	if err != nil {
		return err
	}
	defer stopWatching()

	n, err := openNode(ctx, cfg, cmp.Or(cfg.ClusterAdvertise, clusterListener.Addr().String()))
	if err != nil {
		if errors.Is(err, context.Canceled) {
			return nil
		}
		return err
	}
	defer func() { err = errors.Join(err, n.close()) }()

	// The leader outlasts ctx, so that operations in flight can finish while the API drains.
	leading, stopLeading := context.WithCancel(context.WithoutCancel(ctx))
	g, ctx := errgroup.WithContext(ctx)
	g.Go(func() error { return n.raft.Lead(leading, n.lead) })
	g.Go(func() error {
		defer stopLeading()
		select {
		case <-n.ready:
			return n.serve(ctx, apiListener, apiTLS, clusterListener, watcher)
		case <-ctx.Done():
			return nil
		}
	})
	return g.Wait()
}

// loadAPITLS returns nil if the API is to be plain HTTP.
func loadAPITLS(cfg Config) (*tls.Config, error) {
	if (cfg.TLSCertFile == "") != (cfg.TLSKeyFile == "") {
		return nil, errors.New("TLS needs both a certificate and a key")
	}
	if cfg.TLSCertFile == "" {
		return nil, nil
	}
	cert, err := tls.LoadX509KeyPair(cfg.TLSCertFile, cfg.TLSKeyFile)
	if err != nil {
		return nil, fmt.Errorf("load the API's certificate: %w", err)
	}
	return &tls.Config{Certificates: []tls.Certificate{cert}, MinVersion: tls.VersionTLS12}, nil
}

func (n *node) serve(ctx context.Context, apiListener net.Listener, apiTLS *tls.Config, clusterListener net.Listener, watcher *watched) error {
	g, ctx := errgroup.WithContext(ctx)
	apiConfig := api.Config{Cluster: n, Store: n.store, Archive: n.archive, Fleet: n.fleet, Keys: n.keys.ring, Leader: n.leader, Stopping: ctx, Domain: n.cfg.Domain, Logger: n.cfg.Logger}
	apiConfig.Metrics, apiConfig.MaxRequests = watcher.registry, max(0, n.cfg.MaxRequests)
	gatewayConfig := gateway.Config{Directory: directory{n}, Domain: n.cfg.Domain, Logger: n.cfg.Logger}
	routes := n.track(api.New(apiConfig))
	apiServer := n.newServer(gateway.New(gatewayConfig, console.New(n.anywhere(routes))), apiTLS)

	clusterTLS := n.identity.ClusterTLS()
	clusterTLS.NextProtos = []string{consensus.Protocol, "http/1.1"}
	clusterServer := n.newServer(n.withExport(n.clusterHandler(routes)), clusterTLS)
	clusterServer.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){consensus.Protocol: n.stream.ServeConn}

	endpoint := "http://" + apiListener.Addr().String()
	if apiTLS != nil {
		endpoint = "https://" + apiListener.Addr().String()
	}
	watcher.serving.Store(n)
	g.Go(func() error { return serveOn(apiServer, apiListener) })
	g.Go(func() error { return serveOn(clusterServer, clusterListener) })
	g.Go(func() error { return n.keepPlace(ctx) })
	g.Go(func() error { return n.keepRecords(ctx) })
	g.Go(func() error {
		n.keepCertificate(ctx)
		return nil
	})
	g.Go(func() error {
		n.keys.keep(ctx)
		return nil
	})
	g.Go(func() error {
		n.keepTokenFile(ctx)
		return nil
	})
	g.Go(func() error {
		<-ctx.Done()
		n.stopping.Store(true)
		drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTimeout)
		defer cancel()
		_ = apiServer.Shutdown(drain) // Close ends what is left
		n.stepAside(drain)
		return errors.Join(apiServer.Close(), clusterServer.Close())
	})
	g.Go(func() error {
		addresses := map[string]string{"api": endpoint, "cluster": clusterListener.Addr().String(), "node": n.raft.ID, "metrics": watcher.address}
		n.cfg.Logger.Info("serving", "api", endpoint, "cluster", clusterListener.Addr().String(), "node", n.raft.ID)
		return jsonfile.Write(filepath.Join(n.cfg.DataDir, "addresses.json"), addresses, 0o644)
	})
	return g.Wait()
}

// newServer sets no timeout on all reading or writing, which would cut streams to sandboxes.
func (n *node) newServer(h http.Handler, config *tls.Config) *http.Server {
	return &http.Server{
		Handler: relay.LimitBodyTime(h, api.BodyTimeout), TLSConfig: config, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
		ErrorLog: slog.NewLogLogger(n.cfg.Logger.Handler(), slog.LevelWarn),
	}
}

func serveOn(s *http.Server, l net.Listener) (err error) {
	if s.TLSConfig != nil {
		err = s.ServeTLS(l, "", "")
	} else {
		err = s.Serve(l)
	}
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}
