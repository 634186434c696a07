package network

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
)

// privateRanges are closed to guests unless Config.AllowPrivate opens them.
var privateRanges = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("10.0.0.0/8"),
	netip.MustParsePrefix("100.64.0.0/10"),
	netip.MustParsePrefix("127.0.0.0/8"),
	netip.MustParsePrefix("168.63.129.16/32"), // Azure's platform services
	netip.MustParsePrefix("169.254.0.0/16"),
	netip.MustParsePrefix("172.16.0.0/12"),
	netip.MustParsePrefix("192.0.0.0/24"),
	netip.MustParsePrefix("192.168.0.0/16"),
	netip.MustParsePrefix("198.18.0.0/15"),
	netip.MustParsePrefix("224.0.0.0/3"), // multicast, reserved and broadcast
}

// closeOwnAddresses makes every namespace refuse the host's present addresses, beside the private
// ranges. The host so stays closed to guests when its own table is gone, even while hostd is down.
func (h *Host) closeOwnAddresses() error {
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_V4)
	for errors.Is(err, netlink.ErrDumpInterrupted) {
		addrs, err = netlink.AddrList(nil, netlink.FAMILY_V4)
	}
	if err != nil {
		return fmt.Errorf("list the host's addresses: %w", err)
	}
	var own []netip.Prefix
	for _, a := range addrs {
		if ip, ok := netip.AddrFromSlice(a.IP.To4()); ok && !strings.HasPrefix(a.Label, vethPrefix) {
			own = append(own, netip.PrefixFrom(ip, 32))
		}
	}
	h.closedMu.Lock()
	defer h.closedMu.Unlock()
	h.closed = h.private.Plus(policy.SpansOf(own...))
	var errs []error
	for n := range h.namespaces.Range {
		errs = append(errs, n.(*Namespace).setClosed(h.closed))
	}
	return errors.Join(errs...)
}

// setClosed replaces the addresses that no egress rule can open.
func (n *Namespace) setClosed(closed policy.Spans) error {
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	if n.ctx.Err() != nil || slices.Equal(closed, n.closed) {
		return nil
	}
	if err := n.inside(func() error { return n.replaceSet(privateSet, closed) }); err != nil {
		return err
	}
	if n.closed = closed; n.spec.Egress.NeedsProxy() {
		return n.tellProxy(n.spec.Egress)
	}
	return nil
}
