package harness

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/miniotest"
	"github.com/warren-vm/warren/testkit/testnet"
)

// ClusterOptions describe a cluster.
type ClusterOptions struct {
	// Nodes defaults to 3, and Hosts to 2.
	Nodes, Hosts int
	// ServerArgs and HostArgs are added to the command lines of `warren server` and of hostd.
	ServerArgs, HostArgs []string
}

// Cluster is Warren as in production. Each node and each host has a network namespace of its own, the
// store is a MinIO, and nothing restarts a process but the test.
//
// Nodes, hosts and the store share one network, which a partition cuts a member off from. The tests
// reach the nodes' API over another, so they can ask a node that is cut off.
type Cluster struct {
	// Instance has the endpoints of all nodes.
	Instance
	Nodes []*Node
	Hosts []*Host
	Store *miniotest.Server

	// owner is the test that the cluster lasts for.
	owner       testing.TB
	opts        ClusterOptions
	number      int
	members     []*member
	back, front *testnet.LAN
	storeEnv    []string
}

// The last bytes of addresses.
const (
	testsAddress = 1
	firstAddress = 10
)

func (c *Cluster) backIP(last int) string  { return fmt.Sprintf("10.71.%d.%d", c.number, last) }
func (c *Cluster) frontIP(last int) string { return fmt.Sprintf("10.72.%d.%d", c.number, last) }

// StartCluster runs a cluster until the test ends, and returns once it is whole. It costs a cold
// boot, so let subtests share it.
func StartCluster(t testing.TB, opts ClusterOptions) *Cluster {
	t.Helper()
	if Lab() {
		t.Skip("the lab has no MinIO")
	}
	Bin(t, "warren-hostd")
	Bin(t, "warren-guest")
	c := &Cluster{owner: t, opts: opts, number: int(instances.Add(1)), Store: miniotest.Start(t)}
	c.warren, c.dir = Bin(t, "warren"), filepath.Join(testnet.Dir(), fmt.Sprint(c.number))
	c.running = func() bool { return slices.ContainsFunc(c.Nodes, (*Node).Running) }
	var err error
	c.back, err = testnet.NewLAN()
	ensure.NoError(t, err)
	c.front, err = testnet.NewLAN()
	ensure.NoError(t, err)
	t.Cleanup(c.close)
	_, err = c.back.Attach(nil, fmt.Sprint("back", c.number), c.backIP(testsAddress)+"/24")
	ensure.NoError(t, err)
	_, err = c.front.Attach(nil, fmt.Sprint("front", c.number), c.frontIP(testsAddress)+"/24")
	ensure.NoError(t, err)
	c.storeEnv = c.Store.EnvAt(t, c.backIP(testsAddress))

	c.Found(t, c.NewNode(t))
	for range cmp.Or(opts.Nodes, 3) - 1 {
		c.AddNode(t)
	}
	for range cmp.Or(opts.Hosts, 2) {
		c.AddHost(t)
	}
	c.AwaitWhole(t)
	return c
}

func (c *Cluster) close() {
	t := c.owner
	for _, h := range c.Hosts {
		h.Kill(t)
	}
	for _, m := range c.members {
		m.killAll(t)
		showLog(t, m.Name, m.Log())
		_ = m.ns.Close()
	}
	_, _ = c.back.Close(), c.front.Close()
}

// Found starts a node without --join, as the only one that the client and new members know. The key
// stays that of the first founder.
func (c *Cluster) Found(t testing.TB, n *Node) {
	t.Helper()
	c.Nodes = nil
	c.enter(t, n)
}

// AddNode starts a node that joins the cluster.
func (c *Cluster) AddNode(t testing.TB) *Node {
	t.Helper()
	n := c.NewNode(t)
	n.args = append(n.args, "--join", c.clusterAddresses(), "--join-token-file", c.tokenFile(t, n.member, "node"))
	c.enter(t, n)
	return n
}

func (c *Cluster) enter(t testing.TB, n *Node) {
	t.Helper()
	n.Start(t)
	if c.Nodes = append(c.Nodes, n); c.APIKey == "" {
		key, err := os.ReadFile(filepath.Join(n.DataDir, "admin.key"))
		ensure.NoError(t, err)
		c.APIKey = strings.TrimSpace(string(key))
	}
	var endpoints []string
	for _, n := range c.Nodes {
		endpoints = append(endpoints, n.Endpoint)
	}
	c.Endpoint = strings.Join(endpoints, ",")
	c.exports = []string{"WARREN_ENDPOINT=" + c.Endpoint, "WARREN_API_KEY=" + c.APIKey}
	var err error
	n.Client, err = client.New(client.Config{Endpoint: n.Endpoint, APIKey: c.APIKey})
	ensure.NoError(t, err)
	c.Client, err = client.New(client.Config{Endpoint: c.Endpoint, APIKey: c.APIKey})
	ensure.NoError(t, err)
}

// AddHost starts a host that joins the cluster. args are further flags of its hostd.
func (c *Cluster) AddHost(t testing.TB, args ...string) *Host {
	t.Helper()
	h := c.NewHost(t)
	h.Args = slices.Concat(h.Args, []string{"--join-token-file", c.tokenFile(t, h.member, "host")}, args)
	c.Hosts = append(c.Hosts, h)
	h.Start(t)
	Eventually(t, func() error {
		listed, err := c.Client.Hosts(Context(t))
		for _, l := range listed {
			if l.Address == h.Address {
				h.ID = l.ID
				return nil
			}
		}
		return cmp.Or(err, fmt.Errorf("%s has not joined", h.Name))
	})
	return h
}

// tokenFile gets a token as an operator would.
func (c *Cluster) tokenFile(t testing.TB, m *member, role string) string {
	t.Helper()
	path := filepath.Join(m.dir, "token")
	Eventually(t, func() error {
		r := c.Warren(t, "cluster", "token", role)
		if r.Code != 0 {
			return fmt.Errorf("warren cluster token: %s", r.Stderr)
		}
		return os.WriteFile(path, []byte(r.Stdout), 0o600)
	})
	return path
}

func (c *Cluster) clusterAddresses() string {
	var addresses []string
	for _, n := range c.Nodes {
		addresses = append(addresses, n.Address)
	}
	return strings.Join(addresses, ",")
}

// Leader waits until a node leads, and returns it.
func (c *Cluster) Leader(t testing.TB) (leader *Node) {
	t.Helper()
	Eventually(t, func() error {
		listed, err := c.Client.Nodes(Context(t))
		for _, n := range c.Nodes {
			if slices.ContainsFunc(listed, func(l client.Node) bool { return l.ID == n.ID && l.Role == client.NodeLeader }) {
				leader = n
				return nil
			}
		}
		return cmp.Or(err, fmt.Errorf("none of %+v is a leader that the test knows", listed))
	})
	return leader
}

// Follower returns a node that runs and does not lead.
func (c *Cluster) Follower(t testing.TB) *Node {
	t.Helper()
	leader := c.Leader(t)
	i := slices.IndexFunc(c.Nodes, func(n *Node) bool { return n != leader && n.Running() })
	if i < 0 {
		t.Fatal("the cluster has no follower")
	}
	return c.Nodes[i]
}

// Host returns the host with an ID, such as a sandbox's.
func (c *Cluster) Host(t testing.TB, id string) *Host {
	t.Helper()
	i := slices.IndexFunc(c.Hosts, func(h *Host) bool { return h.ID == id })
	if i < 0 {
		t.Fatalf("the cluster has no host %q", id)
	}
	return c.Hosts[i]
}

// AwaitWhole waits until every node has a vote and serves, every host that runs is ready, and `base`
// can start.
func (c *Cluster) AwaitWhole(t testing.TB) {
	t.Helper()
	// The first start converts the image and boots it.
	eventuallyWithin(t, 3*waitLimit(), func() error {
		ctx, cancel := context.WithTimeout(context.Background(), Scale(20*time.Second))
		defer cancel()
		for _, n := range c.Nodes {
			if err := n.Client.Health(ctx); err != nil {
				return fmt.Errorf("%s: %w", n.Name, err)
			}
		}
		nodes, err := c.Client.Nodes(ctx)
		if err != nil || len(nodes) != len(c.Nodes) || slices.ContainsFunc(nodes, func(n client.Node) bool { return !n.Reachable || n.Role == client.NodeJoining }) {
			return cmp.Or(err, fmt.Errorf("the nodes are %+v", nodes))
		}
		hosts, err := c.Client.Hosts(ctx)
		for _, h := range c.Hosts {
			if h.running("hostd") && !slices.ContainsFunc(hosts, func(l client.Host) bool { return l.ID == h.ID && l.Ready }) {
				return cmp.Or(err, fmt.Errorf("%s is not ready: %+v", h.Name, hosts))
			}
		}
		return nil
	})
}

// AwaitHostsKnow waits until every host has stored the node's address.
func (c *Cluster) AwaitHostsKnow(t testing.TB, n *Node) {
	t.Helper()
	for _, h := range c.Hosts {
		Eventually(t, func() error {
			known, err := os.ReadFile(filepath.Join(h.DataDir, "identity", "nodes.json"))
			if err == nil && !strings.Contains(string(known), n.Address) {
				return fmt.Errorf("%s knows only %s", h.Name, known)
			}
			return err
		})
	}
}

// Restore starts a second cluster from a backup's file, on the same store and networks. It has one
// node and one new host, takes no more, and lasts as long as c.
func (c *Cluster) Restore(t testing.TB, file string) *Cluster {
	t.Helper()
	restored := new(*c)
	restored.Hosts = nil
	defer func() { c.members = restored.members }()
	c.owner.Cleanup(func() {
		for _, h := range restored.Hosts {
			h.Kill(c.owner)
		}
	})
	first := restored.NewNode(t)
	restored.running = first.Running
	c.Warren(t, "cluster", "restore", file, "--data-dir", first.DataDir).OK(t)
	restored.Found(t, first)
	restored.AddHost(t)
	return restored
}
