package network

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/nsexec"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

func control(t *testing.T, conn net.Conn, f func(fd int) error) {
	raw, err := conn.(syscall.Conn).SyscallConn()
	ensure.NoError(t, err)
	ensure.NoError(t, raw.Control(func(fd uintptr) { err = f(int(fd)) }))
	ensure.NoError(t, err)
}

func TestFirstSYNAfterTheTapOpensIsNotLost(t *testing.T) {
	h := openHost(t, Config{})
	// Other slots being made keep the kernel busy, which delays the tap's activation.
	ctx, cancel := context.WithCancel(t.Context())
	var churn sync.WaitGroup
	defer churn.Wait()
	defer cancel()
	churn.Go(func() {
		for index := nextIndex(); ctx.Err() == nil; {
			if n, err := h.Add(index, tapUID); err != nil || n.Close() != nil {
				t.Errorf("add a namespace: %v", err)
			}
		}
	})
	for range 10 {
		g := newGuest(t, h)
		g.plug(t)
		conn, err := g.sandbox.Dial(ctx, guestEcho)
		ensure.NoError(t, err)
		control(t, conn, func(fd int) error {
			info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			if err == nil && info.Total_retrans > 0 {
				t.Error("the SYN was sent twice")
			}
			if on, _ := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY); on == 0 {
				t.Error("Nagle's algorithm is on")
			}
			return err
		})
		ensure.NoError(t, roundTrip(conn))
	}
}

func TestDialNamesWhyItFailed(t *testing.T) {
	g := newGuest(t, openHost(t, Config{}))
	briefly := func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		_, err := g.sandbox.Dial(ctx, guestEcho)
		return err
	}
	if err := briefly(); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "tap") {
		t.Errorf("without a VMM: %v", err)
	}
	g.plug(t)
	if _, err := g.sandbox.Dial(t.Context(), 1); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("a closed port: %v", err)
	}
	ensure.NoError(t, g.nic.SetReadDeadline(time.Unix(1, 0)))
	ensure.NoError(t, g.Do(func() error { return netlink.LinkSetDown(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "eth0"}}) }))
	if err := briefly(); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a silent guest: %v", err)
	}
	ensure.NoError(t, g.sandbox.Close())
	if _, err := g.sandbox.Dial(t.Context(), guestEcho); err == nil {
		t.Error("a closed namespace was dialled")
	}
}

func TestOnlyItsUserOpensTheTap(t *testing.T) {
	g := newGuest(t, openHost(t, Config{}))
	for uid, want := range map[uintptr]error{tapUID + 1: unix.EPERM, tapUID: nil} {
		err := nsexec.Do(func() error {
			ensure.NoError(t, g.sandbox.Enter())
			fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
			if err != nil {
				return err
			}
			defer func() { _ = unix.Close(fd) }()
			// The raw call changes this thread alone.
			if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, uid, uid, uid); errno != 0 {
				return errno
			}
			req, _ := unix.NewIfreq(TapName)
			req.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
			return unix.IoctlIfreq(fd, unix.TUNSETIFF, req)
		})
		if !errors.Is(err, want) {
			t.Errorf("user %d: got %v, want %v", uid, err, want)
		}
	}
}

func vethGone(index int) bool {
	_, err := net.InterfaceByName(vethName(index))
	return err != nil
}

func TestCloseWakesReadersAndFreesTheNamespaceOfADeadGuest(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	reader, err := g.sandbox.Dial(t.Context(), guestEcho)
	ensure.NoError(t, err)
	orphan, err := g.sandbox.Dial(t.Context(), guestEcho)
	ensure.NoError(t, err)
	g.unplug()
	ensure.NoError(t, orphan.Close())
	ensure.NoError(t, g.sandbox.Close())
	if _, err := reader.Read(make([]byte, 1)); err == nil {
		t.Error("a connection outlived its namespace")
	}
	ensure.Eventually(t, "the veth is gone", func() bool { return vethGone(g.index) })
}

func TestAddReplacesAStaleVeth(t *testing.T) {
	stale := startGuest(t, openHost(t, Config{Owner: "crashed"}))
	indexes.Add(-1)
	g := startGuest(t, openHost(t, Config{}))
	if g.index != stale.index {
		t.Fatal("the test did not reuse the index")
	}
	g.wantOpen(t, "tcp", webEcho)
}

func TestAdoptKeepsTheRulesAndServesAgain(t *testing.T) {
	g := startGuest(t, openHost(t, Config{AllowPrivate: everything}))
	vmm := exec.Command("sleep", "600")
	ensure.NoError(t, nsexec.Do(func() error { return errors.Join(g.sandbox.Enter(), vmm.Start()) }))
	defer func() { _ = vmm.Process.Kill(); _ = vmm.Wait() }()
	ensure.NoError(t, g.sandbox.SetEgress(hostrpc.Egress{Deny: []string{testnet.OtherWebIP}}))
	stream, err := g.dial(t.Context(), "tcp", webEcho)
	ensure.NoError(t, err)
	defer stream.Close()

	ensure.NoError(t, g.sandbox.Close())
	ensure.NoError(t, roundTrip(stream))
	g.wantRefused(t, "tcp", otherEcho)

	h := openHost(t, Config{})
	if _, err := h.Adopt(g.index+1, vmm.Process.Pid); err == nil {
		t.Error("adopted the namespace of another index")
	}
	if _, err := h.Adopt(g.index, os.Getpid()); err == nil {
		t.Error("adopted the host's namespace")
	}
	g.sandbox, err = h.Adopt(g.index, vmm.Process.Pid)
	ensure.NoError(t, err)
	ensure.NoError(t, g.sandbox.Recall(nil))
	ensure.NoError(t, roundTrip(stream))
	g.wantDNS(t, true)
	g.wantRefused(t, "tcp", otherEcho)
	g.wantRefused(t, "tcp", at(testnet.PrivateIPs[0], testnet.EchoPort))
	conn, err := g.sandbox.Dial(t.Context(), guestEcho)
	ensure.NoError(t, err)
	ensure.NoError(t, roundTrip(conn))
	ensure.NoError(t, g.sandbox.SetEgress(hostrpc.Egress{}))
	g.wantOpen(t, "tcp", otherEcho)
}

func TestTeardownRemovesLinksAndRules(t *testing.T) {
	h := openHost(t, Config{})
	g := startGuest(t, h)
	ensure.NoError(t, h.Teardown())
	tables, err := new(nftables.Conn).ListTables()
	if err != nil || len(tables) > 0 || !vethGone(g.index) {
		t.Errorf("tables %v (%v), veth gone = %t", tables, err, vethGone(g.index))
	}
}

func TestBadConfigurationIsRefused(t *testing.T) {
	h := openHost(t, Config{Range: netip.MustParsePrefix("10.215.0.0/29")})
	for _, index := range []int{-1, 4} {
		if _, err := h.Add(index, tapUID); err == nil || h.Slots() != 4 {
			t.Errorf("index %d of %d was accepted", index, h.Slots())
		}
	}
	for _, r := range []string{"2001:db8::/64", "10.0.0.0/7", "10.0.0.0/31", "127.0.0.0/16", "169.254.0.0/16", "192.0.2.128/25"} {
		if _, err := Open(Config{Owner: "bad", Range: netip.MustParsePrefix(r)}); err == nil || !strings.Contains(err.Error(), r) {
			t.Errorf("%s: got %v, want an error that names it", r, err)
		}
	}
}

func BenchmarkAddAndClose(b *testing.B) {
	h := openHost(b, Config{})
	var closing time.Duration
	for b.Loop() {
		n, err := h.Add(nextIndex(), tapUID)
		ensure.NoError(b, err)
		start := time.Now()
		ensure.NoError(b, n.Close())
		closing += time.Since(start)
	}
	b.ReportMetric(float64(closing)/float64(b.N), "close-ns/op")
}

func BenchmarkDial(b *testing.B) {
	g := startGuest(b, openHost(b, Config{}))
	for b.Loop() {
		conn, err := g.sandbox.Dial(b.Context(), guestEcho)
		ensure.NoError(b, err)
		ensure.NoError(b, conn.Close())
	}
}

func BenchmarkFirstSetEgress(b *testing.B) {
	h := openHost(b, Config{})
	for b.Loop() {
		b.StopTimer()
		n, err := h.Add(nextIndex(), tapUID)
		ensure.NoError(b, err)
		b.StartTimer()
		ensure.NoError(b, n.SetEgress(hostrpc.Egress{Deny: []string{"0.0.0.0/0"}}))
		b.StopTimer()
		ensure.NoError(b, n.Close())
		b.StartTimer()
	}
}
