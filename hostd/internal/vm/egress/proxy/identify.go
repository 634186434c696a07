package proxy

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
)

// longAgo is a deadline that interrupts a read.
var longAgo = time.Unix(1, 0)

// readSome returns the next bytes that come before the deadline, or none.
func readSome(conn net.Conn, deadline time.Time) []byte {
	if !deadline.IsZero() {
		_ = conn.SetReadDeadline(deadline)
		defer func() { _ = conn.SetReadDeadline(time.Time{}) }()
	}
	buf := make([]byte, 4096)
	n, _ := conn.Read(buf) // the next read meets an end again
	return buf[:n]
}

// firstBytes waits until either side has sent something or has closed.
func firstBytes(guest, server net.Conn) (fromGuest, fromServer []byte) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		fromServer = readSome(server, time.Time{})
		_ = guest.SetReadDeadline(longAgo)
	}()
	fromGuest = readSome(guest, time.Time{})
	_ = server.SetReadDeadline(longAgo)
	<-done
	_, _ = guest.SetReadDeadline(time.Time{}), server.SetReadDeadline(time.Time{})
	return fromGuest, fromServer
}

// identify finds the protocol and the name of a connection that began with first, and returns all that it has read.
// Without waitForHTTP it looks for a request in first alone, since another protocol's greeting can begin like one.
func identify(conn net.Conn, first []byte, waitForHTTP bool) (protocol, name string, read []byte) {
	const handshakeRecord, tlsMajor = 0x16, 3
	_ = conn.SetReadDeadline(time.Now().Add(headTimeout))
	defer func() { _ = conn.SetReadDeadline(time.Time{}) }()
	var more bytes.Buffer
	stream := io.MultiReader(bytes.NewReader(first), io.TeeReader(io.LimitReader(conn, maxHeadBytes), &more))
	protocol = "tcp"
	switch {
	case len(first) == 0:
	case first[0] == handshakeRecord && (len(first) == 1 || first[1] == tlsMajor):
		// The library's parser reads the ClientHello, and the handshake goes no further.
		_ = tls.Server(muted{conn, stream}, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			protocol, name = "tls", policy.Name(hello.ServerName)
			return nil, errors.ErrUnsupported
		}}).Handshake()
	case 'A' <= first[0] && first[0] <= 'Z':
		if !waitForHTTP {
			stream = bytes.NewReader(first)
		}
		if r, err := http.ReadRequest(bufio.NewReader(stream)); err == nil && r.ProtoMajor == 1 {
			protocol, name = "http", hostOf(r)
		}
	}
	return protocol, name, append(first, more.Bytes()...)
}

// hostOf returns the name that a request is for, or "" if its Host is not a domain and perhaps a port. A server could
// take other text after the colon for a part of the name.
func hostOf(r *http.Request) string {
	if host, port, _ := strings.Cut(r.Host, ":"); strings.Trim(port, "0123456789") == "" {
		return policy.Name(host)
	}
	return ""
}

// muted is a connection that reads from another source, and discards what is written.
type muted struct {
	net.Conn
	source io.Reader
}

func (m muted) Read(p []byte) (int, error)  { return m.source.Read(p) }
func (m muted) Write(p []byte) (int, error) { return len(p), nil }
