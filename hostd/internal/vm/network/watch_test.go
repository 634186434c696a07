package network

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

// watch runs Watch for the rest of the test, and returns once it has installed the table anew.
func watch(t *testing.T, h *Host) {
	ensure.NoError(t, h.removeRules())
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() { h.Watch(ctx) })
	t.Cleanup(func() { cancel(); wg.Wait() })
	ensure.Eventually(t, "the table is installed", func() bool { return describe(h) != "" })
}

// describe returns what the kernel has of the host's table, or "" if some of it cannot be read.
func describe(h *Host) (text string) {
	b := newBatch(h.table())
	chains, err := b.conn.ListChainsOfTableFamily(b.table.Family)
	for _, c := range chains {
		if c.Table.Name == h.table() {
			rules, failed := b.conn.GetRules(b.table, c)
			err = errors.Join(err, failed)
			text += fmt.Sprintln(c.Name, len(rules), c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop)
		}
	}
	elements, failed := b.conn.GetSetElements(b.set(privateSet))
	if errors.Join(err, failed) != nil {
		return ""
	}
	return text + fmt.Sprint(len(elements), " elements")
}

func flushRuleset(t *testing.T) {
	conn := &nftables.Conn{}
	conn.FlushRuleset()
	ensure.NoError(t, conn.Flush())
}

func TestTheHostsTableIsPutBackAfterAnyChange(t *testing.T) {
	h := openHost(t, Config{})
	g, whole := startGuest(t, h), describe(h)
	if whole == "" {
		t.Fatal("the table cannot be read")
	}
	watch(t, h)
	chain := func(b *batch, name string) *nftables.Chain { return &nftables.Chain{Table: b.table, Name: name} }
	for name, change := range map[string]func(*batch){
		"flush ruleset": func(b *batch) { b.conn.FlushRuleset() },
		"flush table":   func(b *batch) { b.conn.FlushTable(b.table) },
		"delete chain":  func(b *batch) { b.conn.FlushChain(chain(b, "input")); b.conn.DelChain(chain(b, "input")) },
		"flush set":     func(b *batch) { b.conn.FlushSet(b.set(privateSet)) },
		"add element":   func(b *batch) { b.fill(privateSet, policy.SpansOf(netip.MustParsePrefix(testnet.WebIP+"/32"))) },
		"delete rule": func(b *batch) {
			ensure.NoError(t, b.conn.DelRule(ensure.Value(b.conn.GetRules(b.table, chain(b, "input")))[0]))
		},
		"insert rule": func(b *batch) {
			b.conn.InsertRule(&nftables.Rule{Table: b.table, Chain: chain(b, "screen"), Exprs: accept()})
		},
		"change policy": func(b *batch) {
			b.add(&nftables.Chain{
				Name: "forward", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter,
				Policy: new(nftables.ChainPolicyDrop),
			}, nil)
		},
	} {
		b := newBatch(h.table())
		change(b)
		ensure.NoError(t, b.commit())
		ensure.Eventually(t, "the table is whole after "+name, func() bool { return describe(h) == whole })
		g.wantOpen(t, "tcp", webEcho)
	}
}

// Were it otherwise, two hostds on a machine would set each other off without end.
func TestARepairLeavesOtherOwnersTablesAlone(t *testing.T) {
	calm, disturbed := openHost(t, Config{}), openHost(t, Config{Owner: "second"})
	watch(t, calm)
	watch(t, disturbed)
	generation := func() uint32 {
		req := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0)
		req.AddData(&nl.Nfgenmsg{})
		const headers = 8 // the message's, and its first attribute's
		return binary.BigEndian.Uint32(ensure.Value(req.Execute(unix.NETLINK_NETFILTER, 0))[0][headers:])
	}
	before := generation()
	for range 3 {
		ensure.NoError(t, disturbed.removeRules())
		ensure.Eventually(t, "the table is back", func() bool { return describe(disturbed) != "" })
	}
	if got := generation() - before; got != 6 {
		t.Errorf("the kernel saw %d changes, want 3 removals and 3 repairs", got)
	}
}

func TestTheHostStaysClosedWithoutItsTable(t *testing.T) {
	h := openHost(t, Config{AllowPrivate: everything})
	g, port := startGuest(t, h), hostEcho(t)
	flushRuleset(t)
	for _, ip := range []string{testnet.HostIP, g.outer.String()} {
		g.wantRefused(t, "tcp", at(ip, port))
	}
}

func TestNamespacesFollowTheHostsAddresses(t *testing.T) {
	h := openHost(t, Config{})
	g := startGuest(t, h)
	watch(t, h)
	added := netip.MustParsePrefix("203.0.113.77/32")
	isClosed := func(g *guest) bool {
		var members []nftables.SetElement
		ensure.NoError(t, g.sandbox.inside(func() (err error) {
			b := newBatch(namespaceTable)
			members, err = b.conn.GetSetElements(b.set(privateSet))
			return err
		}))
		return slices.ContainsFunc(members, func(m nftables.SetElement) bool { return !m.IntervalEnd && slices.Equal(m.Key, added.Addr().AsSlice()) })
	}
	wan, addr := ensure.Value(netlink.LinkByName("wan")), &netlink.Addr{IPNet: ipNet(added.Addr(), 32)}
	ensure.NoError(t, netlink.AddrAdd(wan, addr))
	ensure.Eventually(t, "the new address is closed", func() bool { return isClosed(g) })
	if !isClosed(startGuest(t, h)) {
		t.Error("the new address is open in a new namespace")
	}
	ensure.NoError(t, netlink.AddrDel(wan, addr))
	ensure.Eventually(t, "an address that the host gave up is open", func() bool { return !isClosed(g) })
}
