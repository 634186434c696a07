package controlplane

import (
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/archive"
	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/gateway"
	"github.com/warren-vm/warren/controlplane/internal/keyring"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/leader/images"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/pki"
)

// electionWait is how long a request waits for there to be a leader.
const electionWait = 5 * time.Second

// node ties one replica to its log, its hosts and, while it leads, its leader.
type node struct {
	cfg    Config
	store  *state.Store
	stream *consensus.Stream
	raft   *consensus.Node
	// archive has the records of sandboxes.
	archive *archive.Archive
	keys    *keyKeeper

	// identity is set before ready is closed, and the fields below it with it.
	identity *pki.Identity
	fleet    *fleet.Fleet
	hosts    *hostLinks
	// peers reaches the other nodes.
	peers *http.Transport

	// ready is closed when the node can serve: at once, or in a cluster of one when it leads.
	ready    chan struct{}
	setReady func()
	// hasSecrets says that this process has seen to admin.key and join.token.
	hasSecrets bool

	// requests is held for reading by each request to the API, which can outlast its connection.
	requests sync.RWMutex
	// stopping makes other nodes keep their users' requests for the next leader.
	stopping atomic.Bool
	// membership is held through each change of the set of nodes.
	membership sync.Mutex

	mu      sync.Mutex
	current *leader.Leader
	// elected is raised when current is set.
	elected await.Signal
}

// raftDir holds the log and the identity. A node that has lost the one must not come back under the other.
func raftDir(dataDir string) string { return filepath.Join(dataDir, "raft") }

func openNode(ctx context.Context, cfg Config, address string) (*node, error) {
	n := &node{cfg: cfg, store: state.NewStore(), stream: consensus.NewStream(address), ready: make(chan struct{})}
	n.setReady = sync.OnceFunc(func() { close(n.ready) })
	identity, err := loadOrJoin(ctx, cfg)
	if err != nil {
		return nil, err
	}
	ring, err := keyring.Open(keyPath(cfg.DataDir), n.store)
	if err != nil {
		return nil, err
	}
	n.keys = &keyKeeper{cfg: cfg, ring: ring, store: n.store, membership: &n.membership}
	n.keys.leads = func() bool {
		l, _ := n.leading()
		return l != nil
	}
	if identity != nil {
		n.setIdentity(identity)
	}
	// The archive goes by the indexes of this log, so it lies beside it.
	n.archive = archive.New(archive.Config{
		Dir: filepath.Join(raftDir(cfg.DataDir), "records"), Keep: cfg.KeepRecords, MaxBytes: int64(cfg.MaxRecordsMB) << 20, Logger: cfg.Logger,
	}, n.store.View())
	if n.raft, err = consensus.Open(raftDir(cfg.DataDir), n.store, n.archive, n.stream, cfg.Logger); err != nil {
		return nil, err
	}
	n.keys.raft = n.raft
	if err := n.checkOwnAddress(); err != nil {
		return nil, errors.Join(err, n.close())
	}
	if identity != nil && !n.raft.Alone() {
		n.setReady()
	}
	return n, nil
}

func (n *node) setIdentity(id *pki.Identity) {
	id.Removed = func(name string) bool { return n.store.View().Members().Removed(name) }
	n.identity, n.fleet, n.peers = id, fleet.New(id.HostTLS), gateway.NewTransport(id.ClientTLS())
	id.AdmitUnendorsedHost, n.keys.identity, n.keys.peers = n.keys.admitUnendorsedHost, id, n.peers
	n.hosts = newHostLinks(n.store, id)
	if n.cfg.dial != nil {
		n.peers.DialContext, n.stream.DialContext = n.cfg.dial, n.cfg.dial
	}
	n.stream.SetIdentity(id)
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
	if n.identity != nil {
		n.fleet.Close()
		n.hosts.close()
		n.peers.CloseIdleConnections()
	}
	// Raft goes last: once it has stopped, it never answers a command that a request has given it.
	n.requests.Lock()
	defer n.requests.Unlock()
	return n.raft.Close()
}

// lead lasts for one term.
func (n *node) lead(ctx context.Context, number uint64) error {
	if err := n.bootstrap(ctx); err != nil {
		return err
	}
	l, err := leader.New(ctx, number, leader.Config{
		Config: term.Config{
			Store: n.store, Log: n.raft, Fleet: n.fleet, Keys: n.keys.ring, Logger: n.cfg.Logger,
			HostTimes: term.HostTimes{Lease: n.cfg.HostLease, LostAfter: n.cfg.HostLostAfter},
		},
		Images:       images.Limits{TrustTags: n.cfg.TrustTags, Keep: n.cfg.KeepImages, Max: n.cfg.MaxImages, MemoryMiB: n.cfg.ImageMemoryMB},
		CollectGrace: n.cfg.CollectGrace,
		Archive:      n.archive,
	})
	if err != nil {
		return err
	}
	n.setLeader(l)
	defer n.setLeader(nil)
	n.setReady()
	n.cfg.Logger.Info("leading", "node", n.raft.ID, "term", number)
	l.Run()
	return nil
}

func (n *node) setLeader(l *leader.Leader) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.current = l
	n.elected.Raise()
}

// leading returns the leader that this node runs, if any. It may have been deposed.
func (n *node) leading() (_ *leader.Leader, elected <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.current, n.elected.Next()
}

// leader is for handlers behind atLeader, which has confirmed the leadership.
func (n *node) leader(context.Context) (*leader.Leader, error) {
	if l, _ := n.leading(); l != nil {
		return l, nil
	}
	return nil, consensus.ErrNotLeader
}

// findLeader says who leads. If that is this node, a majority has confirmed it during the call, and
// the Leader is not nil. It waits out an election, but not one that has already taken too long.
func (n *node) findLeader(ctx context.Context, deadline time.Time) (*leader.Leader, consensus.Leadership, error) {
	for {
		l, elected := n.leading()
		led := n.raft.Leader()
		wait := time.Until(deadline)
		switch led.ID {
		case "":
			wait = min(wait, time.Until(led.Since.Add(electionWait)))
		case n.raft.ID:
			if l != nil && n.raft.Confirm(ctx) == nil {
				if again, _ := n.leading(); again == l {
					return l, led, nil
				}
			}
		default:
			return nil, led, nil
		}
		select {
		case <-elected:
		case <-led.Changed:
		case <-time.After(wait):
			return nil, led, consensus.ErrNotLeader
		case <-ctx.Done():
			return nil, led, ctx.Err()
		}
	}
}
