package daemon

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/jsonfile"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	// callTimeout is how long one node gets to answer, before the next call goes to another.
	callTimeout = 3 * time.Second
	// refreshInterval is how often a host asks which nodes there are.
	refreshInterval = 5 * time.Second

	nodesFile    = "nodes.json"
	nodesVersion = 1
)

type storedNodes struct {
	Version int `json:"version"`
	hostrpc.NodeList
}

// link is the host's connection to the control plane. It renews the host's certificate and keeps a list of the nodes, so
// that it still finds them after all those named by --server have been replaced.
type link struct {
	cfg      Config
	dir      string
	identity *pki.Identity
	trust    *nodeTrust
	// client tries one node for each call. After a failure, the next call goes to the next node.
	client    rpc.Client
	transport *http.Transport
	reporter  hostrpc.Reporter

	mu      sync.Mutex
	nodes   hostrpc.NodeList
	current string
}

// openLink joins the cluster, unless the host has done so before.
func openLink(ctx context.Context, cfg Config) (*link, error) {
	l := &link{cfg: cfg, dir: filepath.Join(cfg.DataDir, "identity"), current: cfg.servers()[0]}
	if err := l.load(); err != nil {
		return nil, err
	}
	if err := retry(ctx, cfg.Logger, "the control plane", isFinal, func() error {
		return l.withToken(func(server, token string) (err error) {
			l.identity, err = pki.Enroll(ctx, pki.Host, l.dir, server, token)
			return err
		})
	}); err != nil {
		return nil, fmt.Errorf("join the cluster at %s: %w", cfg.Server, err)
	}
	l.identity.Removed, l.trust = l.removed, newNodeTrust(l.identity, l.dir)
	l.transport = &http.Transport{TLSClientConfig: l.identity.ClientTLS(), DialContext: (&net.Dialer{Timeout: callTimeout}).DialContext, TLSHandshakeTimeout: callTimeout}
	l.transport.MaxIdleConnsPerHost = 64 // guests' mounts make many calls at once
	l.client = rpc.Client{HTTP: &http.Client{Transport: l, Timeout: callTimeout}, Base: "https://control-plane"}
	return l, nil
}

func (l *link) withToken(f func(server, token string) error) error {
	// A missing token file is no error yet: a host that has joined needs none, and a new server may not have written it.
	token, unread := pki.ReadToken(l.cfg.JoinTokenFile)
	if unread != nil && !errors.Is(unread, fs.ErrNotExist) {
		return unread
	}
	server := l.server()
	err := f(server, token)
	if err == nil {
		return nil
	}
	if l.failed(server); unread != nil {
		return unread
	}
	return err
}

func (l *link) load() error {
	var stored storedNodes
	if err := jsonfile.ReadVersion(filepath.Join(l.dir, nodesFile), &stored, &stored.Version, nodesVersion); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	l.nodes = stored.NodeList
	return nil
}

func (l *link) removed(node string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Contains(l.nodes.Removed, node)
}

// server returns the address of the node that calls go to now.
func (l *link) server() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.current
}

// failed switches to the next node, unless another call has already left this one.
func (l *link) failed(server string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current == server {
		all := slices.Compact(slices.Sorted(slices.Values(slices.Concat(l.cfg.servers(), l.nodes.Addresses))))
		l.current = all[(slices.Index(all, server)+1)%len(all)]
	}
}

func (l *link) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Path == string(hostrpc.WatchSecrets) {
		if err := l.trust.beforeSecrets(); err != nil {
			return nil, err
		}
	}
	r = r.Clone(r.Context())
	r.URL.Host = l.server()
	res, err := l.transport.RoundTrip(r)
	if err == nil {
		if _, err = l.identity.Admit(res.TLS, pki.Node); err != nil {
			_ = res.Body.Close()
		}
	}
	if err != nil && !errors.Is(err, context.Canceled) || err == nil && res.StatusCode >= http.StatusInternalServerError {
		l.failed(r.URL.Host)
	}
	if err != nil {
		return nil, fmt.Errorf("at %s: %w", r.URL.Host, err)
	}
	return res, nil
}

// run refreshes the certificate and the list of nodes until ctx ends.
func (l *link) run(ctx context.Context) {
	defer l.transport.CloseIdleConnections()
	for ctx.Err() == nil {
		_ = retry(ctx, l.cfg.Logger, "the control plane", func(error) bool { return false }, func() error {
			if err := l.renew(ctx); err != nil {
				return err
			}
			return l.refresh(ctx)
		})
		await.Sleep(ctx, min(refreshInterval, max(time.Until(l.identity.RenewalDue()), time.Second)))
	}
}

func (l *link) renew(ctx context.Context) error {
	switch now := time.Now(); {
	case now.After(l.identity.Expiry()):
		return l.rejoin(ctx)
	case now.After(l.identity.RenewalDue()):
		return l.identity.RenewAt(ctx, l.client, l.dir)
	}
	return nil
}

func (l *link) rejoin(ctx context.Context) error {
	defer l.transport.CloseIdleConnections() // they were made with the old certificate
	return l.withToken(func(server, token string) error { return l.identity.Rejoin(ctx, server, token, l.dir) })
}

func (l *link) refresh(ctx context.Context) error {
	nodes, err := hostrpc.ListNodes.Call(ctx, l.client, rpc.Empty{})
	if errors.Is(err, rpc.Conflict) { // the cluster has neither endorsed this host nor a record of it
		return errors.Join(err, l.rejoin(ctx))
	} else if err == nil {
		err = l.trust.update(nodes)
	}
	if err != nil {
		return err
	}
	l.mu.Lock()
	old := l.nodes
	// A cluster that was restored from a backup has forgotten the removals that came after it.
	nodes.Removed = slices.Compact(slices.Sorted(slices.Values(slices.Concat(nodes.Removed, old.Removed))))
	l.nodes = nodes
	l.mu.Unlock()
	if slices.Equal(nodes.Addresses, old.Addresses) && slices.Equal(nodes.Removed, old.Removed) {
		return nil
	}
	return jsonfile.Write(filepath.Join(l.dir, nodesFile), storedNodes{nodesVersion, hostrpc.NodeList{Addresses: nodes.Addresses, Removed: nodes.Removed}}, 0o600)
}

// onlyNodes refuses a node that has been removed since it connected.
func (l *link) onlyNodes(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := l.identity.Admit(r.TLS, pki.Node); err != nil {
			rpc.WriteError(w, err)
			return
		}
		h.ServeHTTP(w, r)
	})
}
