package egress

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/linux/netns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/connlog"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/dns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/proxy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// guest is what the process holds for one VM.
type guest struct {
	ns  *os.File
	log connlog.Log
	// These are nil while the rules need no proxy.
	proxy *proxy.Guest
	dns   *dns.Server
	// resolvers are dns's.
	resolvers string

	sandbox   string
	setAt     uint64
	secrets   []hostrpc.SecretRef
	authority []byte
}

// IDOf identifies the guest of a network namespace.
func IDOf(ns *os.File) (GuestID, error) {
	info, err := ns.Stat()
	if err != nil {
		return 0, err
	}
	return GuestID(info.Sys().(*syscall.Stat_t).Ino), nil
}

func openGuest(req setRequest) (*guest, error) {
	ns, err := os.Open(req.Namespace)
	if err != nil {
		return nil, err
	}
	if id, err := IDOf(ns); err != nil || id != req.ID {
		return nil, errors.Join(fmt.Errorf("%s is not the sandbox's network namespace", req.Namespace), err, ns.Close())
	}
	g := &guest{ns: ns}
	for _, line := range req.Log {
		g.log.Add(line)
	}
	return g, nil
}

// apply starts, changes or stops the guest's proxy and DNS server.
func (g *guest) apply(spec Spec, home *os.File, keys *proxy.Keyring) error {
	p, err := policy.Parse(spec.Egress)
	if err != nil {
		return err
	}
	rules, resolvers := proxy.Rules{Policy: p, Forwarding: spec.Egress.Forwarding, Closed: spec.Closed}, fmt.Sprint(spec.Resolvers)
	if g.proxy != nil && spec.Egress.NeedsProxy() && resolvers == g.resolvers {
		g.proxy.SetRules(rules)
		return nil
	}
	if g.stop(); !spec.Egress.NeedsProxy() {
		return nil
	}
	g.resolvers = resolvers
	err = netns.Visit(g.ns, home, func() error {
		lc := net.ListenConfig{Control: withoutPacing, KeepAlive: -1} // probes would wake an idle guest, and give up on a frozen one
		lc.SetMultipathTCP(false)
		l, err := lc.Listen(context.Background(), "tcp4", net.JoinHostPort(agentapi.GatewayIP, strconv.Itoa(Port)))
		if err != nil {
			return err
		}
		g.proxy = proxy.Serve(l.(*net.TCPListener), proxy.Config{
			Destination: destination, Lookup: spec.Resolvers.Lookup, Keys: keys, Log: &g.log,
			Dial: func(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
				return netns.Dial(ctx, g.ns, home, to, Mark)
			},
		}, rules)
		g.dns, err = dns.Listen(spec.Resolvers, g.proxy.MayLookUp)
		return err
	})
	if err != nil {
		g.stop()
	}
	return err
}

func (g *guest) stop() {
	g.dns.Close()
	g.proxy.Close()
	g.dns, g.proxy = nil, nil
}

func (g *guest) close() {
	g.stop()
	_ = g.ns.Close()
}

// withoutPacing gives a listener's connections the congestion control that every kernel has. The host's may be BBR, which
// spaces packets with a timer, and the link to a guest has no queue that this would spare.
func withoutPacing(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") })
}

// destination returns the address that a connection had before the kernel redirected it.
func destination(conn *net.TCPConn) (netip.AddrPort, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	// The option gives a sockaddr_in, for which x/sys has no getter. This one's first field has the same size.
	var option *unix.IPv6Mreq
	failed := raw.Control(func(fd uintptr) { option, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST) })
	if err := errors.Join(failed, err); err != nil {
		return netip.AddrPort{}, err
	}
	sockaddr := option.Multiaddr
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sockaddr[4:8])), binary.BigEndian.Uint16(sockaddr[2:4])), nil
}
