// Package dns answers a guest's lookups, by passing them on to the host's resolvers.
package dns

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/await"
)

// Port is where a guest finds its server, on the gateway's address.
const Port = 53

// The bounds for each guest.
const (
	maxQueries  = 64 // datagrams being answered
	maxConns    = 8
	maxQuery    = 1232 // bytes
	maxDatagram = 4096 // bytes of a reply over UDP
	idleTimeout = 10 * time.Second
)

// Server is one guest's DNS server.
type Server struct {
	resolvers Resolvers
	allow     func(name string) bool

	ctx     context.Context // ends on Close
	cancel  context.CancelFunc
	udp     net.PacketConn
	tcp     net.Listener
	workers sync.WaitGroup
}

// Listen serves in the calling thread's namespace. allow is nil, or the egress proxy's judge of names. hostd's server
// and the proxy's can both listen while one takes over from the other, so that no lookup finds the port closed.
func Listen(resolvers Resolvers, allow func(name string) bool) (_ *Server, err error) {
	lc := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		failed := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return errors.Join(failed, err)
	}}
	lc.SetMultipathTCP(false)
	s := &Server{resolvers: resolvers, allow: allow}
	addr := net.JoinHostPort(agentapi.GatewayIP, strconv.Itoa(Port))
	if s.udp, err = lc.ListenPacket(context.Background(), "udp4", addr); err != nil {
		return nil, fmt.Errorf("serve DNS: %w", err)
	}
	if s.tcp, err = lc.Listen(context.Background(), "tcp4", addr); err != nil {
		return nil, errors.Join(fmt.Errorf("serve DNS: %w", err), s.udp.Close())
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.workers.Go(s.serveDatagrams)
	s.workers.Go(s.serveStreams)
	return s, nil
}

// Close ends every lookup. It does nothing to a nil server.
func (s *Server) Close() {
	if s != nil {
		s.cancel()
		_, _ = s.udp.Close(), s.tcp.Close()
		s.workers.Wait()
	}
}

func (s *Server) serveDatagrams() {
	busy := make(chan struct{}, maxQueries)
	buf := make([]byte, maxQuery)
	for s.ctx.Err() == nil {
		size, guest, err := s.udp.ReadFrom(buf)
		if err != nil {
			continue
		}
		query := bytes.Clone(buf[:size])
		busy <- struct{}{} // meanwhile the socket's buffer queues, and then drops
		s.workers.Go(func() {
			defer func() { <-busy }()
			if reply := s.resolve("udp", query); reply != nil {
				_, _ = s.udp.WriteTo(reply, guest)
			}
		})
	}
}

func (s *Server) serveStreams() {
	busy := make(chan struct{}, maxConns)
	for s.ctx.Err() == nil {
		conn, err := s.tcp.Accept()
		if err != nil {
			await.Sleep(s.ctx, 100*time.Millisecond) // out of descriptors, or closed
			continue
		}
		// A guest that has died acknowledges nothing, so a plain close would hold its namespace.
		keep := context.AfterFunc(s.ctx, func() { _, _ = conn.(*net.TCPConn).SetLinger(0), conn.Close() })
		busy <- struct{}{}
		s.workers.Go(func() {
			defer func() { keep(); _ = conn.Close(); <-busy }()
			for conn.SetDeadline(time.Now().Add(idleTimeout)) == nil {
				query, err := readFrame(conn, maxQuery)
				if err != nil {
					return
				}
				if reply := s.resolve("tcp", query); reply == nil || writeFrame(conn, reply) != nil {
					return
				}
			}
		})
	}
}

// resolve returns a resolver's reply, or one of its own. It returns nil for what is not a
// query. Only lookups pass: the resolver trusts the host, perhaps with updates and zone transfers.
func (s *Server) resolve(transport string, query []byte) []byte {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	const typeIXFR = 251
	code := dnsmessage.RCodeServerFailure
	questions, err := parser.AllQuestions()
	switch {
	case err != nil || len(questions) != 1:
		code, questions = dnsmessage.RCodeFormatError, nil
	case header.OpCode != 0 || questions[0].Type == dnsmessage.TypeAXFR || questions[0].Type == typeIXFR:
		code = dnsmessage.RCodeRefused
	case s.allow != nil && !s.allow(questions[0].Name.String()):
		code = dnsmessage.RCodeRefused
	case s.allow != nil && questions[0].Type == dnsmessage.TypeHTTPS:
		code = dnsmessage.RCodeSuccess // with such a record, a client would encrypt the name that the proxy must read
	default:
		if reply, err := s.resolvers.ask(s.ctx, transport, query); err == nil {
			return reply
		}
	}
	reply, _ := (&dnsmessage.Message{Questions: questions, Header: dnsmessage.Header{
		ID: header.ID, Response: true, OpCode: header.OpCode, RCode: code,
		RecursionDesired: header.RecursionDesired, RecursionAvailable: true,
	}}).Pack()
	return reply
}
