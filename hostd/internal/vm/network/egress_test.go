package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/dns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress/policy"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
)

var otherEcho = at(testnet.OtherWebIP, testnet.EchoPort)

// lookup resolves the internet's name through the gateway.
func (g *guest) lookup(transport string) error {
	resolver := &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return g.dial(ctx, transport, at(agentapi.GatewayIP, dns.Port))
	}}
	ips, err := resolver.LookupNetIP(context.Background(), "ip4", testnet.WebName+".")
	if err == nil && (len(ips) != 1 || ips[0].String() != testnet.WebIP) {
		return fmt.Errorf("resolved to %v", ips)
	}
	return err
}

func (g *guest) wantDNS(t *testing.T, on bool) {
	t.Helper()
	for _, transport := range []string{"udp", "tcp"} {
		if err := g.lookup(transport); (err == nil) != on {
			t.Errorf("DNS over %s: got %v, want it on = %t", transport, err, on)
		}
	}
}

func TestDNSFallsBackToTheNextResolver(t *testing.T) {
	dead, live := netip.MustParseAddrPort(testnet.WebIP+":53"), netip.MustParseAddrPort(testnet.DNSIP+":53")
	startGuest(t, openHost(t, Config{DNS: []netip.AddrPort{dead, live}})).wantDNS(t, true)
}

func TestEgressRulesApplyAndAreReplaced(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	all := []string{"0.0.0.0/0"}
	many := []string{testnet.OtherWebIP}
	for i := range policy.MaxEntries - 1 {
		many = append(many, policy.AddrOf(policy.NumberOf(netip.MustParseAddr("198.18.0.0"))+2*uint64(i)).String())
	}
	for _, step := range []struct {
		name            string
		egress          hostrpc.Egress
		web, other, dns bool
	}{
		{"one denied", hostrpc.Egress{Deny: []string{testnet.WebIP}}, false, true, true},
		{"all denied", hostrpc.Egress{Deny: all}, false, false, false},
		{"all denied in halves", hostrpc.Egress{Deny: []string{"128.0.0.0/1", "0.0.0.0/1"}}, false, false, false},
		{"one allowed", hostrpc.Egress{Deny: all, Allow: []string{"198.51.100.0/24"}}, true, false, false},
		{"DNS allowed", hostrpc.Egress{Deny: all, Allow: []string{agentapi.GatewayIP}}, false, false, true},
		{"the most rules", hostrpc.Egress{Deny: many}, true, false, true},
		{"all allowed", hostrpc.Egress{Deny: all, Allow: all}, true, true, true},
		{"all denied again", hostrpc.Egress{Deny: all}, false, false, false},
		{"cleared", hostrpc.Egress{}, true, true, true},
	} {
		t.Run(step.name, func(t *testing.T) {
			ensure.NoError(t, g.sandbox.SetEgress(step.egress))
			for addr, open := range map[string]bool{webEcho: step.web, otherEcho: step.other, at(testnet.PrivateIPs[0], testnet.EchoPort): false} {
				for _, transport := range []string{"tcp", "udp"} {
					if open {
						g.wantOpen(t, transport, addr)
					} else {
						g.wantRefused(t, transport, addr)
					}
				}
			}
			g.wantDNS(t, step.dns)
			conn, err := g.sandbox.Dial(t.Context(), guestEcho)
			ensure.NoError(t, err)
			ensure.NoError(t, errors.Join(roundTrip(conn), conn.Close()))
		})
	}
}

func TestEgressCutsEstablishedFlowsBothWays(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	stream, err := g.dial(t.Context(), "tcp", webEcho)
	ensure.NoError(t, err)
	defer stream.Close()
	ensure.NoError(t, roundTrip(stream))
	inbox := mailbox(t, g.Namespace, ":9004")
	denied, kept := mailbox(t, testnet.Internet(), at(testnet.WebIP, 9004)), mailbox(t, testnet.Internet(), at(testnet.OtherWebIP, 9004))
	send(t, inbox, denied.LocalAddr().String(), "hello")
	send(t, inbox, kept.LocalAddr().String(), "hello")
	viaDenied, viaKept := wantFirst(t, denied, "hello"), wantFirst(t, kept, "hello")

	ensure.NoError(t, g.sandbox.SetEgress(hostrpc.Egress{Deny: []string{testnet.WebIP}}))
	if err := roundTrip(stream); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the established connection: got %v, want a reset", err)
	}
	send(t, denied, viaDenied, "denied")
	send(t, kept, viaKept, "kept")
	wantFirst(t, inbox, "kept")
}

func TestBadEgressIsRefusedAndChangesNothing(t *testing.T) {
	g := startGuest(t, openHost(t, Config{}))
	ensure.NoError(t, g.sandbox.SetEgress(hostrpc.Egress{Deny: []string{testnet.WebIP}}))
	for _, entry := range []string{"", "*", "a.*.com", "a..com", "example.com:80", "::/0", "::ffff:192.0.2.1", "192.0.2.1/33", "192.0.2"} {
		if err := g.sandbox.SetEgress(hostrpc.Egress{Allow: []string{entry}}); err == nil || !strings.Contains(err.Error(), entry) {
			t.Errorf("%q: got %v, want an error that names it", entry, err)
		}
	}
	if g.sandbox.SetEgress(hostrpc.Egress{Deny: slices.Repeat([]string{testnet.OtherWebIP}, policy.MaxEntries+1)}) == nil {
		t.Error("too many rules were accepted")
	}
	g.wantRefused(t, "tcp", webEcho)
}
