package egressbench

import (
	"errors"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/linux/netns"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/internal/machine/nsexec"
)

// guest stands in for a VM. It lasts as long as the process.
type guest struct {
	ns      *os.File
	sandbox *network.Namespace
}

func startGuest(host *network.Host) (_ *guest, err error) {
	g := &guest{}
	if g.sandbox, err = host.Add(0, 0); err != nil {
		return nil, err
	}
	var tap, nic *os.File
	if err := nsexec.Do(func() (err error) {
		if err = g.sandbox.Enter(); err == nil {
			tap, err = openTap(network.TapName)
		}
		return err
	}); err != nil {
		return nil, err
	}
	if g.ns, err = inNewNamespace(func() (err error) {
		if nic, err = openTap("eth0"); err != nil {
			return err
		}
		mac, _ := net.ParseMAC(agentapi.GuestMAC)
		return errors.Join(netlink.LinkSetHardwareAddr(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "eth0"}}, mac),
			bringUp("eth0", agentapi.GuestIP+"/30", agentapi.GatewayIP))
	}); err != nil {
		return nil, err
	}
	go copyFrames(tap, nic)
	go copyFrames(nic, tap)
	return g, nil
}

// openTap attaches to a tap with the offloads that virtio negotiates.
func openTap(name string) (*os.File, error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	req, _ := unix.NewIfreq(name) // it is short enough
	req.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	err = errors.Join(unix.IoctlIfreq(fd, unix.TUNSETIFF, req), unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4))
	return os.NewFile(uintptr(fd), name), err
}

func copyFrames(dst, src *os.File) {
	buf := make([]byte, 1<<17)
	for n, err := src.Read(buf); err == nil; n, err = src.Read(buf) {
		_, _ = dst.Write(buf[:n]) // a link may lose a frame
	}
}

// inNewNamespace runs f in a new network namespace, and returns that.
func inNewNamespace(f func() error) (ns *os.File, err error) {
	err = nsexec.Do(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		if ns, err = netns.Current(); err != nil {
			return err
		}
		return f()
	})
	return ns, err
}

// bringUp gives a device of the calling thread's namespace an address in CIDR form and, unless gateway is empty, the default route.
func bringUp(device, address, gateway string) error {
	link, err := netlink.LinkByName(device)
	if err != nil {
		return err
	}
	addr, err := netlink.ParseAddr(address)
	if err != nil {
		return err
	}
	if err := errors.Join(netlink.AddrAdd(link, addr), netlink.LinkSetUp(link)); err != nil || gateway == "" {
		return err
	}
	return netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: net.ParseIP(gateway)})
}
