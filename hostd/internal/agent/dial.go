package agent

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agent/serve"
)

const dialTimeout = 10 * time.Second

// dial joins the caller's connection to a port in the guest, which may listen on loopback alone.
func (s *Server) dial(w http.ResponseWriter, r *http.Request) {
	port, err := strconv.ParseUint(r.URL.Query().Get("port"), 10, 16)
	if err != nil || port == 0 || !strings.EqualFold(r.Header.Get("Upgrade"), "tcp") {
		serve.Refuse(w, http.StatusBadRequest, `a dial needs a port from 1 to 65535, and "Upgrade: tcp"`)
		return
	}
	server, err := s.dialPort(r.Context(), uint16(port))
	if err != nil {
		serve.Refuse(w, http.StatusBadGateway, fmt.Sprintf("nothing in the sandbox listens on port %d: %v", port, err))
		return
	}
	join(w, server)
}

// join takes over the caller's connection, and relays between it and the server until both have ended.
func join(w http.ResponseWriter, server *net.TCPConn) {
	defer server.Close()
	hijacked, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		serve.Error(w, err)
		return
	}
	defer hijacked.Close()
	client, ok := hijacked.(*conn)
	if !ok {
		return
	}
	if _, err := io.WriteString(client, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"); err != nil {
		return
	}
	if _, err := io.CopyN(server, buffered, int64(buffered.Reader.Buffered())); err != nil {
		return
	}
	// Pass EOF on as a half-close and an error as a reset, so that neither side mistakes a cut stream for a whole one.
	relay := func(to, from *net.TCPConn) {
		if _, err := io.Copy(to, from); err != nil {
			client.reset()
			_ = server.SetLinger(0)
			_ = server.Close()
			return
		}
		_ = to.CloseWrite() // the other direction notices if the peer has gone
	}
	var up sync.WaitGroup
	up.Go(func() { relay(server, client.TCPConn) })
	relay(client.TCPConn, server)
	up.Wait()
}

func (s *Server) dialPort(ctx context.Context, port uint16) (*net.TCPConn, error) {
	dialer := net.Dialer{Timeout: dialTimeout, KeepAlive: -1}
	var first error
	for _, host := range s.config.DialHosts {
		c, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(host, port))
		if err == nil {
			return c, nil
		}
		if first == nil {
			first = err
		}
	}
	return nil, first
}
