package proxy

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/connlog"
)

// silent is the log of net/http, whose messages quote what peers sent.
var silent = log.New(io.Discard, "", 0)

// openTLS answers the guest's handshake in the server's place, and then serves its requests.
func (s *session) openTLS(hello []byte, server net.Conn) error {
	forwarding := s.guest.rules.Load().Forwarding
	if forwarding == nil { // since a moment ago
		return errNotGiven
	}
	certificate, err := s.guest.cfg.Keys.certificate(s.ctx, forwarding.Authority, s.name)
	if err != nil {
		return err
	}
	plain := s.counted(hello)
	conn := tls.Server(plain, &tls.Config{
		Certificates: []tls.Certificate{certificate}, NextProtos: []string{"h2", "http/1.1"}, SessionTicketsDisabled: true,
		DynamicRecordSizingDisabled: true, // the link to the guest loses nothing
	})
	ctx, cancel := context.WithTimeout(s.ctx, headTimeout)
	defer cancel()
	if err := conn.HandshakeContext(ctx); err != nil {
		s.noteFailure(errHandshake)
		return nil
	}
	s.serveHTTP(withManyRecords(conn, plain), server, "https")
	return nil
}

// serveHTTP passes the requests of conn on, over server and further connections like it.
func (s *session) serveHTTP(conn, server net.Conn, scheme string) {
	up := newUpstream(s, server)
	defer up.close()
	only := &oneConn{ctx: s.ctx, conn: conn, addr: conn.LocalAddr()}
	_ = (&http.Server{
		Handler:                      &forwarder{session: s, upstream: up, scheme: scheme},
		BaseContext:                  func(net.Listener) context.Context { return s.ctx },
		MaxHeaderBytes:               maxHeadBytes,
		HTTP2:                        &http.HTTP2Config{MaxReadFrameSize: maxHeadBytes},
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     silent,
	}).Serve(only)
}

// oneConn is a listener that gives one connection, and closes when ctx ends.
type oneConn struct {
	ctx  context.Context
	conn net.Conn
	addr net.Addr
}

func (l *oneConn) Accept() (net.Conn, error) {
	if conn := l.conn; conn != nil {
		l.conn = nil
		return conn, nil
	}
	<-l.ctx.Done()
	return nil, net.ErrClosed
}

func (l *oneConn) Close() error   { return nil }
func (l *oneConn) Addr() net.Addr { return l.addr }

// countedConn is the guest's connection from its first byte. It adds to the log, and closing it ends the session.
type countedConn struct {
	net.Conn
	session *session
	unread  []byte
	line    *connlog.Line
}

func (s *session) counted(unread []byte) *socket {
	return &socket{Conn: &countedConn{Conn: s.conn, session: s, unread: unread, line: s.note()}, wakeups: newWakeups(s.conn)}
}

func (c *countedConn) Read(p []byte) (n int, err error) {
	if len(c.unread) > 0 {
		n = copy(p, c.unread)
		c.unread = c.unread[n:]
	} else {
		n, err = c.Conn.Read(p)
	}
	c.line.Sent.Add(int64(n))
	return n, err
}

func (c *countedConn) Write(p []byte) (int, error) {
	return countingWriter{c.Conn, &c.line.Received}.Write(p)
}

func (c *countedConn) CloseWrite() error { return c.session.conn.CloseWrite() }

func (c *countedConn) Close() error {
	defer c.session.cancel()
	return c.Conn.Close()
}
