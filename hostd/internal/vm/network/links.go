package network

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

// Each link joins just two parties, so all can have the same hardware addresses.
var (
	guestMAC, _   = net.ParseMAC(agentapi.GuestMAC)
	gatewayMAC, _ = net.ParseMAC(agentapi.GatewayMAC)
	outerMAC      = net.HardwareAddr{0x02, 0x77, 0, 0, 1, 1}
	innerMAC      = net.HardwareAddr{0x02, 0x77, 0, 0, 1, 2}
)

// disableIPv6 acts on a device, or on "default". A kernel without IPv6 needs nothing.
func disableIPv6(device string) error {
	if err := sysctl("ipv6/conf/"+device+"/disable_ipv6", "1"); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// addTap makes the tap in the calling thread's namespace.
func addTap(uid int) error {
	if err := createTap(uid); err != nil {
		return fmt.Errorf("create the tap with /dev/net/tun: %w", err)
	}
	tap, err := netlink.LinkByName(TapName)
	if err != nil {
		return fmt.Errorf("find the tap: %w", err)
	}
	if err := netlink.LinkSetHardwareAddr(tap, gatewayMAC); err != nil {
		return fmt.Errorf("set the tap's hardware address: %w", err)
	}
	// A tap has a queue of its own.
	if err := netlink.QdiscReplace(&netlink.GenericQdisc{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: tap.Attrs().Index, Parent: netlink.HANDLE_ROOT},
		QdiscType:  "noqueue",
	}); err != nil {
		return fmt.Errorf("remove the tap's queue: %w", err)
	}
	return bringUp(tap, ipNet(gatewayIP, agentapi.PrefixLength), guestIP, guestMAC)
}

func createTap(uid int) error {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	req, err := unix.NewIfreq(TapName)
	if err != nil {
		return err
	}
	req.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, req); err != nil {
		return err
	}
	if err := unix.IoctlSetInt(fd, unix.TUNSETOWNER, uid); err != nil {
		return err
	}
	return unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)
}

// addUplink joins the calling thread's namespace to the host's. The host's end stays down.
func (h *Host) addUplink(index int, outer, inner netip.Addr) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = uplinkName, innerMAC
	attrs.NumTxQueues, attrs.NumRxQueues = 1, 1
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = vethName(index), outerMAC, netlink.NsFd(h.ns.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("create veth %s: %w", vethName(index), err)
	}
	if err := bringUp(veth, ipNet(inner, 31), outer, outerMAC); err != nil {
		return err
	}
	if err := netlink.RouteAdd(&netlink.Route{LinkIndex: veth.Index, Gw: outer.AsSlice()}); err != nil {
		return fmt.Errorf("add the default route: %w", err)
	}
	return nil
}

// connect puts the host's end of a veth under the owner's rules, and then brings it up.
func (h *Host) connect(index int, outer, inner netip.Addr) error {
	veth, err := h.claim(index)
	if err != nil {
		return err
	}
	if err := errors.Join(disableIPv6(vethName(index)), setForwarding(vethName(index), "1")); err != nil {
		return err
	}
	return bringUp(veth, ipNet(outer, 31), inner, innerMAC)
}

func (h *Host) claim(index int) (netlink.Link, error) {
	veth, err := netlink.LinkByName(vethName(index))
	if err == nil {
		err = netlink.LinkSetGroup(veth, int(h.group))
	}
	if err != nil {
		return nil, fmt.Errorf("claim veth %s: %w", vethName(index), err)
	}
	return veth, nil
}

// bringUp gives a link its address and its only neighbour. A permanent entry spares the first
// packet a round trip, and does not count towards the kernel's limit, which all namespaces share.
func bringUp(link netlink.Link, addr *net.IPNet, peer netip.Addr, peerMAC net.HardwareAddr) error {
	err := netlink.AddrAdd(link, &netlink.Addr{IPNet: addr})
	if err == nil {
		err = netlink.LinkSetUp(link)
	}
	if err == nil {
		err = netlink.NeighSet(&netlink.Neigh{
			LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: peer.AsSlice(), HardwareAddr: peerMAC,
		})
	}
	if err != nil {
		return fmt.Errorf("bring up %s: %w", link.Attrs().Name, err)
	}
	return nil
}

// checkUplink makes sure that the calling thread's namespace is the one with the given address.
func checkUplink(inner netip.Addr) error {
	uplink, err := netlink.LinkByName(uplinkName)
	if err != nil {
		return fmt.Errorf("find the namespace's veth: %w", err)
	}
	addrs, err := netlink.AddrList(uplink, netlink.FAMILY_V4)
	if err != nil {
		return fmt.Errorf("read the namespace's address: %w", err)
	}
	if len(addrs) != 1 || !addrs[0].IP.Equal(inner.AsSlice()) {
		return fmt.Errorf("the namespace has the addresses %v, not %s", addrs, inner)
	}
	return nil
}

func deleteLink(name string) error {
	return deleteLinks(name, nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)))
}

// deleteLinkGroup waits for the kernel once, however many links the group has.
func deleteLinkGroup(group uint32) error {
	return deleteLinks("the sandboxes' veths", nl.NewRtAttr(unix.IFLA_GROUP, nl.Uint32Attr(group)))
}

func deleteLinks(what string, match *nl.RtAttr) error {
	req := nl.NewNetlinkRequest(unix.RTM_DELLINK, unix.NLM_F_ACK)
	req.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	req.AddData(match)
	if _, err := req.Execute(unix.NETLINK_ROUTE, 0); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete %s: %w", what, err)
	}
	return nil
}
