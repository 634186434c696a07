package agent

import (
	"context"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// listener accepts connections from one address only, and tracks those that are open.
type listener struct {
	net.Listener
	peer        netip.Addr
	setIdentity func(agentapi.Identity, *conn) error

	mu    sync.Mutex
	conns map[*conn]struct{}
}

type conn struct {
	*net.TCPConn
	listener *listener
	begun    bool // to carry HTTP
}

func listen(address netip.AddrPort, peer netip.Addr, setIdentity func(agentapi.Identity, *conn) error) (*listener, error) {
	// Keepalive probes would wake an idle guest. Dead connections are reset by the next greeting instead.
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false) // on by default, and a longer way through the kernel
	inner, err := config.Listen(context.Background(), "tcp4", address.String())
	if err != nil {
		return nil, err
	}
	return &listener{Listener: inner, peer: peer, setIdentity: setIdentity, conns: map[*conn]struct{}{}}, nil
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

// resetAllBut resets every connection except keep. It discards unsent data and does not wait.
func (l *listener) resetAllBut(keep *conn) {
	l.mu.Lock()
	conns := slices.Collect(maps.Keys(l.conns))
	l.mu.Unlock()
	for _, c := range conns {
		if keep != c {
			c.reset()
		}
	}
}

// Read answers the greetings that the connection begins with, before it passes anything on.
func (c *conn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	for ; !c.begun && n > 0; n, err = c.TCPConn.Read(p) {
		if c.begun = p[0] != agentapi.GreetingMark; c.begun {
			break
		}
		if agentapi.Answer(c.TCPConn, p[:n], func(id agentapi.Identity) error { return c.listener.setIdentity(id, c) }) != nil {
			return 0, io.EOF // hostd has been told why
		}
	}
	return n, err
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
