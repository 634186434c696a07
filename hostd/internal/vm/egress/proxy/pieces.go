package proxy

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"

	"github.com/warren-vm/warren/internal/relay"
)

// This file moves long bodies in large pieces. Left alone, net/http copies 32 KiB at a time and crypto/tls makes a system call
// for each record, and each such write crosses the kernel's rules as a packet of its own.

const (
	pieceBytes = 128 << 10
	// recordBytes is the most that one record of TLS holds.
	recordBytes = 16 << 10
)

var (
	pieces      = sync.Pool{New: func() any { return new([pieceBytes]byte) }}
	heldRecords = sync.Pool{New: func() any { return new(bytes.Buffer) }}
)

// bodyBuffers is the httputil.BufferPool of one body. A short body or a stream gets a small buffer, since it may hold that for long.
type bodyBuffers struct{ length int64 }

// Get returns a buffer.
func (b *bodyBuffers) Get() []byte {
	if b.length < longTransferBytes {
		return relay.Buffers{}.Get()
	}
	return pieces.Get().(*[pieceBytes]byte)[:]
}

// Put takes back a buffer from Get.
func (b *bodyBuffers) Put(buf []byte) {
	if len(buf) < pieceBytes {
		relay.Buffers{}.Put(buf)
	} else {
		pieces.Put((*[pieceBytes]byte)(buf))
	}
}

// copyBody is the ReadFrom by which net/http sends a request's body whose length it knows.
func copyBody(dst io.Writer, body io.Reader) (int64, error) {
	var buffers bodyBuffers
	if limited, ok := body.(*io.LimitedReader); ok {
		buffers.length = limited.N
	}
	buf := buffers.Get()
	defer buffers.Put(buf)
	return io.CopyBuffer(struct{ io.Writer }{dst}, body, buf)
}

// socket is a connection whose HTTP the proxy reads, below any TLS.
type socket struct {
	net.Conn
	// wakeups is nil inside the TLS to a SOCKS5 proxy.
	wakeups *wakeups
	// With noWait, a read times out at once when the ready bytes are used up. Only the reader uses these two.
	noWait bool
	ready  int

	mu sync.Mutex
	// held collects what is written, unless it is nil.
	held *bytes.Buffer
}

func (s *socket) Read(p []byte) (int, error) {
	if s.noWait && s.ready <= 0 {
		return 0, os.ErrDeadlineExceeded // after which crypto/tls can read on
	}
	n, err := s.Conn.Read(p)
	if s.ready -= n; s.wakeups != nil {
		s.wakeups.count(n)
	}
	return n, err
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held != nil {
		return s.held.Write(p)
	}
	return s.Conn.Write(p)
}

func (s *socket) ReadFrom(body io.Reader) (int64, error) { return copyBody(s, body) }

func (s *socket) CloseWrite() error { return closeWrite(s.Conn) }

// hold keeps back what is written until send, which passes it on in one write.
func (s *socket) hold() (send func() error) {
	held := heldRecords.Get().(*bytes.Buffer)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held = held
	return func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		_, err := held.WriteTo(s.Conn)
		held.Reset()
		heldRecords.Put(held)
		s.held = nil
		return err
	}
}

// recordConn is TLS that reads and writes many records in one call. It allows one reader and one writer at a time.
type recordConn struct {
	*tls.Conn
	socket *socket
}

// withManyRecords follows the handshake of conn over s. It leaves HTTP/2 alone, for which net/http needs the *tls.Conn itself.
func withManyRecords(conn *tls.Conn, s *socket) net.Conn {
	if conn.ConnectionState().NegotiatedProtocol == "h2" {
		return conn
	}
	return recordConn{conn, s}
}

// Read waits for one record, and adds those that have arrived behind it.
func (c recordConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	s := c.socket
	if err != nil || len(p) <= recordBytes || s.wakeups == nil {
		return n, err
	}
	s.noWait, s.ready = true, s.wakeups.arrived()
	for err == nil && n < len(p) {
		var more int
		more, err = c.Conn.Read(p[n:])
		n += more
	}
	if s.noWait = false; errors.Is(err, os.ErrDeadlineExceeded) {
		err = nil
	}
	return n, err
}

func (c recordConn) Write(p []byte) (int, error) {
	if len(p) <= recordBytes {
		return c.Conn.Write(p)
	}
	send := c.socket.hold()
	_, err := c.Conn.Write(p)
	if err := errors.Join(err, send()); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (c recordConn) ReadFrom(body io.Reader) (int64, error) { return copyBody(c, body) }
