package agent

import (
	"context"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// connKey finds a request's connection in its context.
type connKey struct{}

// listener admits one peer, and knows its open connections.
type listener struct {
	net.Listener
	peer netip.Addr

	mu    sync.Mutex
	conns map[*conn]struct{}
}

type conn struct {
	*net.TCPConn
	listener *listener
}

func listen(address netip.AddrPort, peer netip.Addr) (*listener, error) {
	// Keepalive probes would wake an idle guest. Connections whose peers are gone end at the next identity.
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false) // on by default, and a longer way through the kernel
	inner, err := config.Listen(context.Background(), "tcp4", address.String())
	if err != nil {
		return nil, err
	}
	return &listener{Listener: inner, peer: peer, conns: map[*conn]struct{}{}}, nil
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		accepted, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		tcp, isTCP := accepted.(*net.TCPConn)
		if from, ok := accepted.RemoteAddr().(*net.TCPAddr); !ok || !isTCP || from.AddrPort().Addr().Unmap() != l.peer {
			_ = accepted.Close() // a program in the guest, which could otherwise become root
			continue
		}
		c := &conn{TCPConn: tcp, listener: l}
		l.mu.Lock()
		l.conns[c] = struct{}{}
		l.mu.Unlock()
		return c, nil
	}
}

// resetAllBut drops connections with their unsent data, and waits for no peer.
func (l *listener) resetAllBut(keep any) {
	l.mu.Lock()
	conns := slices.Collect(maps.Keys(l.conns))
	l.mu.Unlock()
	for _, c := range conns {
		if keep != any(c) {
			c.reset()
		}
	}
}

func (c *conn) reset() {
	_ = c.SetLinger(0) // both fail only if it is already closed
	_ = c.Close()
}

func (c *conn) Close() error {
	c.listener.mu.Lock()
	delete(c.listener.conns, c)
	c.listener.mu.Unlock()
	return c.TCPConn.Close()
}
