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
	// DialContext makes the TCP connections. Change it only before SetIdentity.
	DialContext func(ctx context.Context, network, address string) (net.Conn, error)

	addr     address
	identity atomic.Pointer[pki.Identity]
	// nameAt gives the member that should be at an address. A node that has taken over a dead one's
	// address must not vote and acknowledge in its name.
	nameAt   atomic.Pointer[func(address string) string]
	accepted chan net.Conn
	once     sync.Once
	closed   chan struct{}
}

// address is a host and a port. The host can be a name.
type address string

func (address) Network() string  { return "tcp" }
func (a address) String() string { return string(a) }

// NewStream returns a stream for a node whose cluster listener the others reach at addr.
func NewStream(addr string) *Stream {
	return &Stream{DialContext: new(net.Dialer).DialContext, addr: address(addr), accepted: make(chan net.Conn), closed: make(chan struct{})}
}

// SetIdentity lets the stream dial and accept. A new cluster has no authority until its first node leads.
func (s *Stream) SetIdentity(id *pki.Identity) { s.identity.Store(id) }

// ServeConn is the http.Server.TLSNextProto handler for Protocol. It admits only nodes.
func (s *Stream) ServeConn(_ *http.Server, c *tls.Conn, _ http.Handler) {
	cs := c.ConnectionState()
	if _, err := s.identity.Load().Admit(&cs, pki.Node); err != nil {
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
	var name string
	if nameAt := s.nameAt.Load(); nameAt != nil {
		name = (*nameAt)(string(address))
	}
	ctx, cancel := context.WithTimeout(context.Background(), min(timeout, dialTimeout))
	defer cancel()
	raw, err := s.DialContext(ctx, "tcp", string(address))
	if err != nil {
		return nil, err
	}
	config := id.NodeTLS(name)
	config.NextProtos = []string{Protocol}
	c := tls.Client(raw, config)
	if err := c.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, err
	}
	return c, nil
}
