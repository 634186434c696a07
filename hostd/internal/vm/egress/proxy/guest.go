// Package proxy carries the TCP connections of a guest whose rules are about names, set headers, or name a SOCKS5 proxy.
//
// A connection to an address that the rules allow goes there. Any other must begin with a TLS server name or
// an HTTP Host that they allow, and goes to an address that the proxy has looked up for that name.
// The package opens no socket itself, and writes no log but the guest's.
package proxy

import (
	"context"
	"crypto/x509"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/connlog"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// The bounds for each guest. Guests share no queue and no buffer.
const (
	maxConns = 1024
	// maxRequests bounds the requests in progress on connections whose HTTP the proxy reads.
	maxRequests = 512
	// The rates are for a second, and a guest that has been idle can use a second's worth at once.
	maxConnRate    = 500
	maxRequestRate = 2000
	// maxHeadBytes bounds a ClientHello, and a request's headers.
	maxHeadBytes = 64 << 10
	headTimeout  = 30 * time.Second
	// socketBytes bounds what the kernel holds for a connection that the guest does not read.
	socketBytes = 512 << 10
)

// Config connects a Guest to the world.
type Config struct {
	// Destination returns the address that the guest meant a connection for.
	Destination func(*net.TCPConn) (netip.AddrPort, error)
	Dial        func(context.Context, netip.AddrPort) (net.Conn, error)
	Lookup      func(ctx context.Context, name string) ([]netip.Addr, error)
	// Roots are what servers' certificates must lead to. Nil means the host's.
	Roots *x509.CertPool
	Keys  *Keyring
	Log   *connlog.Log
}

// Rules are what a Guest enforces.
type Rules struct {
	Policy     policy.Policy
	Forwarding *hostrpc.Forwarding
	// Closed holds the addresses that no rule opens.
	Closed policy.Spans
}

// socks returns the SOCKS5 proxy, or the zero value.
func (r *Rules) socks() hostrpc.SOCKSProxy {
	if r.Forwarding == nil || r.Forwarding.Proxy == nil {
		return hostrpc.SOCKSProxy{}
	}
	return *r.Forwarding.Proxy
}

// Guest is the proxy of one guest. It is safe for concurrent use.
type Guest struct {
	cfg      Config
	listener *net.TCPListener
	ctx      context.Context // ends on Close
	cancel   context.CancelFunc
	workers  sync.WaitGroup

	requests              atomic.Int64
	connPace, requestPace pacer

	// rules changes only under mu, so that no session begins by rules that have just been replaced.
	rules    atomic.Pointer[Rules]
	mu       sync.Mutex
	sessions map[*session]struct{}
}

// Serve accepts the guest's connections until Close.
func Serve(l *net.TCPListener, cfg Config, r Rules) *Guest {
	g := &Guest{cfg: cfg, listener: l, sessions: map[*session]struct{}{}}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	g.rules.Store(&r)
	g.workers.Go(g.accept)
	return g
}

// SetRules replaces the rules, and resets the connections that they would not have made in the same way.
func (g *Guest) SetRules(r Rules) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.rules.Store(&r)
	for s := range g.sessions {
		if !s.holdsUnder(&r) {
			s.reset()
		}
	}
}

// MayLookUp reports whether the rules let the guest ask DNS about a name, and logs a refusal.
func (g *Guest) MayLookUp(text string) bool {
	name := policy.Name(text)
	if g.rules.Load().Policy.Resolves(name) {
		return true
	}
	g.cfg.Log.Note(hostrpc.EgressLine{Protocol: "dns", Name: name, Denied: true, Reason: errName.reason})
	return false
}

// Close resets every connection. It does nothing to a nil Guest.
func (g *Guest) Close() {
	if g == nil {
		return
	}
	_ = g.listener.Close()
	g.mu.Lock()
	for s := range g.sessions {
		s.reset()
	}
	g.cancel()
	g.mu.Unlock()
	g.workers.Wait()
}

func (g *Guest) accept() {
	for g.connPace.wait(g.ctx, maxConnRate) {
		conn, err := g.listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // such as a lack of descriptors, which passes
			await.Sleep(g.ctx, 100*time.Millisecond)
			continue
		}
		s := &session{guest: g, conn: conn, protocol: "tcp"}
		s.ctx, s.cancel = context.WithCancel(g.ctx)
		if s.meant, err = g.cfg.Destination(conn); err != nil || !g.admit(s) {
			s.reset()
			continue
		}
		g.workers.Go(func() {
			s.serve()
			g.mu.Lock()
			defer g.mu.Unlock()
			delete(g.sessions, s)
		})
	}
}

func (g *Guest) admit(s *session) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.sessions) >= maxConns {
		s.noteFailure(errTooManyConns)
		return false
	}
	g.sessions[s] = struct{}{}
	return g.ctx.Err() == nil
}

// pacer spaces events. The zero value is ready.
type pacer struct {
	mu sync.Mutex
	// next is the time at which the next event is due.
	next time.Time
}

// wait returns when one more event fits the rate. It reports whether ctx is still alive.
func (p *pacer) wait(ctx context.Context, perSecond time.Duration) bool {
	now := time.Now()
	p.mu.Lock()
	if earliest := now.Add(-time.Second); p.next.Before(earliest) {
		p.next = earliest
	}
	p.next = p.next.Add(time.Second / perSecond)
	delay := p.next.Sub(now)
	p.mu.Unlock()
	if delay > 0 {
		return await.Sleep(ctx, delay)
	}
	return ctx.Err() == nil
}
