package network

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// MaxEgressEntries bounds a sandbox's allowed and denied entries together, and so its pool's.
const MaxEgressEntries = 1024

// policy is a parsed hostrpc.Egress. A guest may do what every layer permits.
type policy []layer

type layer struct {
	denied spans
	// domains are in canonical form.
	domains []string
	// sealed limits lookups to domains. A resolver would otherwise carry data out.
	sealed bool
}

// grant is an address that a name of an allowed domain resolved to.
type grant struct {
	address netip.Addr
	domain  string
}

func parsePolicy(e hostrpc.Egress) (p policy, err error) {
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
	if n := len(allowed) + len(denied); n > MaxEgressEntries {
		return l, fmt.Errorf("%d egress rules: the limit is %d", n, MaxEgressEntries)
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
	gateway := spansOf(netip.PrefixFrom(gatewayIP, 32))
	l.sealed = len(deny.complement()) == 0 && len(gateway.minus(allow)) > 0
	if !l.sealed || len(l.domains) > 0 {
		allow = allow.plus(gateway)
	}
	l.denied = deny.minus(allow)
	return l, nil
}

// canonical folds ASCII letters only, as DNS does.
func canonical(name string) string {
	b := []byte(strings.TrimSuffix(name, "."))
	for i, c := range b {
		if 'A' <= c && c <= 'Z' {
			b[i] = c - 'A' + 'a'
		}
	}
	return string(b)
}

// match returns the first of the layer's domains that covers a name, or "".
func (l layer) match(name string) string {
	name = canonical(name)
	for _, domain := range l.domains {
		if suffix, wild := strings.CutPrefix(domain, "*"); wild && strings.HasSuffix(name, suffix) || name == domain {
			return domain
		}
	}
	return ""
}

func (p policy) resolves(name string) bool {
	return !slices.ContainsFunc(p, func(l layer) bool { return l.sealed && l.match(name) == "" })
}

func (p policy) allows(domain string) bool {
	return slices.ContainsFunc(p, func(l layer) bool { return slices.Contains(l.domains, domain) })
}

func (p policy) grantsFor(name string, addresses []netip.Addr) (grants []grant) {
	for _, l := range p {
		domain := l.match(name)
		for _, a := range addresses {
			if g := (grant{a, domain}); domain != "" && !slices.Contains(grants, g) {
				grants = append(grants, g)
			}
		}
	}
	return grants
}

func (p policy) denied(grants []grant) (all spans) {
	for _, l := range p {
		var opened []span
		for _, g := range grants {
			if slices.Contains(l.domains, g.domain) {
				opened = append(opened, span{numberOf(g.address), numberOf(g.address) + 1})
			}
		}
		all = all.plus(l.denied.minus(opened))
	}
	return all
}
