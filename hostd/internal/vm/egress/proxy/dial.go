package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

	socks5 "golang.org/x/net/proxy"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	dialTimeout = 30 * time.Second
	// attemptTimeout is for an address that is not a name's last.
	attemptTimeout = 5 * time.Second
)

// dial connects to the session's server, by the rules of the moment.
func (s *session) dial(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	r := s.guest.rules.Load()
	socks, port := r.socks(), s.meant.Port()
	grants := []grant{{address: s.meant.Addr()}}
	if s.byName {
		// A SOCKS5 proxy gets the name, unless a rule must see the address.
		if grants[0] = (grant{name: s.name}); socks.Address == "" || !r.permits(grants[0]) {
			var err error
			if grants, err = s.lookUp(ctx, grants[0]); err != nil {
				return nil, err
			}
		}
	}
	return s.dialAny(ctx, grants, socks, errClosedAddress, func(ctx context.Context, g grant) (net.Conn, error) {
		if socks.Address == "" {
			return s.dialAddress(ctx, g.address, port)
		}
		host := g.name
		if g.address.IsValid() {
			host = g.address.String()
		}
		return s.dialThrough(ctx, r, net.JoinHostPort(host, strconv.Itoa(int(port))))
	})
}

// lookUp returns g once for each address of its name. The one that the guest chose comes first.
func (s *session) lookUp(ctx context.Context, g grant) (all []grant, _ error) {
	addresses, err := s.guest.cfg.Lookup(ctx, g.name)
	if err != nil || len(addresses) == 0 {
		return nil, errLookup
	}
	for _, g.address = range addresses {
		if g.address == s.meant.Addr() {
			all = slices.Insert(all, 0, g)
		} else {
			all = append(all, g)
		}
	}
	return all, nil
}

// dialAny tries the grants that the rules permit, in turn. If they permit none, the error is denial.
func (s *session) dialAny(ctx context.Context, grants []grant, socks hostrpc.SOCKSProxy, denial error, dial func(context.Context, grant) (net.Conn, error)) (conn net.Conn, err error) {
	err = denial
	for i, g := range grants {
		if !s.rely(g, socks) {
			continue
		}
		limit := attemptTimeout
		if i == len(grants)-1 {
			limit = dialTimeout
		}
		attempt, cancel := context.WithTimeout(ctx, limit)
		conn, err = dial(attempt, g)
		if cancel(); err == nil || ctx.Err() != nil {
			break
		}
	}
	return conn, err
}

func (s *session) dialAddress(ctx context.Context, address netip.Addr, port uint16) (net.Conn, error) {
	conn, err := s.guest.cfg.Dial(ctx, netip.AddrPortFrom(address, port))
	if err != nil {
		return nil, errUnreachable
	}
	return conn, nil
}

// dialThrough connects to target through the rules' SOCKS5 proxy. No failure leads to another way.
func (s *session) dialThrough(ctx context.Context, r *Rules, target string) (net.Conn, error) {
	socks := r.socks()
	var auth *socks5.Auth
	if socks.Username != "" {
		auth = &socks5.Auth{User: socks.Username}
	}
	if auth != nil && socks.Password != "" {
		password, err := s.guest.cfg.Keys.secret(ctx, hostrpc.SecretRef{Team: r.Forwarding.Team, Name: socks.Password})
		if err != nil || password.Missing != "" {
			return nil, errNotGiven
		}
		auth.Password = password.Value
	}
	conn, err := s.dialSOCKS(ctx, r)
	if failureOf(err) == errSOCKSDenied {
		return nil, err
	} else if err != nil {
		return nil, errSOCKS
	}
	dialer, err := socks5.SOCKS5("tcp", socks.Address, auth, connected{conn})
	if err == nil {
		_, err = dialer.(socks5.ContextDialer).DialContext(ctx, "tcp", target)
	}
	if err != nil {
		_ = conn.Close()
		return nil, errSOCKS
	}
	return conn, nil // which, unlike the library's wrapper, can be closed one way
}

// dialSOCKS connects to the SOCKS5 proxy itself.
func (s *session) dialSOCKS(ctx context.Context, r *Rules) (net.Conn, error) {
	socks := r.socks()
	host, portText, err := net.SplitHostPort(socks.Address)
	if err != nil {
		return nil, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return nil, err
	}
	grants := []grant{{name: policy.Name(host), ofSOCKS: true}}
	if address, err := netip.ParseAddr(host); err == nil && address.Is4() {
		grants[0].address = address
	} else if !socks.OfPool && !r.Policy.Within().Resolves(grants[0].name) {
		return nil, errSOCKSDenied
	} else if grants, err = s.lookUp(ctx, grants[0]); err != nil {
		return nil, err
	}
	conn, err := s.dialAny(ctx, grants, socks, errSOCKSDenied, func(ctx context.Context, g grant) (net.Conn, error) {
		return s.dialAddress(ctx, g.address, uint16(port))
	})
	if err != nil || !socks.TLS {
		return conn, err
	}
	config := &tls.Config{ServerName: cmp.Or(socks.ServerName, host), RootCAs: s.guest.cfg.Roots}
	if socks.CACert != "" {
		config.RootCAs = x509.NewCertPool()
		config.RootCAs.AppendCertsFromPEM([]byte(socks.CACert)) // without any, the handshake fails
	}
	secured := tls.Client(conn, config)
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return secured, nil
}

// connected is a dialer whose connection is already made.
type connected struct{ conn net.Conn }

func (c connected) Dial(_, _ string) (net.Conn, error) { return c.conn, nil }
