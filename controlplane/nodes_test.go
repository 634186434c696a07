package controlplane_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/simhost"
)

// nodes is a control plane of several nodes in this process. The embedded cluster's client has all
// their endpoints; its raw requests go to the first node, and those of via to any.
type nodes struct {
	*cluster

	mu    sync.Mutex
	all   []*member
	links []link
	turn  int
}

// member is one node. Its addresses stay the same across restarts.
type member struct {
	id, endpoint string
	cfg          controlplane.Config
	// stop is nil unless it runs, and exited receives Run's result.
	stop     func()
	exited   chan error
	isolated bool
}

// link is a connection between two nodes.
type link struct {
	from, to *member
	net.Conn
}

var loopbacks atomic.Int32

// startNodes starts that many nodes and one host. Each configure changes the settings of every node.
func startNodes(t *testing.T, count int, configure ...func(*controlplane.Config)) *nodes {
	t.Parallel()
	n := newNodes(t, &simhost.Store{}, configure...)
	n.found(n.newMember())
	for range count - 1 {
		n.addNode()
	}
	n.host = n.join(simhost.Config{})
	n.awaitHealth()
	return n
}

func newNodes(t *testing.T, store *simhost.Store, configure ...func(*controlplane.Config)) *nodes {
	return &nodes{cluster: &cluster{
		t: t, ctx: t.Context(), store: store, http: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}},
		configure: func(cfg *controlplane.Config) {
			for _, f := range configure {
				f(cfg)
			}
		},
	}}
}

// newMember gives a node an IP address of its own, so that nothing takes its ports while it is down.
func (n *nodes) newMember() *member {
	i := loopbacks.Add(1)
	anyPort := fmt.Sprintf("127.77.%d.%d:0", i/250, i%250+1)
	m := &member{cfg: controlplane.Config{
		DataDir: n.t.TempDir(), Listen: anyPort, ClusterListen: anyPort, Domain: "warren.test",
		Logger: slog.New(slog.NewTextHandler(n.t.Output(), nil)).With("at", i),
	}}
	m.cfg.SetDial(func(ctx context.Context, network, address string) (net.Conn, error) {
		return n.dial(ctx, m, network, address)
	})
	n.configure(&m.cfg)
	n.t.Cleanup(func() { n.crash(m) })
	n.mu.Lock()
	defer n.mu.Unlock()
	n.all = append(n.all, m)
	return m
}

// listenOn gives a node that is down another cluster address.
func (n *nodes) listenOn(m *member, address string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	m.cfg.ClusterListen = address
}

// found starts the first node.
func (n *nodes) found(m *member) {
	n.startNode(m)
	n.dir, n.endpoint = m.cfg.DataDir, m.endpoint
	n.key = n.secret("admin.key")
	n.useAll()
}

// joiner returns a node that will join with the token when it is started.
func (n *nodes) joiner(token string) *member {
	m := n.newMember()
	m.cfg.Join, m.cfg.JoinTokenFile = []string{n.anyAddress()}, filepath.Join(m.cfg.DataDir, "token")
	check(n.t, os.WriteFile(m.cfg.JoinTokenFile, []byte(token), 0o600))
	return m
}

func (n *nodes) nodeToken() string {
	return must(n.CreateJoinToken(n.ctx, client.JoinTokenRequest{Role: "node"})).Token
}

// addNode returns once a new node has its vote.
func (n *nodes) addNode() *member {
	m := n.joiner(n.nodeToken())
	n.startNode(m)
	n.awaitVoter(m)
	n.useAll()
	return m
}

func (n *nodes) awaitVoter(m *member) {
	n.t.Helper()
	eventually(n.t, "the node has a vote", func() bool {
		listed, _ := n.Nodes(n.ctx)
		return slices.ContainsFunc(listed, func(l client.Node) bool {
			return l.ID == m.id && l.Role != client.NodeJoining && l.Reachable && l.Address == m.cfg.ClusterListen
		})
	})
}

func (n *nodes) clientOf(members ...*member) *client.Client {
	var endpoints []string
	for _, m := range members {
		if m.endpoint != "" {
			endpoints = append(endpoints, m.endpoint)
		}
	}
	return must(client.New(client.Config{Endpoint: strings.Join(endpoints, ","), APIKey: n.key, HTTPClient: n.http, MaxRetries: -1}))
}

func (n *nodes) useAll() { n.Client = n.clientOf(n.all...) }

// via returns the cluster as seen through one node.
func (n *nodes) via(m *member) *cluster {
	return &cluster{Client: n.clientOf(m), t: n.t, ctx: n.ctx, dir: n.dir, key: n.key, http: n.http, store: n.store, host: n.host, endpoint: m.endpoint}
}

// launch runs a node, in touch with the others, and does not wait for it.
func (n *nodes) launch(m *member) {
	ctx, cancel := context.WithCancel(context.Background())
	exited, done, cfg := make(chan error, 1), make(chan struct{}), m.cfg
	_ = os.Remove(filepath.Join(cfg.DataDir, "addresses.json"))
	go func() {
		defer close(done)
		exited <- controlplane.Run(ctx, cfg)
	}()
	n.mu.Lock()
	defer n.mu.Unlock()
	m.exited, m.isolated, m.stop = exited, false, func() { n.http.CloseIdleConnections(); cancel(); <-done }
}

// startNode returns once the node serves. It may know of no leader yet.
func (n *nodes) startNode(m *member) {
	n.t.Helper()
	n.launch(m)
	var at struct{ API, Cluster, Node string }
	eventually(n.t, "the node writes its addresses", func() bool {
		if len(m.exited) > 0 {
			n.t.Fatalf("the node exited: %v", <-m.exited)
		}
		data, err := os.ReadFile(filepath.Join(m.cfg.DataDir, "addresses.json"))
		return err == nil && json.Unmarshal(data, &at) == nil
	})
	n.mu.Lock()
	defer n.mu.Unlock()
	if m.id == "" {
		m.id, m.endpoint, m.cfg.Listen = at.Node, at.API, strings.TrimPrefix(at.API, "http://")
	}
	m.cfg.ClusterListen = at.Cluster
}

// stopNode shuts a node down, as SIGTERM does.
func (n *nodes) stopNode(m *member) {
	n.mu.Lock()
	stop := m.stop
	m.stop = nil
	n.mu.Unlock()
	if stop == nil {
		return
	}
	if stop(); len(m.exited) > 0 {
		if err := <-m.exited; err != nil {
			n.t.Errorf("Run: %v", err)
		}
	}
}

// crash stops a node without a word to the others.
func (n *nodes) crash(m *member) {
	n.isolate(m)
	n.stopNode(m)
}

// isolate cuts a node off from the others and from hosts' reports. Its API stays reachable, and it
// can still call hosts.
func (n *nodes) isolate(m *member) {
	n.mu.Lock()
	defer n.mu.Unlock()
	m.isolated = true
	n.links = slices.DeleteFunc(n.links, func(l link) bool {
		if l.from == m || l.to == m {
			_ = l.Close()
		}
		return l.from == m || l.to == m
	})
}

func (n *nodes) heal(m *member) {
	n.mu.Lock()
	defer n.mu.Unlock()
	m.isolated = false
}

func (n *nodes) dial(ctx context.Context, from *member, network, address string) (net.Conn, error) {
	c, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	l := link{from: from, Conn: c}
	for _, m := range n.all {
		// By IP address, since the leader calls a new node before the test has learnt its port.
		if ip, _, _ := strings.Cut(m.cfg.ClusterListen, ":"); strings.HasPrefix(address, ip+":") {
			l.to = m
		}
	}
	if from.isolated || l.to != nil && l.to.isolated {
		return nil, errors.Join(errors.New("the network is partitioned"), c.Close())
	}
	n.links = append(n.links, l)
	return c, nil
}

// up lists the nodes that run and are not isolated.
func (n *nodes) up() []*member {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(n.all), func(m *member) bool { return m.stop == nil || m.isolated || m.id == "" || len(m.exited) > 0 })
}

// anyAddress returns the cluster addresses of the nodes that are up, in turn.
func (n *nodes) anyAddress() string {
	up := n.up()
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.turn++; len(up) == 0 {
		return n.all[0].cfg.ClusterListen
	}
	return up[n.turn%len(up)].cfg.ClusterListen
}

// leader waits until one of the nodes that are up leads, and all of them know it.
func (n *nodes) leader() (leader *member) {
	n.t.Helper()
	eventually(n.t, "there is a leader", func() bool {
		up := n.up()
		for _, m := range up {
			if _, err := n.clientOf(m).Backups(n.ctx); err != nil {
				return false
			}
		}
		listed, _ := n.clientOf(up...).Nodes(n.ctx)
		for _, m := range up {
			if slices.ContainsFunc(listed, func(l client.Node) bool { return l.ID == m.id && l.Role == client.NodeLeader }) {
				leader = m
			}
		}
		return leader != nil
	})
	return leader
}

// followers lists the nodes that are up, other than the leader.
func (n *nodes) followers() []*member {
	leader := n.leader()
	return slices.DeleteFunc(n.up(), func(m *member) bool { return m == leader })
}

// join adds a host whose reports go to each node in turn.
func (n *nodes) join(cfg simhost.Config) *simhost.Host {
	cfg.Dir, cfg.Server, cfg.Token, cfg.Store = n.t.TempDir(), n.anyAddress, n.secret("join.token"), n.store
	h := must(simhost.Join(n.ctx, cfg))
	n.t.Cleanup(h.Down)
	eventually(n.t, "the host is ready", func() bool {
		listed, _ := n.Hosts(n.ctx)
		return slices.ContainsFunc(listed, func(l client.Host) bool { return l.ID == h.ID() && l.Ready })
	})
	return h
}
