package network

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
)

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
	h.closed = h.private.plus(spansOf(own...))
	var errs []error
	for n := range h.namespaces.Range {
		errs = append(errs, n.(*Namespace).setClosed(h.closed))
	}
	return errors.Join(errs...)
}

// setClosed replaces the addresses that no egress rule can open.
func (n *Namespace) setClosed(closed spans) error {
	n.egressMu.Lock()
	defer n.egressMu.Unlock()
	if n.ctx.Err() != nil || slices.Equal(closed, n.closed) {
		return nil
	}
	err := n.inside(func() error { return n.replaceSet(privateSet, closed) })
	if err == nil {
		n.closed = closed
	}
	return err
}
