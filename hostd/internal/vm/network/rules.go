package network

import (
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const (
	// MaxFlows bounds what one guest can take of the host's connection tracking table.
	MaxFlows = 8192
	// maxDNSRate bounds the datagrams and connections that one guest sends to hostd each second.
	maxDNSRate = 500
)

// A namespace outlives the hostd that made it, so later releases must know these names.
const (
	namespaceTable = "warren"
	privateSet     = "private"
	deniedSet      = "denied"
)

const replies = expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED

func (h *Host) table() string { return fmt.Sprintf("%s%08x", tablePrefix, h.group) }

// installRules replaces the owner's table in the host's namespace. The rules judge only packets from or
// to the owner's veths, and those that the host would not forward without hostd, so other hostds and the
// host's own firewall are not disturbed.
func (h *Host) installRules(conn *nftables.Conn) error {
	devices, err := devicesForGuests()
	if err != nil {
		return err
	}
	fromGuest := is(meta(expr.MetaKeyIIFGROUP), native(h.group))
	toGuest := is(meta(expr.MetaKeyOIFGROUP), native(h.group))
	fromAnyOwnersGuest := is(meta(expr.MetaKeyIIFNAME), []byte(vethPrefix))
	toAnyOwnersGuest := is(meta(expr.MetaKeyOIFNAME), []byte(vethPrefix))
	spoofed := is(terms{&expr.Fib{Register: 1, FlagSADDR: true, FlagIIF: true, ResultOIF: true}}, native(0))
	toHost := isNot(terms{&expr.Fib{Register: 1, FlagDADDR: true, ResultADDRTYPE: true}}, native(unix.RTN_UNICAST))

	b := newBatch(h.table())
	b.conn = conn
	b.deleteTable()
	b.conn.AddTable(b.table)
	b.addSet(privateSet, h.private)
	b.refuseChain()
	b.chain("screen",
		rule(spoofed, drop()),
		rule(toHost, refuse()),
		rule(inSet(destination(), privateSet), refuse()))
	// This runs before any DNAT, which would disguise a port that the host publishes.
	b.filter("prerouting", nftables.ChainHookPrerouting, nftables.ChainPriorityRaw,
		rule(fromGuest, jump("screen")))
	// These two run after it, since it can also lead to the host or to a private address.
	b.filter("input", nftables.ChainHookInput, nftables.ChainPriorityFilter,
		rule(fromGuest, refuse()))
	b.filter("forward", nftables.ChainHookForward, nftables.ChainPriorityFilter,
		rule(fromGuest, toAnyOwnersGuest, refuse()),
		rule(fromAnyOwnersGuest, toGuest, refuse()),
		rule(fromGuest, inSet(destination(), privateSet), refuse()),
		rule(fromGuest, state(expr.CtStateBitINVALID), drop()), // it would leave untranslated
		rule(toGuest, state(replies), accept()),
		rule(toGuest, drop()))
	b.filter("transit", nftables.ChainHookForward, nftables.ChainPriorityFilter, transitRules(devices)...)
	b.masquerade(rule(fromGuest, inRange(source(), h.cfg.Range)))
	if err := b.commit(); err != nil {
		return fmt.Errorf("install nftables table %s: %w", h.table(), err)
	}
	return startForwarding(devices)
}

func (h *Host) removeRules() error {
	b := newBatch(h.table())
	b.deleteTable()
	if err := b.commit(); err != nil {
		return fmt.Errorf("remove nftables table %s: %w", h.table(), err)
	}
	return nil
}

// installNamespaceRules makes the table of the calling thread's namespace. It repeats the host's
// check of private ranges and of its own addresses, so that they stay closed if someone flushes the
// host's rules. The caller holds closedMu.
func (h *Host) installNamespaceRules() error {
	tooMany := terms{&expr.Connlimit{Count: h.flows, Flags: expr.NFT_CONNLIMIT_F_INV}}
	withinRate := terms{&expr.Limit{Type: expr.LimitTypePkts, Rate: maxDNSRate, Unit: expr.LimitTimeSecond, Burst: maxDNSRate}}

	b := newBatch(namespaceTable)
	b.conn.AddTable(b.table)
	b.addSet(privateSet, h.closed)
	b.addSet(deniedSet, nil)
	b.refuseChain()
	// Traffic between hostd and the guest is not tracked. A restored guest remembers connections
	// that this namespace never saw, and a guest that fills the table must stay reachable.
	b.filter("prerouting", nftables.ChainHookPrerouting, nftables.ChainPriorityRaw,
		rule(from(TapName), isNot(source(), guestIP.AsSlice()), drop()),
		rule(from(TapName), is(destination(), gatewayIP.AsSlice()), untracked()))
	b.filter("output", nftables.ChainHookOutput, nftables.ChainPriorityRaw,
		rule(to(TapName), untracked(), accept()),
		rule(state(expr.CtStateBitRELATED), accept()),
		drop()) // the VMM has no network of its own
	b.chain("dns",
		rule(inSet(destination(), deniedSet), refuse()),
		rule(tcpAfterOpening(), accept()),
		rule(withinRate, accept()),
		drop())
	b.filter("input", nftables.ChainHookInput, nftables.ChainPriorityFilter,
		rule(from(uplinkName), drop()),
		rule(isNot(destination(), gatewayIP.AsSlice()), refuse()),
		rule(toPort(unix.IPPROTO_UDP, dnsPort), jump("dns")),
		rule(toPort(unix.IPPROTO_TCP, dnsPort), jump("dns")),
		rule(tcpAfterOpening(), accept()),
		refuse())
	// Every packet is checked against the denied set, so a change also cuts established flows.
	b.filter("forward", nftables.ChainHookForward, nftables.ChainPriorityFilter,
		rule(from(uplinkName), inSet(source(), deniedSet), state(expr.CtStateBitESTABLISHED), drop()),
		rule(from(uplinkName), state(replies), accept()),
		rule(from(uplinkName), drop()),
		rule(inSet(destination(), deniedSet), refuse()),
		rule(inSet(destination(), privateSet), refuse()),
		rule(state(expr.CtStateBitNEW), tooMany, refuse()),
		rule(state(expr.CtStateBitINVALID), drop()))
	b.masquerade(to(uplinkName))
	if err := b.commit(); err != nil {
		return fmt.Errorf("install nftables rules: %w", err)
	}
	return nil
}

// replaceSet changes one of the namespace's sets atomically. The calling thread is in it.
func (n *Namespace) replaceSet(name string, members spans) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err == nil {
		b := newBatch(namespaceTable)
		b.conn = conn
		b.replaceSet(name, members)
		err = b.commit()
		// The change is in force. Closing the socket waits until the kernel has freed the old
		// members, which takes a hundred times as long.
		n.workers.Go(func() { _ = conn.CloseLasting() })
	}
	if err != nil {
		return fmt.Errorf("replace the %s addresses: %w", name, err)
	}
	return nil
}
