package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"net"

	"github.com/vishvananda/netlink"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
)

const uplink = "eth0"

func configureNetwork() error {
	if err := awaitDevice("/sys/class/net/" + uplink); err != nil {
		return err
	}
	// IPv6 would solicit routers for ever, and the host carries none of it.
	if err := writeSetting("/proc/sys/net/ipv6/conf/"+uplink+"/disable_ipv6", "1"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	iface, err := net.InterfaceByName(uplink)
	if err != nil {
		return err
	}
	gatewayMAC, err := net.ParseMAC(agentapi.GatewayMAC)
	if err != nil {
		return err
	}
	const loopbackIndex = 1
	loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}
	link := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: iface.Index}}
	gateway := net.ParseIP(agentapi.GatewayIP)
	address := &net.IPNet{IP: net.ParseIP(agentapi.GuestIP), Mask: net.CIDRMask(agentapi.PrefixLength, 32)}

	if err := errors.Join(netlink.LinkSetUp(loopback), netlink.LinkSetUp(link)); err != nil {
		return fmt.Errorf("bring up the links: %w", err)
	}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: address}); err != nil {
		return fmt.Errorf("add the address: %w", err)
	}
	if err := netlink.RouteAdd(&netlink.Route{LinkIndex: iface.Index, Gw: gateway}); err != nil {
		return fmt.Errorf("add the default route: %w", err)
	}
	// A permanent entry spares a restored guest the ARP exchange before its first reply.
	neighbour := &netlink.Neigh{LinkIndex: iface.Index, State: netlink.NUD_PERMANENT, IP: gateway, HardwareAddr: gatewayMAC}
	if err := netlink.NeighSet(neighbour); err != nil {
		return fmt.Errorf("add the gateway's neighbour entry: %w", err)
	}
	return nil
}
