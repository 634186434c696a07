package network

import (
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/dns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
)

const (
	// MaxFlows bounds what one guest can take of the host's connection tracking table.
	MaxFlows = 8192
	// maxDNSRate bounds the datagrams and connections that one guest sends to its DNS server each second.
	maxDNSRate = 500
)

// A namespace outlives the hostd that made it, so later releases must know these names.
const (
	namespaceTable = "warren"
	privateSet     = "private"
	deniedSet      = "denied"
	seenSet        = "seen"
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
	b := newBatch(namespaceTable)
	b.conn.AddTable(b.table)
	b.addSet(privateSet, h.closed)
	b.addSet(deniedSet, nil)
	h.addNamespaceChains(b, route{})
	if err := b.commit(); err != nil {
		return fmt.Errorf("install nftables rules: %w", err)
	}
	return nil
}

// replaceNamespaceChains changes a namespace's rules, and leaves its sets as they are.
func (h *Host) replaceNamespaceChains(b *batch, r route) {
	b.conn.FlushTable(b.table)
	h.addNamespaceChains(b, r)
}

// addNamespaceChains fills a namespace's table, which has no rules yet.
func (h *Host) addNamespaceChains(b *batch, r route) {
	const tcp, udp, https = unix.IPPROTO_TCP, unix.IPPROTO_UDP, 443
	tooMany := func(limit uint32) terms {
		return rule(state(expr.CtStateBitNEW), terms{&expr.Connlimit{Count: limit, Flags: expr.NFT_CONNLIMIT_F_INV}})
	}
	withinRate := terms{&expr.Limit{Type: expr.LimitTypePkts, Rate: maxDNSRate, Unit: expr.LimitTimeSecond, Burst: maxDNSRate}}
	when := func(condition bool, rules ...terms) []terms {
		if !condition {
			return nil
		}
		return rules
	}

	b.declare(b.seenSet())
	b.refuseChain(count(refusedKey)...)
	b.chain("sent", count(sentKey)...)
	b.chain("received", count(receivedKey)...)
	// Traffic between hostd and the guest is not tracked. A restored guest remembers connections
	// that this namespace never saw, and a guest that fills the table must stay reachable.
	b.filter("prerouting", nftables.ChainHookPrerouting, nftables.ChainPriorityRaw,
		rule(from(TapName), isNot(source(), guestIP.AsSlice()), drop()),
		rule(from(TapName), is(destination(), gatewayIP.AsSlice()), untracked()))
	if r.proxied {
		// If the proxy has died, nothing listens there and the connection is refused.
		b.redirect(rule(from(TapName), protocol(tcp), notInSet(destination(), privateSet)), egress.Port)
	}
	// The proxy's resets of its last connections come after the route has changed, so its rules are in every table.
	byProxy := is(meta(expr.MetaKeyMARK), native(egress.Mark))
	b.filter("output", nftables.ChainHookOutput, nftables.ChainPriorityRaw,
		rule(byProxy, to(uplinkName), notInSet(destination(), privateSet), accept()),
		rule(byProxy, drop()),
		rule(to(TapName), fromPort(tcp, egress.Port), accept()), // tracked, so that the redirection is undone
		rule(to(TapName), untracked(), accept()),
		rule(state(expr.CtStateBitRELATED), accept()),
		drop()) // the VMM has no network of its own
	b.chain("dns",
		rule(inSet(destination(), deniedSet), refuse()),
		rule(tcpAfterOpening(), accept()),
		rule(withinRate, accept()),
		drop())
	b.filter("input", nftables.ChainHookInput, nftables.ChainPriorityFilter, slices.Concat(
		when(r.proxied,
			rule(from(uplinkName), state(replies), accept()),
			rule(from(TapName), toPort(tcp, egress.Port), tooMany(h.flows/4), refuse()),
			rule(from(TapName), toPort(tcp, egress.Port), state(expr.CtStateBitNEW), accept())),
		[]terms{
			rule(from(uplinkName), drop()),
			rule(isNot(destination(), gatewayIP.AsSlice()), refuse()),
			rule(toPort(udp, dns.Port), jump("dns")),
			rule(toPort(tcp, dns.Port), jump("dns")),
			rule(tcpAfterOpening(), accept()),
			refuse(),
		})...)
	// Every packet is checked against the denied set, so a change also cuts established flows.
	b.filter("forward", nftables.ChainHookForward, nftables.ChainPriorityFilter, slices.Concat(
		[]terms{
			rule(from(uplinkName), inSet(source(), deniedSet), state(expr.CtStateBitESTABLISHED), drop()),
			rule(from(uplinkName), state(expr.CtStateBitESTABLISHED), finishIn("received")),
			rule(from(uplinkName), state(replies), accept()),
			rule(from(uplinkName), drop()),
			rule(inSet(destination(), deniedSet), refuse()),
			rule(inSet(destination(), privateSet), refuse()),
		},
		when(r.proxied, rule(protocol(tcp), refuse())), // connections from before the change
		when(r.noQUIC, rule(toPort(udp, https), refuse())),
		when(r.onlyDNS,
			rule(notProtocol(udp), refuse()),
			rule(isNot(payload(expr.PayloadBaseTransportHeader, 2, 2), []byte{0, dns.Port}), refuse())),
		[]terms{
			rule(tooMany(h.flows), refuse()),
			rule(state(expr.CtStateBitINVALID), drop()),
			finishIn("sent"),
		})...)
	b.masquerade(to(uplinkName))
}

// replaceSet changes one of the namespace's sets atomically. The calling thread is in it.
func (n *Namespace) replaceSet(name string, members policy.Spans) error {
	return n.change(func(b *batch) { b.replaceSet(name, members) })
}

// change commits what f adds to a batch. The calling thread is in the namespace.
func (n *Namespace) change(f func(*batch)) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err == nil {
		b := newBatch(namespaceTable)
		b.conn = conn
		f(b)
		err = b.commit()
		// The change is in force. Closing the socket waits until the kernel has freed what it
		// replaced, which takes a hundred times as long.
		n.workers.Go(func() { _ = conn.CloseLasting() })
	}
	if err != nil {
		return fmt.Errorf("change the sandbox's nftables rules: %w", err)
	}
	return nil
}
