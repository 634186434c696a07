package network

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

var webEcho = at(testnet.WebIP, testnet.EchoPort)

func TestGuestReachesTheInternetAsTheHost(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	web := &http.Client{Transport: &http.Transport{DialContext: g.dial, DisableKeepAlives: true}}
	res, err := web.Get("http://" + testnet.WebIP)
	ensure.NoError(t, err)
	defer res.Body.Close()
	if body, _ := io.ReadAll(res.Body); string(body) != testnet.Greeting {
		t.Errorf("got %q, want %q", body, testnet.Greeting)
	}
	g.wantOpen(t, "udp", webEcho)
}

func TestPrivateRangesAreClosedAtBothLevels(t *testing.T) {
	for name, breakOther := range map[string]func(*Host, *guest) error{
		"host": func(_ *Host, g *guest) error {
			return g.sandbox.inside(func() error { return g.sandbox.replaceSet(privateSet, nil) })
		},
		"namespace": func(h *Host, _ *guest) error { return h.removeRules() },
	} {
		t.Run(name, func(t *testing.T) {
			h := openHost(t, Config{})
			g := startGuest(t, h)
			ensure.NoError(t, breakOther(h, g))
			for _, ip := range testnet.PrivateIPs {
				g.wantRefused(t, "tcp", at(ip, testnet.EchoPort))
				g.wantRefused(t, "udp", at(ip, testnet.EchoPort))
			}
		})
	}
}

func TestAllowPrivateOpensOnlyWhatItNames(t *testing.T) {
	g := startGuest(t, openHost(t, Config{AllowPrivate: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}}))
	g.wantOpen(t, "tcp", at(testnet.PrivateIPs[0], testnet.EchoPort))
	g.wantRefused(t, "tcp", at(testnet.PrivateIPs[1], testnet.EchoPort))
}

var everything = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")}

// publish forwards a port as a container engine would.
func publish(t *testing.T, ip string, port uint16, target string) {
	b := newBatch("published")
	b.conn.AddTable(b.table)
	for name, hook := range map[string]*nftables.ChainHook{"in": nftables.ChainHookPrerouting, "out": nftables.ChainHookOutput} {
		b.add(&nftables.Chain{Name: name, Type: nftables.ChainTypeNAT, Hooknum: hook, Priority: nftables.ChainPriorityNATDest},
			[]terms{rule(is(destination(), netip.MustParseAddr(ip).AsSlice()), toPort(unix.IPPROTO_TCP, port), terms{
				&expr.Immediate{Register: 1, Data: netip.MustParseAddr(target).AsSlice()},
				&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
			})})
	}
	ensure.NoError(t, b.commit())
	t.Cleanup(func() {
		b := newBatch("published")
		b.deleteTable()
		ensure.NoError(t, b.commit())
	})
}

func TestHostIsClosedEvenIfAllPrivateRangesAreOpen(t *testing.T) {
	h := openHost(t, Config{AllowPrivate: everything})
	g, other := startGuest(t, h), startGuest(t, h)
	port := hostEcho(t)
	for _, ip := range []string{testnet.HostIP, g.outer.String(), other.outer.String()} {
		g.wantRefused(t, "tcp", at(ip, port))
	}
	publish(t, testnet.HostIP, testnet.EchoPort, testnet.WebIP)
	g.wantRefused(t, "tcp", at(testnet.HostIP, testnet.EchoPort))
	publish(t, testnet.OtherWebIP, uint16(port), testnet.HostIP)
	g.wantRefused(t, "tcp", at(testnet.OtherWebIP, port))
}

func TestTranslationCannotLeadToAPrivateRange(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	publish(t, testnet.OtherWebIP, testnet.EchoPort, testnet.PrivateIPs[0])
	g.wantRefused(t, "tcp", at(testnet.OtherWebIP, testnet.EchoPort))
}

func TestSocketsInTheNamespaceAreClosed(t *testing.T) {
	g := startGuest(t, openHost(t, Config{AllowPrivate: everything}))
	var l net.Listener
	ensure.NoError(t, g.sandbox.inside(func() (err error) { l, err = net.Listen("tcp4", ":9000"); return err }))
	defer l.Close()
	go echo(l)
	for _, ip := range []string{agentapi.GatewayIP, g.inner.String()} {
		if err := dialer(g.dial).echoes("tcp", at(ip, 9000)); !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("%s: got %v, want a refusal", ip, err)
		}
	}
	// The other way round: what runs in the namespace, the VMM, has no way out.
	err := g.sandbox.inside(func() error {
		conn, err := net.Dial("udp4", webEcho)
		if err == nil {
			_, err = conn.Write([]byte("x"))
			_ = conn.Close()
		}
		return err
	})
	if !errors.Is(err, unix.EPERM) {
		t.Errorf("sending from the namespace: got %v, want EPERM", err)
	}
}

// received counts the packets that have arrived on a device of the calling thread's namespace.
func received(device string, count *uint64) error {
	link, err := netlink.LinkByName(device)
	if err == nil {
		*count = link.Attrs().Statistics.RxPackets
	}
	return err
}

func TestGuestsOfAnyOwnerCannotReachEachOther(t *testing.T) {
	h := openHost(t, Config{AllowPrivate: everything})
	g := startGuest(t, h)
	second := openHost(t, Config{Owner: "second", Range: netip.MustParsePrefix("10.214.0.0/24")})
	for _, other := range []*guest{startGuest(t, h), startGuest(t, second)} {
		if err := dialer(g.dial).echoes("tcp", at(other.inner.String(), guestEcho)); !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("got %v, want a refusal", err)
		}
		var packets uint64
		ensure.NoError(t, other.sandbox.inside(func() error { return received(uplinkName, &packets) }))
		if packets != 0 {
			t.Errorf("%d packets reached the namespace at %s", packets, other.inner)
		}
		other.wantOpen(t, "tcp", webEcho)
	}
	// One owner's rules neither narrow the other's nor go with them.
	g.wantOpen(t, "tcp", at(testnet.PrivateIPs[0], testnet.EchoPort))
	ensure.NoError(t, second.Teardown())
	g.wantOpen(t, "tcp", webEcho)
}

// mailbox is a UDP socket. Packets between namespaces keep their order, so a test sends what must
// be dropped, then what must arrive, and looks at the first arrival.
func mailbox(t *testing.T, ns *testnet.Namespace, addr string) (conn net.PacketConn) {
	ensure.NoError(t, ns.Do(func() (err error) { conn, err = net.ListenPacket("udp4", addr); return err }))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func send(t *testing.T, from net.PacketConn, to, text string) {
	t.Helper()
	_, err := from.WriteTo([]byte(text), net.UDPAddrFromAddrPort(netip.MustParseAddrPort(to)))
	ensure.NoError(t, err)
}

func wantFirst(t *testing.T, conn net.PacketConn, want string) (sender string) {
	t.Helper()
	buf := make([]byte, 100)
	ensure.NoError(t, conn.SetReadDeadline(time.Now().Add(patience)))
	n, addr, err := conn.ReadFrom(buf)
	if err != nil || string(buf[:n]) != want {
		t.Fatalf("got %q (%v), want %q", buf[:n], err, want)
	}
	return addr.String()
}

func TestGuestCannotUseAnotherSourceAddress(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	// With the kernel's own filter on, the rule would go untested.
	ensure.NoError(t, g.sandbox.inside(func() error {
		return errors.Join(sysctl("ipv4/conf/all/rp_filter", "0"), sysctl("ipv4/conf/"+TapName+"/rp_filter", "0"))
	}))
	ensure.NoError(t, g.Do(func() error { return testnet.Configure("eth0", "", "203.0.113.99/32") }))
	server := at(testnet.WebIP, 9001)
	inbox := mailbox(t, testnet.Internet(), server)
	send(t, mailbox(t, g.Namespace, "203.0.113.99:1"), server, "spoofed")
	send(t, mailbox(t, g.Namespace, agentapi.GuestIP+":1"), server, "honest")
	wantFirst(t, inbox, "honest")
}

func TestNothingOutsideOpensAFlowToAGuest(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	// A neighbour of the host routes to the guest through it, and the host routes on.
	route := func(ip, via netip.Addr) *netlink.Route { return &netlink.Route{Dst: ipNet(ip, 32), Gw: via.AsSlice()} }
	ensure.NoError(t, netlink.RouteAdd(route(guestIP, g.inner)))
	for _, ip := range []netip.Addr{guestIP, g.inner} {
		r := route(ip, netip.MustParseAddr(testnet.HostIP))
		ensure.NoError(t, testnet.Internet().Do(func() error { return netlink.RouteAdd(r) }))
		defer func() { ensure.NoError(t, testnet.Internet().Do(func() error { return netlink.RouteDel(r) })) }()
	}
	host, err := net.ListenPacket("udp4", ":0")
	ensure.NoError(t, err)
	defer host.Close()
	server := at(testnet.WebIP, 9002)
	outside, inbox := mailbox(t, testnet.Internet(), server), mailbox(t, g.Namespace, ":9002")
	for _, ip := range []netip.Addr{guestIP, g.inner} {
		send(t, outside, at(ip.String(), 9002), "from outside")
		send(t, host, at(ip.String(), 9002), "from the host")
	}
	send(t, inbox, server, "question")
	send(t, outside, wantFirst(t, outside, "question"), "answer")
	wantFirst(t, inbox, "answer")
}

func TestIPv6IsOff(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	check := func(device string) error {
		value, err := os.ReadFile("/proc/sys/net/ipv6/conf/" + device + "/disable_ipv6")
		if err == nil && string(value) != "1\n" {
			return errors.New(device + " has IPv6")
		}
		return nil
	}
	ensure.NoError(t, check(vethName(g.index)))
	ensure.NoError(t, g.sandbox.inside(func() error { return errors.Join(check(TapName), check(uplinkName)) }))
}

func TestFlowsOfOneGuestAreBounded(t *testing.T) {
	h := openHost(t, Config{})
	h.flows = 20
	g := startGuest(t, h)
	for range h.flows {
		conn, err := g.dial(t.Context(), "tcp", webEcho)
		ensure.NoError(t, err)
		defer conn.Close()
	}
	g.wantRefused(t, "tcp", webEcho)
	conn, err := g.sandbox.Dial(t.Context(), guestEcho)
	ensure.NoError(t, err)
	ensure.NoError(t, roundTrip(conn)) // hostd still reaches the agent
}

func TestClosedFlowsDoNotCountTowardsTheBound(t *testing.T) {
	h := openHost(t, Config{})
	h.flows = 50
	g := startGuest(t, h)
	for range 4 * h.flows {
		g.wantOpen(t, "tcp", webEcho)
	}
}
