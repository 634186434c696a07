package dns

import (
	"context"
	"fmt"
	"net"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/warren-vm/warren/testkit/ensure"
)

func question(name string, kind dnsmessage.Type) []dnsmessage.Question {
	return []dnsmessage.Question{{Name: dnsmessage.MustNewName(name), Type: kind, Class: dnsmessage.ClassINET}}
}

// denyingResolver says of every name that it does not exist.
func denyingResolver(t *testing.T) Resolvers {
	conn := ensure.Value(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		buf := make([]byte, maxQuery)
		for n, peer, err := conn.ReadFrom(buf); err == nil; n, peer, err = conn.ReadFrom(buf) {
			buf[2], buf[3] = 0x80, byte(dnsmessage.RCodeNameError)
			_, _ = conn.WriteTo(buf[:n], peer)
		}
	}()
	return Resolvers{conn.LocalAddr().(*net.UDPAddr).AddrPort()}
}

func TestOnlyAllowedLookupsPass(t *testing.T) {
	s := &Server{ctx: t.Context(), resolvers: denyingResolver(t), allow: func(name string) bool { return name == "a.test." }}
	check := func(name string, query dnsmessage.Message, want dnsmessage.RCode) {
		query.ID = 77
		var reply dnsmessage.Message
		if err := reply.Unpack(s.resolve("udp", ensure.Value(query.Pack()))); err != nil || reply.RCode != want || reply.ID != 77 {
			t.Errorf("%s: got %v (%v), want %v", name, reply.Header, err, want)
		}
	}
	check("lookup", dnsmessage.Message{Questions: question("a.test.", dnsmessage.TypeA)}, dnsmessage.RCodeNameError)
	check("another name", dnsmessage.Message{Questions: question("b.test.", dnsmessage.TypeA)}, dnsmessage.RCodeRefused)
	check("keys for a ClientHello", dnsmessage.Message{Questions: question("a.test.", dnsmessage.TypeHTTPS)}, dnsmessage.RCodeSuccess)
	check("transfer", dnsmessage.Message{Questions: question("a.test.", dnsmessage.TypeAXFR)}, dnsmessage.RCodeRefused)
	check("update", dnsmessage.Message{Header: dnsmessage.Header{OpCode: 5}, Questions: question("a.test.", dnsmessage.TypeSOA)}, dnsmessage.RCodeRefused)
	check("empty", dnsmessage.Message{}, dnsmessage.RCodeFormatError)
	s.resolvers = nil
	check("no resolver", dnsmessage.Message{Questions: question("a.test.", dnsmessage.TypeA)}, dnsmessage.RCodeServerFailure)
	if reply := s.resolve("udp", []byte("junk")); reply != nil {
		t.Errorf("junk got the reply %q", reply)
	}
}

func FuzzResolve(f *testing.F) {
	f.Add(ensure.Value((&dnsmessage.Message{Questions: question("a.test.", dnsmessage.TypeA)}).Pack()))
	s := &Server{ctx: context.Background(), allow: func(string) bool { return false }}
	f.Fuzz(func(t *testing.T, query []byte) {
		if header, err := new(dnsmessage.Parser).Start(s.resolve("udp", query)); err == nil && header.RCode != dnsmessage.RCodeRefused && header.RCode != dnsmessage.RCodeFormatError {
			t.Errorf("the query got past the rules: %v", header)
		}
	})
}

func TestResolversComeFromResolvConf(t *testing.T) {
	for text, want := range map[string]string{
		"# nameserver 192.0.2.9\nsearch x\nnameserver 192.0.2.1 # first\nnameserver junk\nnameserver 2001:db8::1": "[192.0.2.1:53 [2001:db8::1]:53]",
		"": "[127.0.0.1:53]",
	} {
		if got := fmt.Sprint(ParseResolvers(text)); got != want {
			t.Errorf("%q: got %s, want %s", text, got, want)
		}
	}
}
