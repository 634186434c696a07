package dns

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// resolverTimeout is for each resolver in turn.
const resolverTimeout = 2 * time.Second

// Resolvers are the servers that answer guests, in order. They are asked from the host's namespace, so those on its
// loopback or in private ranges work without being open to the guest.
type Resolvers []netip.AddrPort

// ParseResolvers reads a resolv.conf. As in libc, one that names no server means the local one.
func ParseResolvers(text string) Resolvers {
	var servers Resolvers
	for line := range strings.Lines(text) {
		if f := strings.Fields(line); len(f) >= 2 && f[0] == "nameserver" {
			if a, err := netip.ParseAddr(f[1]); err == nil {
				servers = append(servers, netip.AddrPortFrom(a, Port))
			}
		}
	}
	if len(servers) == 0 {
		return Resolvers{netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), Port)}
	}
	return servers
}

// Lookup returns the IPv4 addresses that a guest would get for a name. Unlike net.Resolver it reads no
// /etc/hosts and adds no search domain, since those are the host's own.
func (r Resolvers) Lookup(ctx context.Context, name string) ([]netip.Addr, error) {
	full, err := dnsmessage.NewName(name + ".")
	if err != nil {
		return nil, err
	}
	query, err := (&dnsmessage.Message{
		Header:    dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true},
		Questions: []dnsmessage.Question{{Name: full, Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}},
	}).Pack()
	if err != nil {
		return nil, err
	}
	reply, err := r.ask(ctx, "udp", query)
	if header, _ := new(dnsmessage.Parser).Start(reply); header.Truncated {
		reply, err = r.ask(ctx, "tcp", query)
	}
	return addressesIn(reply), err
}

// ask returns the reply of the first resolver that gives one.
func (r Resolvers) ask(ctx context.Context, transport string, query []byte) (reply []byte, err error) {
	err = errors.New("the host has no resolver")
	for _, server := range r {
		if reply, err = exchange(ctx, transport, server, query); err == nil {
			break
		}
	}
	return reply, err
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
	buf := make([]byte, maxDatagram)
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
