package network

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"

	"github.com/warren-vm/warren/hostd/internal/linux/netns"
)

// Dial connects to a TCP port of the guest, without Nagle's delay. If no VMM has the tap open, it
// waits for one. The connection has the methods of *net.TCPConn, and Close resets it.
func (n *Namespace) Dial(ctx context.Context, port int) (net.Conn, error) {
	conn, err := n.dial(ctx, port)
	if err != nil {
		return nil, fmt.Errorf("connect to the guest's port %d: %w", port, err)
	}
	return conn, nil
}

func (n *Namespace) dial(ctx context.Context, port int) (net.Conn, error) {
	if port < 1 || port > math.MaxUint16 {
		return nil, errors.New("no such port")
	}
	if err := n.carrier.wait(ctx, n.ctx.Done()); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(n.ctx, cancel)()
	conn, err := netns.Dial(ctx, n.file, n.host.ns, netip.AddrPortFrom(guestIP, uint16(port)), 0)
	if err != nil && n.ctx.Err() != nil {
		return nil, net.ErrClosed
	} else if err != nil {
		return nil, err
	}
	return n.track(conn)
}

// guestConn is a connection that ends with its namespace. A guest that has died sends no reset,
// so nothing else would wake its reader.
type guestConn struct {
	*net.TCPConn
	ns *Namespace
}

func (n *Namespace) track(conn net.Conn) (net.Conn, error) {
	n.connsMu.Lock()
	defer n.connsMu.Unlock()
	tcp, ok := conn.(*net.TCPConn)
	if !ok || n.ctx.Err() != nil {
		return nil, errors.Join(net.ErrClosed, conn.Close())
	}
	c := &guestConn{TCPConn: tcp, ns: n}
	n.conns[c] = struct{}{}
	return c, nil
}

// Close implements net.Conn.
func (c *guestConn) Close() error {
	c.ns.connsMu.Lock()
	delete(c.ns.conns, c)
	c.ns.connsMu.Unlock()
	return c.TCPConn.Close()
}

func (n *Namespace) resetConns() {
	n.connsMu.Lock()
	defer n.connsMu.Unlock()
	for c := range n.conns {
		_ = c.SetLinger(0)
		_ = c.TCPConn.Close()
	}
	clear(n.conns)
}
