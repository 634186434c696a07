package network

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/machine/nsexec"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

const (
	subName  = "a.b." + testnet.WebName
	wildcard = "*." + testnet.WebName
)

func only(allowed ...string) hostrpc.Egress {
	return hostrpc.Egress{Allow: allowed, Deny: []string{"0.0.0.0/0"}}
}

func within(e, limit hostrpc.Egress) hostrpc.Egress {
	e.Within = &limit
	return e
}

func (g *guest) wantLookup(t *testing.T, transport, name string, answered bool) {
	t.Helper()
	resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return g.dial(ctx, transport, at(agentapi.GatewayIP, dnsPort))
	}}
	if ips, err := resolver.LookupNetIP(t.Context(), "ip4", name+"."); (err == nil) != answered {
		t.Errorf("%s over %s: got %v, %v, want it answered = %t", name, transport, ips, err, answered)
	}
}

func (g *guest) wantReach(t *testing.T, web, other bool) {
	t.Helper()
	for addr, open := range map[string]bool{webEcho: web, otherEcho: other} {
		for _, transport := range []string{"tcp", "udp"} {
			if open {
				g.wantOpen(t, transport, addr)
			} else {
				g.wantRefused(t, transport, addr)
			}
		}
	}
}

func TestDomainRulesAllowAndDeny(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	for _, step := range []struct {
		name                         string
		egress                       hostrpc.Egress
		webName, subName, web, other bool
	}{
		{"a domain", only(testnet.WebName), true, false, true, false},
		{"another spelling", only("WEB.Test."), true, false, true, false},
		{"a wildcard", only(wildcard), false, true, false, true},
		{"a suffix that is no parent", only("*.eb.test", "eb.test", "test"), false, false, false, false},
		{"a domain and an address", only(testnet.WebName, testnet.OtherWebIP), true, false, true, true},
		{"a domain and all lookups", only(testnet.WebName, agentapi.GatewayIP), true, true, true, false},
		{"a pool's domain", within(hostrpc.Egress{}, only(testnet.WebName)), true, false, true, false},
		{"everything, within a domain", within(only("0.0.0.0/0", wildcard), only(testnet.WebName)), true, false, true, false},
		{"a narrower domain", within(only(subName), only(wildcard, testnet.WebName)), false, true, false, true},
		{"a domain, within a denied address", within(only(wildcard), hostrpc.Egress{Deny: []string{testnet.OtherWebIP}}), false, true, false, false},
		{"a domain, within nothing", within(only(wildcard), only()), false, false, false, false},
		{"nothing, within a domain", within(only(), only(wildcard)), false, false, false, false},
	} {
		t.Run(step.name, func(t *testing.T) {
			for _, transport := range []string{"udp", "tcp"} {
				ensure.NoError(t, errors.Join(g.sandbox.SetEgress(only()), g.sandbox.SetEgress(step.egress)))
				g.wantLookup(t, transport, testnet.WebName, step.webName)
				g.wantLookup(t, transport, "A.b."+testnet.WebName, step.subName)
				g.wantReach(t, step.web, step.other)
			}
		})
	}
}

func TestADomainOpensNoPrivateAddress(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	ensure.NoError(t, g.sandbox.SetEgress(only(testnet.PrivateName)))
	g.wantLookup(t, "udp", testnet.PrivateName, true)
	g.wantRefused(t, "tcp", at(testnet.PrivateIPs[0], testnet.EchoPort))
}

func TestAnAddressIsOpenFromItsLookupUntilItsRuleGoes(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	ensure.NoError(t, g.sandbox.SetEgress(only(testnet.WebName)))
	g.wantReach(t, false, false)
	g.wantLookup(t, "udp", testnet.WebName, true)
	stream, err := g.dial(t.Context(), "tcp", webEcho)
	ensure.NoError(t, err)
	defer stream.Close()

	ensure.NoError(t, g.sandbox.SetEgress(only(wildcard, testnet.WebName)))
	ensure.NoError(t, roundTrip(stream))
	ensure.NoError(t, g.sandbox.SetEgress(only(wildcard)))
	if err := roundTrip(stream); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the established connection: got %v, want a reset", err)
	}
}

func TestTheOldestAddressMakesRoom(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	ensure.NoError(t, g.sandbox.SetEgress(only(testnet.WebName, wildcard)))
	g.wantLookup(t, "udp", testnet.WebName, true)
	next := netip.MustParseAddr("198.18.0.0")
	for range 8 {
		g.wantLookup(t, "udp", subName, true)
		batch := make([]netip.Addr, maxGrants/8)
		for i := range batch {
			batch[i], next = next, next.Next().Next()
		}
		ensure.NoError(t, g.sandbox.open(subName, batch))
	}
	g.wantReach(t, false, true)
}

func TestOnlyNewAddressesCountTowardsTheRate(t *testing.T) {
	n := startGuest(t, openHost(t, Config{})).sandbox
	ensure.NoError(t, n.SetEgress(only(wildcard)))
	known, other := []netip.Addr{netip.MustParseAddr(testnet.WebIP)}, []netip.Addr{netip.MustParseAddr(testnet.OtherWebIP)}
	ensure.NoError(t, n.open(subName, known))
	n.opens, n.opensSince = maxOpenRate, time.Now().Add(time.Hour)
	ensure.NoError(t, n.open(subName, known))
	if err := n.open(subName, other); !errors.Is(err, errOpensTooFast) {
		t.Errorf("beyond the rate: got %v", err)
	}
}

func TestDomainRulesHoldThroughAdoption(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	vmm := exec.Command("sleep", "600")
	ensure.NoError(t, nsexec.Do(func() error { return errors.Join(g.sandbox.Enter(), vmm.Start()) }))
	defer func() { _ = vmm.Process.Kill(); _ = vmm.Wait() }()
	rules := only(testnet.WebName, subName)
	ensure.NoError(t, g.sandbox.SetEgress(rules))
	g.wantLookup(t, "udp", testnet.WebName, true)
	ensure.NoError(t, g.sandbox.Close())
	g.wantReach(t, true, false)

	var err error
	g.sandbox, err = openHost(t, Config{}).Adopt(g.index, vmm.Process.Pid)
	ensure.NoError(t, err)
	ensure.NoError(t, g.sandbox.Recall(&rules))
	g.wantLookup(t, "udp", "other."+testnet.WebName, false)
	g.wantReach(t, true, false)
	g.wantLookup(t, "udp", subName, true)
	g.wantReach(t, true, true)
	ensure.NoError(t, g.sandbox.SetEgress(only(subName)))
	g.wantReach(t, false, true)
}
