package controlplane

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/api"
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	// runCheck is how often a request that has no reply yet looks whether its VM is still wanted.
	runCheck = 200 * time.Millisecond
	// maxChecksAfterEnd is how many more checks a connected host gets to answer, once the VM is not wanted.
	maxChecksAfterEnd = 25
)

var errRunOver = errors.New("it did not answer, and the sandbox has ended or moved since")

// hostLinks carries guests' traffic to hosts, at the addresses in the replica. Unlike the fleet it
// needs no reports, so it works on every node, and without a leader.
type hostLinks struct {
	store    *state.Store
	identity *pki.Identity
	// life ends at close.
	life   context.Context
	cancel context.CancelFunc

	mu         sync.Mutex
	transports map[string]*http.Transport
}

func newHostLinks(store *state.Store, identity *pki.Identity) *hostLinks {
	life, cancel := context.WithCancel(context.Background())
	return &hostLinks{store: store, identity: identity, life: life, cancel: cancel, transports: map[string]*http.Transport{}}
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
		t = fleet.NewTransport(h.life, h.identity.HostTLS(id), id, func(try int) fleet.Attempt {
			host, _ := h.store.View().Hosts().Get(id)
			return fleet.Attempt{Address: host.Address, RetryAfter: min(5*time.Millisecond<<min(try, 6), 200*time.Millisecond)}
		})
		h.transports[id] = t
	}
	return t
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
				if looks++; looks > maxChecksAfterEnd || !connected.Load() {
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
	h.cancel()
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, t := range h.transports {
		t.CloseIdleConnections()
	}
}
