package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/api"
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/gateway"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	// hostPatience is how long a guest's traffic waits for a hostd that is restarting.
	hostPatience = 15 * time.Second
	// runCheck is how often a request that has no reply yet looks whether its VM is still wanted.
	runCheck = 200 * time.Millisecond
	// lastWords is how many such looks a host gets to answer for a VM that is not. One that is up does
	// so at once.
	lastWords = 25
)

var errRunOver = errors.New("it did not answer, and the sandbox has ended or moved since")

// hostLinks carries guests' traffic to hosts, at the addresses in the replica. Unlike the fleet it
// needs no reports, so it works on every node, and without a leader.
type hostLinks struct {
	store    *state.Store
	identity *pki.Identity
	closed   chan struct{}

	mu         sync.Mutex
	transports map[string]*http.Transport
}

func newHostLinks(store *state.Store, identity *pki.Identity) *hostLinks {
	return &hostLinks{store: store, identity: identity, closed: make(chan struct{}), transports: map[string]*http.Transport{}}
}

func (n *node) volumeRelay() api.VolumeRelay {
	return api.VolumeRelay{Store: n.store, Transport: n.hosts.transport}
}

// transport reaches the host, whatever address a request names.
func (h *hostLinks) transport(id string) http.RoundTripper {
	h.mu.Lock()
	defer h.mu.Unlock()
	t := h.transports[id]
	if t == nil {
		t = gateway.NewTransport(h.identity.HostTLS(id))
		dial := t.DialContext
		t.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) { return h.dial(ctx, id, dial) }
		h.transports[id] = t
	}
	return t
}

func (h *hostLinks) dial(ctx context.Context, id string, dial func(ctx context.Context, network, address string) (net.Conn, error)) (net.Conn, error) {
	giveUp := time.After(hostPatience)
	for rest := 5 * time.Millisecond; ; rest = min(2*rest, 200*time.Millisecond) {
		cause := errors.New("it has not reported")
		if host, _ := h.store.View().Host(id); host.Address != "" {
			c, err := dial(ctx, "tcp", host.Address)
			if err == nil {
				return c, nil
			}
			cause = err
		}
		select {
		case <-time.After(rest):
			continue
		case <-giveUp:
		case <-ctx.Done():
		case <-h.closed:
		}
		return nil, fmt.Errorf("%w (%s): %w", fleet.ErrHostDown, id, cause)
	}
}

// toRun carries traffic to one VM. A host can be silent for good, so it stops waiting for one once the
// replica shows that the sandbox has left that VM.
type toRun struct {
	links *hostLinks
	host  string
	vm    hostrpc.VM
}

func (t toRun) over() bool {
	sb, _ := t.links.store.View().SandboxByID(t.vm.Sandbox)
	return sb.Phase == state.Ended || sb.Epoch > t.vm.Epoch || sb.Epoch == t.vm.Epoch && sb.Phase == state.Paused
}

func (t toRun) RoundTrip(r *http.Request) (*http.Response, error) {
	// The reply's body needs the context, which ends with the request's.
	ctx, cancel := context.WithCancelCause(r.Context())
	var connected atomic.Bool
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
	answered := make(chan struct{})
	defer close(answered)
	defer time.AfterFunc(runCheck, func() {
		for looks := 0; ; {
			if t.over() {
				if looks++; looks > lastWords || !connected.Load() {
					cancel(errRunOver)
					return
				}
			}
			select {
			case <-answered:
				return
			case <-time.After(runCheck):
			}
		}
	}).Stop()
	res, err := t.links.transport(t.host).RoundTrip(r.WithContext(ctx))
	if err != nil && !connected.Load() && t.over() {
		// No guest saw the request, so the gateway may follow the sandbox.
		header := http.Header{hostrpc.HeaderRefusal: {hostrpc.RefusalNoVM}}
		return &http.Response{StatusCode: http.StatusBadGateway, Header: header, Body: http.NoBody}, nil
	}
	return res, err
}

func (h *hostLinks) close() {
	close(h.closed)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, t := range h.transports {
		t.CloseIdleConnections()
	}
}
