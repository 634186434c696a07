package network

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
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
	// A socket stays in the namespace where it was made, so the thread need not wait there.
	var fd int
	if err := n.inside(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_TCP)
		return err
	}); err != nil {
		return nil, err
	}
	err := unix.Connect(fd, &unix.SockaddrInet4{Addr: guestIP.As4(), Port: port})
	socket := os.NewFile(uintptr(fd), "guest")
	defer func() { _ = socket.Close() }()
	if errors.Is(err, unix.EINPROGRESS) {
		err = n.awaitConnect(ctx, socket)
	}
	if err != nil {
		return nil, err
	}
	conn, err := net.FileConn(socket) // sets TCP_NODELAY
	if err != nil {
		return nil, err
	}
	return n.track(conn)
}

func (n *Namespace) awaitConnect(ctx context.Context, socket *os.File) error {
	interrupt := func() { _ = socket.SetWriteDeadline(time.Unix(1, 0)) }
	defer context.AfterFunc(ctx, interrupt)()
	defer context.AfterFunc(n.ctx, interrupt)()
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var failed error
	err = raw.Write(func(fd uintptr) bool {
		var code int
		if code, failed = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); code > 0 {
			failed = unix.Errno(code)
		}
		_, pending := unix.Getpeername(int(fd))
		return failed != nil || pending == nil
	})
	switch {
	case err == nil:
		return failed
	case ctx.Err() != nil:
		return ctx.Err()
	default:
		return net.ErrClosed
	}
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
