package hostrpc

import (
	"regexp"
	"slices"
)

// Egress narrows what a guest may reach. Deny holds IPv4 addresses and CIDR ranges. Allow beats it,
// and can also hold domains. Neither opens the host, other sandboxes, or private and link-local ranges.
type Egress struct {
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
	// Within holds further rules. The guest reaches only what both permit.
	Within *Egress `json:"within,omitempty"`
	// Forwarding is set at the top level only.
	Forwarding *Forwarding `json:"forwarding,omitempty"`
}

// NeedsProxy reports whether the guest's TCP and DNS go through the host's egress proxy.
func (e Egress) NeedsProxy() bool { return e.NamesDomains() || e.Forwarding != nil }

// NamesDomains reports whether any rule is about a domain.
func (e Egress) NamesDomains() bool {
	return slices.ContainsFunc(e.Allow, IsDomain) || e.Within != nil && e.Within.NamesDomains()
}

// The last label begins with a letter, so that a mistyped address is not taken for a domain.
var domainPattern = regexp.MustCompile(`^(\*\.)?([A-Za-z0-9_][A-Za-z0-9_-]{0,62}\.)*[A-Za-z][A-Za-z0-9-]{0,62}\.?$`)

// IsDomain reports whether an entry of Egress.Allow is a domain, or "*." and a domain. The second
// form stands for all names below the domain, at any depth, and not for the domain itself.
func IsDomain(entry string) bool { return len(entry) <= 254 && domainPattern.MatchString(entry) }
