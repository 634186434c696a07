package network

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/internal/machine/nsexec"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == egress.Subcommand { // as a Client starts it
		if err := egress.Serve(context.Background(), os.Args[2]); err != nil {
			panic(err)
		}
		return
	}
	os.Exit(testnet.Run(m.Run))
}

const (
	patience  = time.Minute
	tapUID    = 54321
	guestEcho = 7000
)

var indexes atomic.Int32

func nextIndex() int { return int(indexes.Add(1)) }

func openHost(t testing.TB, cfg Config) *Host {
	t.Helper()
	testnet.Require(t)
	if cfg.Owner == "" {
		cfg.Owner = t.Name()
	}
	if cfg.DNS == nil {
		cfg.DNS = []netip.AddrPort{netip.MustParseAddrPort(testnet.DNSIP + ":53")}
	}
	cfg.Logger = slog.New(slog.DiscardHandler)
	h, err := Open(cfg)
	ensure.NoError(t, err)
	t.Cleanup(func() { ensure.NoError(t, h.Teardown()) })
	return h
}

// guest stands in for a VM: a namespace with the guest's addresses, whose frames a pair of
// goroutines carries to and from the sandbox's tap.
type guest struct {
	*testnet.Namespace
	sandbox      *Namespace
	index        int
	outer, inner netip.Addr
	nic, tap     *os.File
	pumps        sync.WaitGroup
}

// newGuest makes a guest that echoes on guestEcho, and is not plugged in yet.
func newGuest(t testing.TB, h *Host) *guest {
	t.Helper()
	g := &guest{index: nextIndex()}
	var err error
	g.outer, g.inner, _ = h.ends(g.index)
	g.sandbox, err = h.Add(g.index, tapUID)
	ensure.NoError(t, err)
	g.Namespace, err = testnet.NewNamespace()
	ensure.NoError(t, err)
	var l net.Listener
	ensure.NoError(t, g.Do(func() error {
		if g.nic, err = openTap("eth0"); err != nil {
			return err
		}
		link, err := netlink.LinkByName("eth0")
		if err != nil {
			return err
		}
		l, err = net.Listen("tcp4", ":"+strconv.Itoa(guestEcho))
		return errors.Join(err, netlink.LinkSetHardwareAddr(link, guestMAC),
			testnet.Configure("eth0", agentapi.GatewayIP, agentapi.GuestIP+"/30"))
	}))
	go echo(l)
	t.Cleanup(func() {
		ensure.NoError(t, errors.Join(l.Close(), g.sandbox.Remove(), g.nic.Close(), g.Close()))
		g.unplug()
	})
	return g
}

func startGuest(t testing.TB, h *Host) *guest {
	t.Helper()
	g := newGuest(t, h)
	g.plug(t)
	conn, err := g.sandbox.Dial(t.Context(), guestEcho)
	ensure.NoError(t, err)
	ensure.NoError(t, conn.Close())
	return g
}

func (g *guest) plug(t testing.TB) {
	ensure.NoError(t, nsexec.Do(func() (err error) {
		if err = g.sandbox.Enter(); err == nil {
			g.tap, err = openTap(TapName)
		}
		return err
	}))
	pump := func(dst, src *os.File) {
		buf := make([]byte, 1<<16)
		for n, err := src.Read(buf); err == nil; n, err = src.Read(buf) {
			_, _ = dst.Write(buf[:n])
		}
	}
	g.pumps.Go(func() { pump(g.tap, g.nic) })
	g.pumps.Go(func() { pump(g.nic, g.tap) })
}

func (g *guest) unplug() {
	_ = g.tap.Close()
	_ = g.nic.SetReadDeadline(time.Unix(1, 0))
	g.pumps.Wait()
}

func openTap(name string) (*os.File, error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	req, _ := unix.NewIfreq(name)
	req.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, req); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}

func echo(l net.Listener) {
	for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
		go func(conn net.Conn) {
			defer conn.Close()
			_, _ = io.Copy(conn, conn)
		}(conn)
	}
}

// hostEcho serves on every address of the host, and returns the port.
func hostEcho(t *testing.T) int {
	l, err := net.Listen("tcp4", ":0")
	ensure.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	go echo(l)
	return l.Addr().(*net.TCPAddr).Port
}

func at(ip string, port int) string { return net.JoinHostPort(ip, strconv.Itoa(port)) }

func (g *guest) dial(ctx context.Context, transport, addr string) (conn net.Conn, err error) {
	err = g.Do(func() error {
		conn, err = (&net.Dialer{Timeout: patience}).DialContext(ctx, transport, addr)
		return err
	})
	return conn, err
}

func roundTrip(conn net.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := conn.Write([]byte("ping")); err != nil {
		return err
	}
	reply := make([]byte, 4)
	if _, err := io.ReadFull(conn, reply); err != nil || string(reply) == "ping" {
		return err
	}
	return errors.New("a wrong echo")
}

type dialer func(ctx context.Context, transport, addr string) (net.Conn, error)

func (d dialer) echoes(transport, addr string) error {
	conn, err := d(context.Background(), transport, addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	return roundTrip(conn)
}

var fromHost dialer = (&net.Dialer{Timeout: patience}).DialContext

func (g *guest) wantOpen(t *testing.T, transport, addr string) {
	t.Helper()
	if err := dialer(g.dial).echoes(transport, addr); err != nil {
		t.Errorf("%s to %s: %v", transport, addr, err)
	}
}

// wantRefused first proves that the server is there, by reaching it from the host.
func (g *guest) wantRefused(t *testing.T, transport, addr string) {
	t.Helper()
	ensure.NoError(t, fromHost.echoes(transport, addr))
	if err := dialer(g.dial).echoes(transport, addr); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("%s to %s: got %v, want a refusal", transport, addr, err)
	}
}
