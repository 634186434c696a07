package launch

import (
	"maps"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// SelectorOf returns what the sandbox's host must have, for hostrpc.Report.Suits.
func SelectorOf(view state.View, sb state.Sandbox) hostrpc.Labels {
	selector := SelectorFor(view, sb.Team, view.LineageOf(sb.Origin))
	askForProxy(selector, sb.Egress)
	return selector
}

// ProxySelectorOf is SelectorOf without labels, for a sandbox that has its host already.
func ProxySelectorOf(view state.View, sb state.Sandbox) hostrpc.Labels {
	selector := SelectorOf(view, sb)
	maps.DeleteFunc(selector, func(name, _ string) bool { return name != hostrpc.ProxySelector })
	return selector
}

// Enforces reports whether the host of a warm sandbox could enforce its rules, were they the given ones.
func Enforces(view state.View, h fleet.Status, warm state.Sandbox, rules state.Egress) bool {
	warm.Egress = rules
	return h.EgressProxy || h.Suits(ProxySelectorOf(view, warm))
}

// NeedsProxy reports whether only a host with the egress proxy can enforce the rules.
func NeedsProxy(e state.Egress) bool {
	return e.Forward != nil || slices.ContainsFunc(e.Allow, hostrpc.IsDomain)
}

// ErrNoProxy refuses to give such rules to a host without it.
var ErrNoProxy = rpc.Errorf(rpc.Unavailable, "it does not have %s", hostrpc.Labels{hostrpc.ProxySelector: ""}.Wish())

func askForProxy(selector hostrpc.Labels, e state.Egress) {
	if NeedsProxy(e) {
		selector[hostrpc.ProxySelector] = ""
	}
}

// SelectorFor joins the selectors of the pools that bind a lineage. Where two of them disagree, the
// label gets a value that names both, and that no host can have.
func SelectorFor(view state.View, team string, lineage state.Lineage) hostrpc.Labels {
	all, pools := hostrpc.Labels{}, view.Pools().RulesOf(team, lineage)
	for _, rules := range pools {
		askForProxy(all, rules.Egress)
		for name, value := range rules.HostSelector {
			if other := all[name]; other != "" && other != value {
				value = other + " and " + value
			}
			all[name] = value
		}
	}
	return tightest(lineage, pools).AddLabels(all)
}

// EgressOf returns the rules that a sandbox's VM should have.
func EgressOf(view state.View, sb state.Sandbox) hostrpc.Egress {
	pools := view.Pools().RulesOf(sb.Team, view.LineageOf(sb.Origin))
	if used, _ := chooseProxy(sb.Egress, pools); bypassesProxy(pools, used) {
		return NoEgress()
	}
	e := narrow(hostEgress(sb.Egress), pools)
	e.Forwarding = forwardingOf(view, sb, pools)
	return e
}

// NoEgress returns the rules of a VM that cannot be given those that it should have.
func NoEgress() hostrpc.Egress { return hostEgress(state.Egress{NoInternet: true}) }

// NarrowEgress narrows a build's rules by those of the pools that bind the lineage. A build gets no secrets, so
// no headers are set for it, and it has no network if a pool's SOCKS5 proxy needs a password.
func NarrowEgress(view state.View, team string, lineage state.Lineage, e hostrpc.Egress) hostrpc.Egress {
	pools := view.Pools().RulesOf(team, lineage)
	if p, _ := chooseProxy(state.Egress{}, pools); p != nil {
		if p.Sealed != nil || bypassesProxy(pools, p) {
			return NoEgress()
		}
		e.Forwarding = &hostrpc.Forwarding{Team: team, Proxy: hostProxy(*p, true)}
	}
	return narrow(e, pools)
}

func narrow(e hostrpc.Egress, pools []state.Rules) hostrpc.Egress {
	for _, rules := range pools {
		if limit := hostEgress(rules.Egress); len(limit.Allow)+len(limit.Deny) > 0 {
			limit.Within, e.Within = e.Within, &limit
		}
	}
	return e
}

func hostEgress(rules state.Egress) hostrpc.Egress {
	if rules.IsZero() {
		return hostrpc.Egress{}
	}
	e := hostrpc.Egress{Allow: rules.Allow, Deny: rules.Deny}
	if rules.NoInternet {
		e.Deny = append(slices.Clone(e.Deny), "0.0.0.0/0")
	}
	if e.NamesDomains() {
		e.Allow = slices.Concat(e.Allow, rules.DNSServers)
	}
	return e
}
