package dev

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/flagenv"
	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	// maxMembers bounds the nodes, and the hosts.
	maxMembers = 9
	// lastAddressesFile is what addressesFile held before the present start.
	lastAddressesFile = "addresses.last.json"
)

type host struct {
	dir            string
	volumes, hostd *child
}

// numbered returns the name or the directory of the member with an index, given the first's.
func numbered(first string, index int) string {
	if index == 0 {
		return first
	}
	return fmt.Sprint(first, index+1)
}

// count returns how many members of a kind to run. One that was there before may hold a vote, or the
// only copy of a paused sandbox, so none can be left out.
func count(flag string, wanted int, firstDir string) (int, error) {
	existing := 1
	for i := range maxMembers {
		if _, err := os.Stat(numbered(firstDir, i)); err == nil {
			existing = i + 1
		}
	}
	switch {
	case wanted < 0 || wanted > maxMembers:
		return 0, fmt.Errorf("--%s is %d, and must be from 1 to %d", flag, wanted, maxMembers)
	case wanted != 0 && wanted < existing:
		return 0, fmt.Errorf("%s has %d %s, and cannot run with fewer; choose another --data-dir", filepath.Dir(firstDir), existing, flag)
	}
	return max(wanted, existing), nil
}

func (c *Cluster) launch(ctx context.Context) (err error) {
	store := c.cfg.Store
	if store == "" {
		store = StoreDir(c.cfg.DataDir)
		if err := os.MkdirAll(store, 0o700); err != nil {
			return err
		}
	}
	c.HTTP = ownServerClient()
	// Old nodes come first, since a new one needs their majority.
	var old, added []int
	for i := range c.cfg.Nodes {
		if _, err := os.Stat(filepath.Join(numbered(serverDir(c.cfg.DataDir), i), "raft")); i == 0 || err == nil {
			old = append(old, i)
		} else {
			added = append(added, i)
		}
	}
	var peers []string
	for _, i := range slices.Concat(old, added) {
		address, err := c.launchServer(ctx, i, peers, slices.Contains(added, i))
		if err != nil {
			return err
		}
		peers = append(peers, address)
		if c.Access, c.Client, err = connect(c.cfg.DataDir, c.HTTP); err != nil {
			return err
		}
	}
	if c.cfg.Nodes > 1 {
		if err := c.awaitHostToken(ctx); err != nil {
			return err
		}
	}
	for i := range c.cfg.Hosts {
		c.launchHost(i, peers, store)
	}
	return nil
}

func connect(dataDir string, web *http.Client) (Access, *client.Client, error) {
	access, err := ReadAccess(dataDir)
	if err != nil {
		return access, nil, err
	}
	api, err := client.New(client.Config{Endpoint: access.Endpoints, APIKey: access.APIKey, HTTPClient: web})
	return access, api, err
}

// launchServer returns the node's cluster address once it listens.
func (c *Cluster) launchServer(ctx context.Context, index int, peers []string, isNew bool) (string, error) {
	dir := numbered(serverDir(c.cfg.DataDir), index)
	current, last := filepath.Join(dir, addressesFile), filepath.Join(dir, lastAddressesFile)
	if err := os.Rename(current, last); err != nil && !errors.Is(err, os.ErrNotExist) {
		return "", err
	}
	listen := addresses{API: c.cfg.Listen, Cluster: "127.0.0.1:0"}
	if c.cfg.Nodes > 1 {
		// A node must come back at its last address. With an IP address of its own, nothing else takes its ports meanwhile.
		ip := fmt.Sprintf("127.0.7.%d", index+1)
		listen.Cluster = ip + ":0"
		var before addresses
		_ = jsonfile.Read(last, &before) // the first start has none
		if strings.HasPrefix(before.Cluster, ip+":") {
			listen.Cluster = before.Cluster
		}
		if index > 0 {
			listen.API = ip + ":" + cmp.Or(portOf(before.API), "0")
		}
	}
	var more []string
	if c.cfg.ImageMemoryMB != 0 {
		more = []string{fmt.Sprint("--image-memory-mb=", c.cfg.ImageMemoryMB)}
	}
	if index > 0 {
		token := filepath.Join(dir, "node.token")
		more = append(more, "--join", strings.Join(peers, ","), "--join-token-file", token)
		if isNew {
			if err := c.writeNodeToken(ctx, token); err != nil {
				return "", err
			}
		}
	}
	args := func() []string {
		return append([]string{c.cfg.Warren, "server", "--data-dir", dir, "--listen", listen.API, "--cluster-listen", listen.Cluster}, more...)
	}
	server := c.supervise(numbered("server", index), syscall.SIGTERM, args())
	c.servers = append(c.servers, server)
	var got addresses
	if err := c.await(ctx, func() (done bool, err error) {
		err = jsonfile.Read(current, &got)
		return !errors.Is(err, os.ErrNotExist), err
	}); err != nil {
		return "", err
	}
	// A restarted server must be where its clients and hostd last found it.
	ip, _, _ := net.SplitHostPort(listen.API)
	listen = addresses{API: net.JoinHostPort(ip, portOf(got.API)), Cluster: got.Cluster}
	server.setArgs(args())
	return got.Cluster, nil
}

func portOf(endpoint string) string {
	u, err := url.Parse(endpoint)
	if err != nil {
		return ""
	}
	return u.Port()
}

func (c *Cluster) writeNodeToken(ctx context.Context, path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return c.await(ctx, func() (bool, error) {
		t, err := c.Client.CreateJoinToken(ctx, client.JoinTokenRequest{Role: "node"})
		if err != nil {
			return errors.Is(err, client.ErrUnauthorized), err
		}
		return true, atomicfile.Write(path, []byte(t.Token+"\n"), 0o600)
	})
}

func (c *Cluster) hostTokenFile() string {
	return filepath.Join(serverDir(c.cfg.DataDir), "join.token")
}

// awaitHostToken waits for the first node to replace a token that expired while the cluster was down.
// A node that has others can do so only after an election, and a new host gives up if it is refused.
func (c *Cluster) awaitHostToken(ctx context.Context) error {
	return c.await(ctx, func() (bool, error) {
		token, _ := pki.ReadToken(c.hostTokenFile()) // the node writes one if it is missing
		valid, err := c.Client.JoinTokens(ctx)
		if err != nil {
			return errors.Is(err, client.ErrUnauthorized), err
		}
		return slices.ContainsFunc(valid, func(t client.JoinToken) bool { return t.ID == pki.TokenID(token) }), nil
	})
}

func (c *Cluster) launchHost(index int, servers []string, store string) {
	h := host{dir: numbered(HostDir(c.cfg.DataDir), index)}
	args := []string{
		c.cfg.Hostd, "--data-dir", h.dir, "--server", strings.Join(servers, ","), "--listen", "127.0.0.1:0",
		"--join-token-file", c.hostTokenFile(), "--store", store,
	}
	flags := map[string]string{}
	maps.Copy(flags, c.cfg.HostFlags)
	setting := func(name string) string { return cmp.Or(flags[name], flagenv.Lookup(name)) }
	// hostd never chooses the emulator by itself.
	if cmp.Or(setting("vmm"), "auto") == "auto" && !hasKVM(setting("kernel") != "") {
		flags["vmm"] = "qemu"
	}
	flags["allow-registry"] = strings.TrimSuffix("127.0.0.0/8,::1,"+setting("allow-registry"), ",")
	if index > 0 {
		// Each hostd removes its parent when it stops.
		flags["cgroup-parent"] = fmt.Sprintf("%s-%d", cmp.Or(setting("cgroup-parent"), "warren"), index+1)
	}
	h.volumes = c.supervise(numbered("volumes", index), syscall.SIGTERM, []string{c.cfg.Hostd, "volumes", "--data-dir", h.dir})
	h.hostd = c.supervise(numbered("hostd", index), teardown, append(args, FlagArgs(flags)...))
	c.hosts = append(c.hosts, h)
}

// checkMembersReady returns nil once every node has its vote and every host has reported.
func (c *Cluster) checkMembersReady(ctx context.Context) error {
	nodes, noNodes := c.Client.Nodes(ctx)
	hosts, noHosts := c.Client.Hosts(ctx)
	nodes = slices.DeleteFunc(nodes, func(n client.Node) bool { return !n.Reachable || n.Role == client.NodeJoining })
	hosts = slices.DeleteFunc(hosts, func(h client.Host) bool { return h.LastSeenAt.IsZero() })
	if err := cmp.Or(noNodes, noHosts); err != nil || len(nodes) >= c.cfg.Nodes && len(hosts) >= c.cfg.Hosts {
		return err
	}
	return &client.Error{
		Code:    http.StatusServiceUnavailable,
		Message: fmt.Sprintf("%d of %d nodes and %d of %d hosts are up", len(nodes), c.cfg.Nodes, len(hosts), c.cfg.Hosts),
	}
}
