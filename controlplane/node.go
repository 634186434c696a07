package controlplane

import (
	"context"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/internal/rpc"
)

const (
	// electionWait is how long a request waits for there to be a leader.
	electionWait = 5 * time.Second
	// maxJoinBytes bounds a request from a caller that has proved nothing yet.
	maxJoinBytes = 16 << 10
)

// node ties one replica to its log, its hosts and, while it leads, its leader.
type node struct {
	cfg    Config
	store  *state.Store
	stream *consensus.Stream
	raft   *consensus.Node

	// ready is closed once the fields below it are set.
	ready     chan struct{}
	authority *pki.Authority
	identity  *pki.Identity
	fleet     *fleet.Fleet

	// requests is held for reading by each request to the API, which can outlast its connection.
	requests sync.RWMutex

	mu      sync.Mutex
	current *leader.Leader
	// elected is closed when current is next set.
	elected chan struct{}
}

func openNode(cfg Config, clusterAddr net.Addr) (_ *node, err error) {
	n := &node{cfg: cfg, store: state.NewStore(), stream: consensus.NewStream(clusterAddr), ready: make(chan struct{}), elected: make(chan struct{})}
	n.raft, err = consensus.Open(filepath.Join(cfg.DataDir, "raft"), n.store, n.stream, cfg.Logger)
	return n, err
}

// track makes close wait for the handler's requests.
func (n *node) track(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n.requests.RLock()
		defer n.requests.RUnlock()
		h.ServeHTTP(w, r)
	})
}

func (n *node) close() error {
	if n.fleet != nil {
		n.fleet.Close()
	}
	n.requests.Lock()
	defer n.requests.Unlock()
	return n.raft.Close()
}

// lead lasts for one term.
func (n *node) lead(ctx context.Context, term uint64) error {
	if n.fleet == nil {
		if err := n.bootstrap(); err != nil {
			return err
		}
		n.fleet = fleet.New(n.identity.HostTLS)
		close(n.ready)
	}
	l, err := leader.New(ctx, term, leader.Config{
		Store: n.store, Log: n.raft, Fleet: n.fleet, Logger: n.cfg.Logger,
		Images: leader.ImageLimits{TrustTags: n.cfg.TrustTags, Keep: n.cfg.KeepImages, Max: n.cfg.MaxImages},
	})
	if err != nil {
		return err
	}
	n.setLeader(l)
	defer n.setLeader(nil)
	l.Run()
	return nil
}

func (n *node) setLeader(l *leader.Leader) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.current = l
	close(n.elected)
	n.elected = make(chan struct{})
}

func (n *node) leader(ctx context.Context) (*leader.Leader, error) {
	for {
		n.mu.Lock()
		l, elected := n.current, n.elected
		n.mu.Unlock()
		if l != nil {
			return l, nil
		}
		select {
		case <-elected:
		case <-time.After(electionWait):
			return nil, consensus.ErrNotLeader
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

type hostKey struct{}

// clusterHandler serves hosts. Only joining needs no certificate.
func (n *node) clusterHandler() http.Handler {
	open, members := http.NewServeMux(), http.NewServeMux()
	pki.Join.Handle(open, n.join)
	hostrpc.SendReport.Handle(members, n.report)
	hostrpc.ReadLogin.Handle(members, n.readLogin)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == string(pki.Join) {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(headerTimeout))
			r.Body = http.MaxBytesReader(w, r.Body, maxJoinBytes)
			open.ServeHTTP(w, r)
		} else if host, ok := pki.Peer(r.TLS, pki.Host); ok {
			members.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), hostKey{}, host)))
		} else {
			rpc.WriteError(w, rpc.Errorf(rpc.Denied, "this call needs a host's certificate"))
		}
	})
}

func (n *node) join(_ context.Context, req pki.JoinRequest) (pki.JoinReply, error) {
	if cluster, _ := n.store.View().Cluster(); !slices.Contains(cluster.JoinTokenHashes, ids.Hash(req.Token)) {
		return pki.JoinReply{}, rpc.Errorf(rpc.Denied, "the join token is not valid")
	}
	_, reply, err := n.authority.Admit(req)
	return reply, err
}

func (n *node) report(ctx context.Context, r hostrpc.Report) (rpc.Empty, error) {
	if _, _, err := net.SplitHostPort(r.Address); err != nil {
		return rpc.Empty{}, rpc.Errorf(rpc.Invalid, "the host's address: %v", err)
	}
	l, err := n.leader(ctx)
	if err != nil {
		return rpc.Empty{}, err
	}
	host, _ := ctx.Value(hostKey{}).(string)
	return rpc.Empty{}, l.Observe(host, r)
}

func (n *node) readLogin(ctx context.Context, ref hostrpc.LoginRef) (hostrpc.RegistryLogin, error) {
	l, err := n.leader(ctx)
	if err != nil {
		return hostrpc.RegistryLogin{}, err
	}
	return l.ReadLogin(ref), nil
}
