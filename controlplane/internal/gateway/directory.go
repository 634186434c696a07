package gateway

import (
	"context"
	"crypto/tls"
	"iter"
	"net"
	"net/http"
	"time"

	"github.com/warren-vm/warren/internal/relay"
)

// Directory is what the gateway needs from the control plane.
//
// An error that is not a *NotRunningError is reported as 429 if it is rpc.Busy, and else as 503.
type Directory interface {
	// Lookup returns the settings of a sandbox that is running, paused or remembered as ended. It
	// neither waits for the sandbox nor wakes it. An unknown one gives a *NotRunningError.
	Lookup(ctx context.Context, id string) (Sandbox, error)
	// Route says where a sandbox runs, after waiting out any operation that is moving it to
	// another VM. A paused, ended or unknown sandbox gives a *NotRunningError.
	Route(ctx context.Context, id string, opts RouteOptions) (Route, error)
	// WhyStopped says, for people, why the commands of a run have stopped after a stream from it
	// broke. It returns "" if they live on, as after a restart of hostd or a move to another host.
	WhyStopped(ctx context.Context, id string, route Route) string
	// AccessTokens yields the ID and access token of every running or paused sandbox.
	AccessTokens() iter.Seq2[string, string]
}

// Sandbox holds what decides whether a request is let in.
type Sandbox struct {
	// AccessToken guards the guest agent. If it is empty, nothing is let in there.
	AccessToken string
	// TrafficToken guards every other port. If it is empty, they are public.
	TrafficToken string
	// MaskHost, if set, replaces the Host header on those ports, with "${PORT}" substituted.
	MaskHost string
	// HTTPSPorts are those of them that speak TLS.
	HTTPSPorts []int
}

// RouteOptions qualify Directory.Route.
type RouteOptions struct {
	// Wake resumes a paused sandbox that has auto-resume, and waits for it.
	Wake bool
	// Refused, if not 0, is an epoch whose VM the host has just said is gone. Route then catches
	// up and waits for any operation in flight. It can return that epoch again, as after a
	// rollback that failed.
	Refused uint64
	// Confirm says that the host has refused an Unconfirmed route. The result is not one.
	Confirm bool
}

// Route locates one run of a sandbox.
type Route struct {
	// Address is hostd's host and port.
	Address string
	// Transport speaks TLS to that hostd. See NewTransport.
	Transport http.RoundTripper
	Epoch     uint64
	// Since is when the run began, on the leader's clock.
	Since time.Time
	// Unconfirmed says that the route is from a copy of the state that may lag, and that a leader could
	// confirm it. See hostrpc.HeaderUnconfirmed.
	Unconfirmed bool
	// AskFirst says that the host is known to call relay.Accept. The first release's hostd would pass the question on to the guest.
	AskFirst bool
	// Over, unless it is nil, reports without waiting whether the sandbox is known to have left the run.
	Over func() bool
}

// NotRunningError says that a sandbox is unknown, ended, or paused and staying so.
type NotRunningError struct {
	// Reason is for people and may be empty. It can quote the guest's console, so only a caller
	// who holds the access token sees it.
	Reason string
}

func (e *NotRunningError) Error() string {
	if e.Reason == "" {
		return "the sandbox is not running"
	}
	return "the sandbox is not running: " + e.Reason
}

// NewTransport returns a pool of connections for guest traffic. Keep it for as long as its hosts.
// It speaks HTTP/1.1, which carries upgrades and lets no stalled stream hold up another.
func NewTransport(config *tls.Config) *http.Transport {
	config = config.Clone()
	config.NextProtos = []string{"http/1.1"}
	dialer := &net.Dialer{
		Timeout: 5 * time.Second,
		// Streams have no deadline, so only probes notice a host that vanished under one.
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 5},
	}
	return &http.Transport{
		DialContext:           dialer.DialContext,
		TLSClientConfig:       config,
		TLSHandshakeTimeout:   10 * time.Second,
		DisableCompression:    true,
		MaxIdleConnsPerHost:   256,
		IdleConnTimeout:       90 * time.Second,
		ExpectContinueTimeout: relay.AcceptTimeout,
	}
}
