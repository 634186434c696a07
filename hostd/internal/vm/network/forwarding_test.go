package network

import (
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

// neighbour makes a machine at PREFIX.2 on a network of its own, whose gateway is the host.
func neighbour(t *testing.T, device, prefix string) *testnet.Namespace {
	lan, ns := ensure.Value(testnet.NewLAN()), ensure.Value(testnet.NewNamespace())
	ensure.Value(lan.Attach(nil, device, prefix+".1/24"))
	ensure.Value(lan.Attach(ns, "eth0", prefix+".2/24"))
	ensure.NoError(t, ns.Do(func() error { return testnet.Configure("eth0", prefix+".1") }))
	t.Cleanup(func() { ensure.NoError(t, deleteLink(device), ns.Close(), lan.Close()) })
	// A new link drops its first packets, and a datagram that waits for ARP would be overtaken.
	address := at(prefix+".1", hostEcho(t))
	ensure.NoError(t, ns.Do(func() error { return fromHost.echoes("tcp4", address) }))
	return ns
}

// transit joins two neighbours to the host, and returns a function that reports whether the host routes between them.
func transit(t *testing.T) func() bool {
	sender, receiver := neighbour(t, "left", "198.19.1"), neighbour(t, "right", "198.19.0")
	send := func(to net.Addr, text string) error {
		conn, err := net.Dial("udp4", to.String())
		if err != nil {
			return err
		}
		_, err = conn.Write([]byte(text))
		return errors.Join(err, conn.Close())
	}
	return func() bool {
		var in net.PacketConn
		ensure.NoError(t, receiver.Do(func() (err error) { in, err = net.ListenPacket("udp4", "198.19.0.2:0"); return err }))
		defer in.Close()
		// The host's own datagram follows the other one, so nothing has to wait for what never comes.
		ensure.NoError(t, sender.Do(func() error { return send(in.LocalAddr(), "routed") }), send(in.LocalAddr(), "direct"))
		buf := make([]byte, 6)
		ensure.NoError(t, in.SetReadDeadline(time.Now().Add(patience)))
		_, _, err := in.ReadFrom(buf)
		ensure.NoError(t, err)
		return string(buf) == "routed"
	}
}

func setIPForward(t *testing.T, value string) {
	testnet.Require(t)
	before := ensure.Value(os.ReadFile("/proc/sys/net/ipv4/ip_forward"))
	ensure.NoError(t, sysctl("ipv4/ip_forward", value))
	t.Cleanup(func() { ensure.NoError(t, sysctl("ipv4/ip_forward", string(before))) })
}

func TestOnlyGuestsGainForwarding(t *testing.T) {
	setIPForward(t, "0")
	routes := transit(t)
	h := openHost(t, Config{})
	g := startGuest(t, h)
	if g.wantOpen(t, "tcp", webEcho); routes() {
		t.Fatal("the host routes between its other networks")
	}
	if h = openHost(t, Config{}); routes() {
		t.Fatal("the host routes after a restart of hostd")
	}
	ensure.NoError(t, openHost(t, Config{Owner: "second"}).Teardown())
	g.wantOpen(t, "tcp", webEcho)

	ensure.NoError(t, h.Teardown())
	if routes() || forwarding("wan") != "0" {
		t.Error("forwarding outlasts the last hostd")
	}
}

func TestForwardingFollowsTheHost(t *testing.T) {
	setIPForward(t, "0")
	h := openHost(t, Config{})
	g := startGuest(t, h)
	watch(t, h)
	routes := transit(t)
	ensure.Eventually(t, "a new device carries replies to guests", func() bool { return forwarding("left") != "0" })
	if routes() {
		t.Fatal("the host routes between new devices")
	}
	setIPForward(t, "1") // as Docker does when it starts
	ensure.Eventually(t, "the host routes", routes)
	g.wantOpen(t, "tcp", webEcho)

	setIPForward(t, "0")
	ensure.Eventually(t, "guests have forwarding again", func() bool { return forwarding("wan") != "0" && forwarding(vethName(g.index)) != "0" })
	if g.wantOpen(t, "tcp", webEcho); routes() {
		t.Error("the host still routes")
	}
}

func TestAHostThatRoutedGoesOnRouting(t *testing.T) {
	for _, setting := range []string{"ipv4/ip_forward", "ipv4/conf/left/forwarding"} {
		t.Run(setting, func(t *testing.T) {
			setIPForward(t, "0")
			routes := transit(t)
			ensure.NoError(t, sysctl(setting, "1"))
			openHost(t, Config{})
			h := openHost(t, Config{})
			ensure.Eventually(t, "the host routes after a restart of hostd", routes)
			ensure.NoError(t, h.Teardown())
			ensure.Eventually(t, "the host routes without hostd", routes)
		})
	}
}
