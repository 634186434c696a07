package network

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// The forwarder's bounds, for each guest.
const (
	dnsPort         = 53
	maxDNSQueries   = 64 // datagrams being answered
	maxDNSConns     = 8
	maxDNSQuery     = 1232 // bytes
	maxDNSDatagram  = 4096 // bytes of a reply over UDP
	dnsIdle         = 10 * time.Second
	resolverTimeout = 2 * time.Second // for each resolver in turn
)

// parseResolvers reads a resolv.conf. As in libc, one that names no server means the local one.
func parseResolvers(text string) []netip.AddrPort {
	var servers []netip.AddrPort
	for line := range strings.Lines(text) {
		if f := strings.Fields(line); len(f) >= 2 && f[0] == "nameserver" {
			if a, err := netip.ParseAddr(f[1]); err == nil {
				servers = append(servers, netip.AddrPortFrom(a, dnsPort))
			}
		}
	}
	if len(servers) == 0 {
		return []netip.AddrPort{netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), dnsPort)}
	}
	return servers
}

// serveDNS listens in the calling thread's namespace. Queries go on from the host's, so resolvers
// on its loopback or in private ranges work without being open to the guest.
func (n *Namespace) serveDNS() error {
	addr := netip.AddrPortFrom(gatewayIP, dnsPort)
	udp, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(addr))
	if err != nil {
		return fmt.Errorf("serve DNS: %w", err)
	}
	n.closeWith(udp.Close)
	var lc net.ListenConfig
	lc.SetMultipathTCP(false)
	tcp, err := lc.Listen(n.ctx, "tcp4", addr.String())
	if err != nil {
		return fmt.Errorf("serve DNS: %w", err)
	}
	n.closeWith(tcp.Close)
	n.workers.Go(func() { n.serveDatagrams(udp) })
	n.workers.Go(func() { n.serveStreams(tcp) })
	return nil
}

func (n *Namespace) serveDatagrams(conn *net.UDPConn) {
	busy := make(chan struct{}, maxDNSQueries)
	buf := make([]byte, maxDNSQuery)
	for n.ctx.Err() == nil {
		size, guest, err := conn.ReadFromUDPAddrPort(buf)
		if err != nil {
			continue
		}
		query := bytes.Clone(buf[:size])
		busy <- struct{}{} // meanwhile the socket's buffer queues, and then drops
		n.workers.Go(func() {
			defer func() { <-busy }()
			if reply := n.resolve("udp", query); reply != nil {
				_, _ = conn.WriteToUDPAddrPort(reply, guest)
			}
		})
	}
}

func (n *Namespace) serveStreams(l net.Listener) {
	busy := make(chan struct{}, maxDNSConns)
	for n.ctx.Err() == nil {
		conn, err := l.Accept()
		if err != nil {
			select { // out of descriptors, or closed
			case <-time.After(100 * time.Millisecond):
			case <-n.ctx.Done():
			}
			continue
		}
		if conn, err = n.track(conn); err != nil {
			return
		}
		busy <- struct{}{}
		n.workers.Go(func() {
			defer func() { _ = conn.Close(); <-busy }()
			for conn.SetDeadline(time.Now().Add(dnsIdle)) == nil {
				query, err := readFrame(conn, maxDNSQuery)
				if err != nil {
					return
				}
				if reply := n.resolve("tcp", query); reply == nil || writeFrame(conn, reply) != nil {
					return
				}
			}
		})
	}
}

// resolve returns a resolver's reply, or a failure of its own. It returns nil for what is not a
// query. Only lookups pass: the resolver trusts the host, perhaps with updates and zone transfers.
func (n *Namespace) resolve(transport string, query []byte) []byte {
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
	case !n.mayLookUp(questions[0].Name.String()):
		code = dnsmessage.RCodeRefused
	default:
		for _, server := range n.host.cfg.DNS {
			reply, err := exchange(n.ctx, transport, server, query)
			if err == nil {
				// Open the addresses before replying, since the guest connects as soon as it has them.
				err = n.open(questions[0].Name.String(), addressesIn(reply))
			}
			if err == nil {
				return reply
			}
			n.host.cfg.Logger.Debug("resolver failed", "resolver", server, "error", err)
		}
	}
	reply, _ := (&dnsmessage.Message{Questions: questions, Header: dnsmessage.Header{
		ID: header.ID, Response: true, OpCode: header.OpCode, RCode: code,
		RecursionDesired: header.RecursionDesired, RecursionAvailable: true,
	}}).Pack()
	return reply
}

// addressesIn returns the IPv4 addresses that a reply answers with, at the end of any aliases.
func addressesIn(reply []byte) (addresses []netip.Addr) {
	var parser dnsmessage.Parser
	if _, err := parser.Start(reply); err != nil || parser.SkipAllQuestions() != nil {
		return nil
	}
	for {
		header, err := parser.AnswerHeader()
		if err != nil {
			return addresses
		}
		if header.Type != dnsmessage.TypeA || header.Class != dnsmessage.ClassINET {
			if parser.SkipAnswer() != nil {
				return addresses
			}
			continue
		}
		a, err := parser.AResource()
		if err != nil {
			return addresses
		}
		addresses = append(addresses, netip.AddrFrom4(a.A))
	}
}

func exchange(ctx context.Context, transport string, server netip.AddrPort, query []byte) (reply []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, resolverTimeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, transport, server.String())
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()
	if transport == "tcp" {
		if err := writeFrame(conn, query); err != nil {
			return nil, err
		}
		return readFrame(conn, 1<<16)
	}
	if _, err := conn.Write(query); err != nil {
		return nil, err
	}
	buf := make([]byte, maxDNSDatagram)
	for {
		size, err := conn.Read(buf)
		if err != nil {
			return nil, err
		}
		if size >= 2 && bytes.Equal(buf[:2], query[:2]) { // the query's ID
			return buf[:size], nil
		}
	}
}

func readFrame(r io.Reader, limit int) ([]byte, error) {
	var size uint16
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	if int(size) > limit {
		return nil, errors.New("DNS message too long")
	}
	message := make([]byte, size)
	_, err := io.ReadFull(r, message)
	return message, err
}

func writeFrame(w io.Writer, message []byte) error {
	_, err := w.Write(slices.Concat([]byte{byte(len(message) >> 8), byte(len(message))}, message))
	return err
}
