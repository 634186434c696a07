package api

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	maxEgressEntries = 256
	maxDNSServers    = 16
	maxHTTPSPorts    = 256
)

const everywhere = "0.0.0.0/0"

func checkEgress(e state.Egress, names fieldNames) error {
	allow, deny := names.allow, names.deny
	err := cmp.Or(
		checkEntries(allow, e.Allow, maxEgressEntries, `an IPv4 address or range, a domain, or "*." and a domain`,
			func(entry string) bool { return isAddress(entry) || isRange(entry) || hostrpc.IsDomain(entry) }),
		checkEntries(deny, e.Deny, maxEgressEntries, "an IPv4 address or range",
			func(entry string) bool { return isAddress(entry) || isRange(entry) }),
		checkEntries(names.dnsServers, e.DNSServers, maxDNSServers, "an IPv4 address", isAddress),
		checkForward(e.Forward, names),
	)
	if err != nil || e.NoInternet || slices.Contains(e.Deny, everywhere) {
		return err
	}
	if i := slices.IndexFunc(e.Allow, hostrpc.IsDomain); i >= 0 {
		return invalidf(`%s holds the domain %q, so %s must hold "0.0.0.0/0": every other domain would stay open`, allow, e.Allow[i], deny)
	}
	if len(e.Allow) > 0 && len(e.Deny) == 0 && !slices.Contains(e.Allow, everywhere) {
		return invalidf(`%s only makes exceptions to %s, so alone it restricts nothing; to reach nothing else, put "0.0.0.0/0" in %[2]s`, allow, deny)
	}
	return nil
}

func checkEntries(field string, entries []string, limit int, want string, valid func(string) bool) error {
	if len(entries) > limit {
		return invalidf("%s has %d entries, and the limit is %d", field, len(entries), limit)
	}
	for _, entry := range entries {
		if !valid(entry) {
			return invalidf("%s: %.100q is not %s", field, entry, want)
		}
	}
	return nil
}

func isAddress(entry string) bool {
	addr, err := netip.ParseAddr(entry)
	return err == nil && addr.Is4()
}

func isRange(entry string) bool {
	prefix, err := netip.ParsePrefix(entry)
	return err == nil && prefix.Addr().Is4()
}

func checkHTTPSPorts(ports []int) error {
	err := checkRange("the number of network.httpsPorts", len(ports), 0, maxHTTPSPorts)
	for _, port := range ports {
		if port == hostrpc.AgentPort {
			return invalidf("network.httpsPorts cannot hold %d, which is the agent's port", port)
		}
		err = cmp.Or(err, checkRange("a port in network.httpsPorts", port, 1, 65535))
	}
	return err
}
