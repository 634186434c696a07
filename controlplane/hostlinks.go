package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/gateway"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/pki"
)

// hostPatience is how long a guest's traffic waits for a hostd that is restarting.
const hostPatience = 15 * time.Second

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

func (h *hostLinks) close() {
	close(h.closed)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, t := range h.transports {
		t.CloseIdleConnections()
	}
}
