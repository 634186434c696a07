package proxy

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/connlog"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// session is one connection of a guest. It has at most one name, for all its life.
type session struct {
	guest  *Guest
	conn   *net.TCPConn
	meant  netip.AddrPort
	ctx    context.Context
	cancel context.CancelFunc

	protocol, name string
	// byName says that the rules do not allow meant, so the session goes where name leads.
	byName bool

	// The rest is what the session relies on, and is guarded by the guest's mu.
	grants []grant
	socks  hostrpc.SOCKSProxy
	// unopened is the server name of TLS that passes through as it is.
	unopened string
}

// grant is a destination that the rules permitted.
type grant struct {
	name string
	// address is the zero value if a SOCKS5 proxy looks the name up.
	address netip.Addr
	// ofSOCKS marks the SOCKS5 proxy itself.
	ofSOCKS bool
}

func (r *Rules) permits(g grant) bool {
	switch {
	case g.address.IsValid() && r.Closed.Contains(g.address):
		return false
	case g.ofSOCKS:
		return r.socks().OfPool || r.Policy.Within().Permits(g.name, g.address)
	}
	return r.Policy.Permits(g.name, g.address)
}

// rely reports whether the present rules permit g, and if so has the session reset once they no longer do.
func (s *session) rely(g grant, socks hostrpc.SOCKSProxy) bool {
	s.guest.mu.Lock()
	defer s.guest.mu.Unlock()
	r := s.guest.rules.Load()
	if !r.permits(g) || r.socks() != socks {
		return false
	}
	if s.socks = socks; !slices.Contains(s.grants, g) {
		s.grants = append(s.grants, g)
	}
	return true
}

// mustOpen reports whether the session's TLS is to be opened. If not, the session is reset once that changes.
func (s *session) mustOpen() bool {
	s.guest.mu.Lock()
	defer s.guest.mu.Unlock()
	if s.guest.rules.Load().Forwarding.Opens(s.name) {
		return true
	}
	s.unopened = s.name
	return false
}

func (s *session) holdsUnder(r *Rules) bool {
	return len(s.grants) == 0 || s.socks == r.socks() && !r.Forwarding.Opens(s.unopened) &&
		!slices.ContainsFunc(s.grants, func(g grant) bool { return !r.permits(g) })
}

// reset ends the session in a way that the guest cannot take for the end of a reply.
func (s *session) reset() {
	abort(s.conn)
	s.cancel()
}

func abort(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

func (s *session) line() hostrpc.EgressLine {
	l := hostrpc.EgressLine{Protocol: s.protocol, Name: s.name, Port: int(s.meant.Port())}
	if !s.byName || s.name == "" {
		l.Address = s.meant.Addr().String()
	}
	return l
}

func (s *session) note() *connlog.Line { return s.guest.cfg.Log.Note(s.line()) }

func (s *session) noteFailure(f *failure) {
	l := s.line()
	l.Denied, l.Reason = f.denied, f.reason
	s.guest.cfg.Log.Note(l)
}

func (s *session) serve() {
	_ = s.conn.SetWriteBuffer(socketBytes)
	if err := s.carry(); err != nil {
		if s.ctx.Err() == nil {
			s.noteFailure(failureOf(err))
		}
		s.reset()
	}
	_ = s.conn.Close()
	s.cancel()
}

// carry decides where the session goes, and returns when it is over.
func (s *session) carry() (err error) {
	var (
		server                net.Conn
		fromGuest, fromServer []byte
	)
	switch r := s.guest.rules.Load(); {
	case r.permits(grant{address: s.meant.Addr()}):
		if server, err = s.dial(s.ctx); err != nil {
			return err
		}
		// In protocols such as SMTP the server speaks first, and the guest would wait for it in vain.
		fromGuest, fromServer = firstBytes(s.conn, server)
		s.protocol, s.name, fromGuest = identify(s.conn, fromGuest, false)
	case !r.Policy.NamesDomains():
		return errAddress
	default:
		s.byName = true
		s.protocol, s.name, fromGuest = identify(s.conn, readSome(s.conn, time.Now().Add(headTimeout)), true)
		if p := s.guest.rules.Load().Policy; s.name == "" {
			return errNoName
		} else if !p.Covers(s.name) || !p.Resolves(s.name) {
			return errName
		}
		if server, err = s.dial(s.ctx); err != nil {
			return err
		}
	}
	context.AfterFunc(s.ctx, func() { _ = server.Close() })

	switch {
	case s.protocol == "tls" && s.mustOpen():
		return s.openTLS(fromGuest, server)
	case s.protocol == "http" && s.byName:
		s.serveHTTP(s.counted(fromGuest), server, "http")
	default:
		s.tunnel(server, fromGuest, fromServer)
	}
	return nil
}
