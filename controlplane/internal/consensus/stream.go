package consensus

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/warren-vm/warren/internal/pki"
)

// Protocol is the ALPN name under which Raft shares the cluster listener with HTTP.
const Protocol = "warren-raft/1"

// Stream carries Raft's traffic between nodes, over mutual TLS.
type Stream struct {
	addr     net.Addr
	identity atomic.Pointer[pki.Identity]
	accepted chan net.Conn
	once     sync.Once
	closed   chan struct{}
}

// NewStream returns a stream for a node whose cluster listener is at addr.
func NewStream(addr net.Addr) *Stream {
	return &Stream{addr: addr, accepted: make(chan net.Conn), closed: make(chan struct{})}
}

// SetIdentity lets the stream dial. A new cluster has no authority until its first node leads.
func (s *Stream) SetIdentity(id *pki.Identity) { s.identity.Store(id) }

// ServeConn is the http.Server.TLSNextProto handler for Protocol. It admits only nodes.
func (s *Stream) ServeConn(_ *http.Server, c *tls.Conn, _ http.Handler) {
	cs := c.ConnectionState()
	if _, ok := pki.Peer(&cs, pki.Node); !ok {
		return
	}
	// The server closes the connection when this returns.
	lent := &lentConn{Conn: c, returned: make(chan struct{})}
	select {
	case s.accepted <- lent:
	case <-s.closed:
	}
	select {
	case <-lent.returned:
	case <-s.closed:
	}
}

type lentConn struct {
	net.Conn
	once     sync.Once
	returned chan struct{}
}

func (c *lentConn) Close() error {
	c.once.Do(func() { close(c.returned) })
	return c.Conn.Close()
}

// Accept implements raft.StreamLayer.
func (s *Stream) Accept() (net.Conn, error) {
	select {
	case c := <-s.accepted:
		return c, nil
	case <-s.closed:
		return nil, net.ErrClosed
	}
}

// Close implements raft.StreamLayer.
func (s *Stream) Close() error {
	s.once.Do(func() { close(s.closed) })
	return nil
}

// Addr implements raft.StreamLayer.
func (s *Stream) Addr() net.Addr { return s.addr }

// Dial implements raft.StreamLayer.
func (s *Stream) Dial(address raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	id := s.identity.Load()
	if id == nil {
		return nil, errors.New("this node has no certificate yet")
	}
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: timeout}, Config: id.ClientTLS()}
	dialer.Config.NextProtos = []string{Protocol}
	return dialer.DialContext(context.Background(), "tcp", string(address))
}
