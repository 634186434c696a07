package volumefs

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi/fileop"
)

const (
	// replyTimeout is how long a request waits for hostd.
	replyTimeout  = 2 * time.Minute
	maxHelloBytes = 512
)

// client sends requests over whichever connection hostd made last.
type client struct {
	// restored drops what the kernel has cached.
	restored func()
	// turn is a lock, held during each change and during a Hold.
	turn   chan struct{}
	losses losses

	mu      sync.Mutex
	conn    net.Conn
	session string
	lastID  uint64
	pending map[uint64]*call
	endHold context.CancelFunc
}

type call struct {
	message []byte
	changes bool
	sent    bool
	reply   chan fileop.Reply
}

func newClient(restored func()) *client {
	return &client{restored: restored, turn: make(chan struct{}, 1), pending: map[uint64]*call{}, endHold: func() {}}
}

func (c *client) call(req fileop.Request) fileop.Reply {
	if len(req.Name) > fileop.MaxName || len(req.NewName) > fileop.MaxName {
		return fileop.Failure(0, syscall.ENAMETOOLONG)
	}
	if req.Op.Changes() {
		c.turn <- struct{}{}
		defer func() { <-c.turn }()
	} else if req.Op != fileop.Sync {
		return c.exchange(req)
	}
	for req.Flags |= fileop.Tracked; ; {
		if req.Op == fileop.Write && c.losses.refusesWrites(req.Node) {
			return fileop.Failure(0, syscall.EIO)
		}
		req.After = c.losses.latest()
		reply := c.exchange(req)
		if syscall.Errno(reply.Errno) != fileop.Lost {
			c.losses.note(req, reply)
			return reply
		}
		c.losses.lose(uint64(reply.N), req.After)
	}
}

// exchange sends a request, and waits for its reply.
func (c *client) exchange(req fileop.Request) fileop.Reply {
	c.mu.Lock()
	c.lastID++
	req.ID = c.lastID
	conn := c.conn
	p := &call{message: req.Encode(), changes: req.Op.Changes(), sent: conn != nil, reply: make(chan fileop.Reply, 1)}
	c.pending[req.ID] = p
	c.mu.Unlock()

	timeout := time.AfterFunc(replyTimeout, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.finish(fileop.Failure(req.ID, syscall.EIO))
	})
	defer timeout.Stop()
	if conn != nil {
		send(conn, p.message)
	}
	return <-p.reply
}

// finish delivers a reply to the request that waits for it. The caller holds mu.
func (c *client) finish(reply fileop.Reply) {
	if p, ok := c.pending[reply.ID]; ok {
		delete(c.pending, reply.ID)
		p.reply <- reply
	}
}

func send(conn net.Conn, message []byte) {
	_ = conn.SetWriteDeadline(time.Now().Add(replyTimeout)) // fails only if the write will
	if _, err := conn.Write(message); err != nil {
		conn.Close()
	}
}

func answer(conn net.Conn, op fileop.Op, id uint64) {
	send(conn, fileop.Request{Args: fileop.Args{ID: id, Op: op}}.Encode())
}

// accept serves the peer's connections. Its goroutines end with their connections.
func (c *client) accept(l net.Listener, peer netip.Addr) error {
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		if from, ok := conn.RemoteAddr().(*net.TCPAddr); ok && from.AddrPort().Addr().Unmap() == peer {
			go c.serve(conn)
		} else {
			conn.Close()
		}
	}
}

func (c *client) serve(conn net.Conn) {
	defer conn.Close()
	// Users' traffic to this port comes from the same address as hostd's own, but cannot begin with a Hello.
	hello, err := fileop.ReadReply(io.LimitReader(conn, maxHelloBytes))
	if err != nil || hello.Signal != fileop.Hello {
		return
	}
	c.join(conn, string(hello.Data))
	for from := bufio.NewReader(conn); c.receive(conn, from); {
	}
}

// receive handles one message, and reports whether the connection is still the one in use.
func (c *client) receive(conn net.Conn, from io.Reader) bool {
	reply, err := fileop.ReadReply(from)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.conn != conn:
		return false
	case err != nil:
		c.conn = nil
		return false
	case reply.Signal == fileop.Hold:
		c.endHold()
		var hold context.Context
		hold, c.endHold = context.WithCancel(context.Background())
		go c.hold(hold, conn, reply.ID)
	case reply.Signal == fileop.Release:
		c.endHold()
	default:
		c.finish(reply)
	}
	return true
}

// hold blocks changes until ctx ends. It outlasts its connection, because a restored guest must stay held although that
// connection is broken.
func (c *client) hold(ctx context.Context, conn net.Conn, id uint64) {
	select {
	case c.turn <- struct{}{}:
		answer(conn, fileop.Held, id)
		<-ctx.Done()
		<-c.turn
	case <-ctx.Done():
	}
}

// join moves to a new connection, and sends again what has had no reply.
func (c *client) join(conn net.Conn, session string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if old, ok := c.conn.(*net.TCPConn); ok {
		_ = old.SetLinger(0) // both fail only if it is already closed
		_ = old.Close()
	}
	restored := session != c.session
	c.conn, c.session = conn, session
	var again [][]byte
	for id, p := range c.pending {
		if restored && p.changes && p.sent {
			c.finish(fileop.Failure(id, syscall.EIO)) // another run may have made this change already
		} else {
			p.sent, again = true, append(again, p.message)
		}
	}
	c.endHold()
	go func() {
		for _, message := range again {
			send(conn, message)
		}
		if restored {
			c.restored()
		}
		answer(conn, fileop.Ready, 0)
	}()
}
