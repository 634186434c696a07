package proxy

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"time"
)

const (
	// spareLifetime is how long the connection that proved the server reachable waits for a first request.
	spareLifetime = 5 * time.Second
	// windowBytes bounds what the proxy holds of one HTTP/2 reply that the guest does not read.
	windowBytes = 1 << 20
	idleTimeout = 90 * time.Second
)

// upstream sends the requests of one session to its server.
type upstream struct {
	session   *session
	transport *http.Transport
	// spare has the connection that proved the server reachable, until a request takes it or expiry closes it.
	spare  chan net.Conn
	expiry *time.Timer
}

func newUpstream(s *session, first net.Conn) *upstream {
	u := &upstream{session: s, spare: make(chan net.Conn, 1)}
	u.spare <- first
	u.expiry = time.AfterFunc(spareLifetime, func() {
		select {
		case unused := <-u.spare: // the server may soon give up on it
			_ = unused.Close()
		default:
		}
	})
	u.transport = &http.Transport{
		DialContext:            func(context.Context, string, string) (net.Conn, error) { return u.dial() },
		DialTLSContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return u.dialTLS(ctx) },
		ForceAttemptHTTP2:      true,
		HTTP2:                  &http.HTTP2Config{MaxReceiveBufferPerStream: windowBytes},
		DisableCompression:     true,
		IdleConnTimeout:        idleTimeout,
		MaxConnsPerHost:        maxRequests,
		MaxResponseHeaderBytes: 4 * maxHeadBytes,
		ExpectContinueTimeout:  time.Second,
	}
	return u
}

func (u *upstream) close() {
	u.expiry.Stop()
	u.transport.CloseIdleConnections()
}

// upgradeKey marks the context of a request for a WebSocket, which needs HTTP/1.
type upgradeKey struct{}

func (u *upstream) roundTrip(r *http.Request) (*http.Response, error) {
	if r.Header.Get("Upgrade") != "" {
		r = r.WithContext(context.WithValue(r.Context(), upgradeKey{}, true))
	}
	return u.transport.RoundTrip(r)
}

func (u *upstream) dial() (*socket, error) {
	select {
	case conn := <-u.spare:
		return &socket{Conn: conn, wakeups: newWakeups(conn)}, nil
	default:
	}
	conn, err := u.session.dial(u.session.ctx)
	if err != nil {
		return nil, err
	}
	bound := boundConn{conn, context.AfterFunc(u.session.ctx, func() { _ = conn.Close() })}
	return &socket{Conn: bound, wakeups: newWakeups(conn)}, nil
}

// dialTLS returns once the server has proved the session's name.
func (u *upstream) dialTLS(ctx context.Context) (net.Conn, error) {
	plain, err := u.dial()
	if err != nil {
		return nil, err
	}
	config := &tls.Config{ServerName: u.session.name, RootCAs: u.session.guest.cfg.Roots}
	if ctx.Value(upgradeKey{}) == nil {
		config.NextProtos = []string{"h2", "http/1.1"}
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn := tls.Client(plain, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		_ = plain.Close()
		return nil, err
	}
	return withManyRecords(conn, plain), nil
}

// boundConn is a connection to the server that ends with its session at the latest.
type boundConn struct {
	net.Conn
	unbind func() bool
}

func (c boundConn) CloseWrite() error { return closeWrite(c.Conn) }

func (c boundConn) Close() error {
	c.unbind()
	return c.Conn.Close()
}
