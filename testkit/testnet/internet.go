package testnet

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/machine/nsexec"
)

// The addresses of the test's world. All come from the ranges reserved for documentation.
const (
	// HostIP is the public address of the tests' own namespace.
	HostIP = "192.0.2.2"
	// RouterIP is the internet's end of the link. It has no route to the sandboxes' range.
	RouterIP = "192.0.2.1"
	// WebIP and OtherWebIP answer HTTP on port 80 with Greeting, and echo TCP and UDP on EchoPort.
	WebIP      = "198.51.100.10"
	OtherWebIP = "203.0.113.10"
	// DNSIP resolves WebName, and the names below it, over UDP and TCP.
	DNSIP = "198.51.100.53"
)

const (
	// WebName has the address WebIP. Every name below it is an alias of a host at OtherWebIP.
	WebName = "web.test"
	// PrivateName is below WebName, and has the first of PrivateIPs instead.
	PrivateName = "private." + WebName
	// EchoPort sends back what it gets.
	EchoPort = 7
	// Greeting is what the web servers say to a client that appears as HostIP.
	Greeting = greetingPrefix + HostIP

	greetingPrefix = "hello, "
)

// PrivateIPs answer like WebIP, from ranges that are closed to guests.
var PrivateIPs = []string{"10.99.0.10", "172.16.9.10", "192.168.9.10", "100.64.9.10", "169.254.9.10"}

var internet *Namespace

// Internet returns the namespace that plays the internet.
func Internet() *Namespace { return internet }

// Namespace is a network namespace that a test made.
type Namespace struct{ file *os.File }

// NewNamespace makes a namespace that has only its loopback.
func NewNamespace() (*Namespace, error) {
	n := &Namespace{}
	return n, nsexec.Do(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a network namespace: %w", err)
		}
		if n.file, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return err
		}
		return Configure("lo", "")
	})
}

// Do runs f in the namespace. Sockets that f opens stay there; goroutines that it starts do not.
func (n *Namespace) Do(f func() error) error {
	return nsexec.Do(func() error {
		if err := unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter a network namespace: %w", err)
		}
		return f()
	})
}

// Close lets go of the namespace.
func (n *Namespace) Close() error { return n.file.Close() }

// Configure brings up a device of the calling thread's namespace, with addresses in CIDR form and,
// unless gateway is empty, the default route.
func Configure(device, gateway string, addresses ...string) error {
	link, err := netlink.LinkByName(device)
	if err != nil {
		return fmt.Errorf("find %s: %w", device, err)
	}
	for _, a := range addresses {
		addr, err := netlink.ParseAddr(a)
		if err == nil {
			err = netlink.AddrAdd(link, addr)
		}
		if err != nil {
			return fmt.Errorf("add %s to %s: %w", a, device, err)
		}
	}
	if err = netlink.LinkSetUp(link); err == nil && gateway != "" {
		err = netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: net.ParseIP(gateway)})
	}
	if err != nil {
		return fmt.Errorf("bring up %s: %w", device, err)
	}
	return nil
}

// startInternet builds the world. Its servers run until the process ends.
func startInternet() (err error) {
	if internet, err = NewNamespace(); err != nil {
		return err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name = "wan"
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = "lan", netlink.NsFd(internet.file.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("link the host to the internet: %w", err)
	}
	if err := errors.Join(Configure("lo", ""), Configure("wan", RouterIP, HostIP+"/24")); err != nil {
		return err
	}
	return internet.Do(func() error {
		// A new namespace inherits this from the machine.
		if err := os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("0"), 0o600); err != nil {
			return err
		}
		errs := []error{Configure("lan", "", RouterIP+"/24"), Configure("lo", "", DNSIP+"/32"), serveDNS()}
		for _, ip := range append([]string{WebIP, OtherWebIP}, PrivateIPs...) {
			errs = append(errs, Configure("lo", "", ip+"/32"), serveWeb(ip), serveEcho(ip))
		}
		return errors.Join(errs...)
	})
}

func serveWeb(ip string) error {
	l, err := net.Listen("tcp4", ip+":80")
	if err != nil {
		return err
	}
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		peer, _, _ := net.SplitHostPort(r.RemoteAddr)
		_, _ = io.WriteString(w, greetingPrefix+peer)
	})}
	go func() { _ = server.Serve(l) }()
	return nil
}

func serveEcho(ip string) error {
	return serve(ip, EchoPort, func(p []byte) []byte { return p }, func(c net.Conn) { _, _ = io.Copy(c, c) })
}

// serve answers one port over both UDP and TCP.
func serve(ip string, port uint16, datagram func([]byte) []byte, stream func(net.Conn)) error {
	addr := netip.AddrPortFrom(netip.MustParseAddr(ip), port).String()
	udp, err := net.ListenPacket("udp4", addr)
	if err != nil {
		return err
	}
	tcp, err := net.Listen("tcp4", addr)
	if err != nil {
		return err
	}
	go func() {
		buf := make([]byte, 1<<16)
		for {
			n, peer, err := udp.ReadFrom(buf)
			if err != nil {
				return
			}
			_, _ = udp.WriteTo(datagram(buf[:n]), peer)
		}
	}()
	go func() {
		for {
			conn, err := tcp.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				stream(conn)
			}()
		}
	}()
	return nil
}
