package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
)

// The kernel forwards a packet if the device that it came in by has forwarding on. Replies to guests can
// come in by any device, so on a host that does not forward, hostd turns it on for each, and drops what
// they would then forward to anything but a sandbox. It leaves ip_forward alone, which therefore still
// says whether the host's operator, or a program such as Docker, wants the host to route.

// forGuestsOnly is the value of a device's forwarding setting that hostd writes. The kernel takes it as
// it does 1, and it tells every later hostd that nobody else asked for forwarding there.
const forGuestsOnly = "2"

func forwardingOf(device string) string { return "ipv4/conf/" + device + "/forwarding" }

// forwarding returns a device's setting, or "" if it has none. That of "all" is ip_forward.
func forwarding(device string) string {
	value, _ := os.ReadFile("/proc/sys/net/" + forwardingOf(device))
	return strings.TrimSpace(string(value))
}

// setForwarding writes a device's setting. It is no error if the device has gone.
func setForwarding(device, value string) error {
	if err := sysctl(forwardingOf(device), value); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// devicesForGuests returns the devices that forward, or are to, only for guests' sake. Veths are among them.
func devicesForGuests() ([]netlink.Link, error) {
	if forwarding("all") != "0" {
		return nil, nil
	}
	const tries = 10
	links, err := netlink.LinkList()
	for n := 1; n < tries && errors.Is(err, netlink.ErrDumpInterrupted); n++ {
		links, err = netlink.LinkList()
	}
	if err != nil {
		return nil, fmt.Errorf("list the host's network devices: %w", err)
	}
	return slices.DeleteFunc(links, func(l netlink.Link) bool {
		value := forwarding(l.Attrs().Name)
		return l.Attrs().Flags&net.FlagLoopback != 0 || value != "0" && value != forGuestsOnly
	}), nil
}

func isVeth(l netlink.Link) bool { return strings.HasPrefix(l.Attrs().Name, vethPrefix) }

// transitRules drop what the devices would forward to anything but a sandbox.
func transitRules(devices []netlink.Link) []terms {
	rules := []terms{
		rule(is(meta(expr.MetaKeyOIFNAME), []byte(vethPrefix)), accept()),
		// Containers that start while hostd is down get their replies.
		rule(state(replies), accept()),
	}
	for _, d := range devices {
		index := native(uint32(d.Attrs().Index))
		match := is(meta(expr.MetaKeyIIF), index)
		if d.Type() == "bridge" {
			// With br_netfilter, frames that only cross a bridge come by here too.
			match = rule(match, isNot(meta(expr.MetaKeyOIF), index))
		}
		if !isVeth(d) {
			rules = append(rules, rule(match, drop()))
		}
	}
	return rules
}

// startForwarding turns forwarding on for the devices. Their transitRules must be installed first.
func startForwarding(devices []netlink.Link) (err error) {
	for _, d := range devices {
		if name := d.Attrs().Name; forwarding(name) == "0" {
			err = errors.Join(err, setForwarding(name, forGuestsOnly))
		}
	}
	return err
}

// stopForwarding undoes startForwarding, unless another owner's guests still need it.
func (h *Host) stopForwarding() error {
	tables, err := (&nftables.Conn{}).ListTablesOfFamily(nftables.TableFamilyIPv4)
	if err != nil {
		return fmt.Errorf("list nftables tables: %w", err)
	}
	if slices.ContainsFunc(tables, func(t *nftables.Table) bool { return strings.HasPrefix(t.Name, tablePrefix) && t.Name != h.table() }) {
		return nil
	}
	devices, err := devicesForGuests()
	for _, d := range devices {
		err = errors.Join(err, setForwarding(d.Attrs().Name, "0"))
	}
	return err
}

// concernsHostDevice reports whether an RTM_NEWNETCONF message is about all devices, or one that is no sandbox's veth.
func concernsHostDevice(message []byte) bool {
	const indexAt = 8 // after the headers of the message and of its first attribute
	if len(message) < indexAt+4 {
		return true
	}
	index := int32(binary.NativeEndian.Uint32(message[indexAt:]))
	if index < 0 {
		return true
	}
	link, err := netlink.LinkByIndex(int(index))
	if err != nil {
		return !errors.As(err, new(netlink.LinkNotFoundError))
	}
	return !isVeth(link)
}
