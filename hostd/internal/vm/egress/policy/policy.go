// Package policy says what a guest's egress rules permit. The kernel's rules and the proxy both follow it.
package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// MaxEntries bounds a sandbox's allowed and denied entries together, and so its pool's.
const MaxEntries = 1024

var gateway = SpansOf(netip.MustParsePrefix(agentapi.GatewayIP + "/32"))

// Policy is a parsed hostrpc.Egress. A guest may do what every layer permits.
type Policy []layer

type layer struct {
	denied Spans
	// domains are in canonical form.
	domains []string
	// sealed limits lookups to domains. A resolver would otherwise carry data out.
	sealed bool
}

// Parse checks the rules.
func Parse(e hostrpc.Egress) (p Policy, err error) {
	for rules := &e; rules != nil; rules = rules.Within {
		l, err := parseLayer(rules.Allow, rules.Deny)
		if err != nil {
			return nil, err
		}
		p = append(p, l)
	}
	return p, nil
}

// parseLayer parses one set of rules. The layer is sealed if it denies every address and does not allow the gateway's. If
// it then has no domains either, the gateway is closed.
func parseLayer(allowed, denied []string) (l layer, err error) {
	if n := len(allowed) + len(denied); n > MaxEntries {
		return l, fmt.Errorf("%d egress rules: the limit is %d", n, MaxEntries)
	}
	var addresses []string
	for _, entry := range allowed {
		if hostrpc.IsDomain(entry) {
			l.domains = append(l.domains, canonical(entry))
		} else {
			addresses = append(addresses, entry)
		}
	}
	allow, err := parseSpans(addresses)
	if err != nil {
		return l, err
	}
	deny, err := parseSpans(denied)
	if err != nil {
		return l, err
	}
	l.sealed = len(deny.complement()) == 0 && len(gateway.Minus(allow)) > 0
	if !l.sealed || len(l.domains) > 0 {
		allow = allow.Plus(gateway)
	}
	l.denied = deny.Minus(allow)
	return l, nil
}

// canonical is for what hostrpc.IsDomain accepts, which is ASCII.
func canonical(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// Name returns a name from a guest in the form that this package takes, or "" if it is not a domain.
func Name(text string) string {
	if !hostrpc.IsDomain(text) || text[0] == '*' {
		return ""
	}
	return canonical(text)
}

func (l layer) covers(name string) bool {
	return slices.ContainsFunc(l.domains, func(domain string) bool { return hostrpc.Covers(domain, name) })
}

// Within returns the layers that the sandbox's owner cannot change.
func (p Policy) Within() Policy { return p[1:] }

// Resolves reports whether the guest may have a name looked up.
func (p Policy) Resolves(name string) bool {
	return !slices.ContainsFunc(p, func(l layer) bool { return l.sealed && !l.covers(name) })
}

// NamesDomains reports whether any rule is about a domain.
func (p Policy) NamesDomains() bool {
	return slices.ContainsFunc(p, func(l layer) bool { return len(l.domains) > 0 })
}

// Covers reports whether any rule allows the name.
func (p Policy) Covers(name string) bool {
	return slices.ContainsFunc(p, func(l layer) bool { return l.covers(name) })
}

// Permits reports whether the guest may reach an address that the name is known to have. An empty name asks about
// the address alone, and the zero address about every address that the name could have.
func (p Policy) Permits(name string, a netip.Addr) bool {
	return !slices.ContainsFunc(p, func(l layer) bool {
		return len(l.denied) > 0 && (!a.IsValid() || l.denied.Contains(a)) && !l.covers(name)
	})
}

// Denied returns the addresses that the guest may not reach without a name.
func (p Policy) Denied() (all Spans) {
	for _, l := range p {
		all = all.Plus(l.denied)
	}
	return all
}
