package launch

import (
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// SelectorOf returns the labels that the sandbox's host must have.
func SelectorOf(view state.View, sb state.Sandbox) hostrpc.Labels {
	return SelectorFor(view, sb.Team, view.LineageOf(sb.Origin))
}

// SelectorFor joins the selectors of the pools that bind a lineage. Where two of them disagree, the
// label gets a value that names both, and that no host can have.
func SelectorFor(view state.View, team string, lineage state.Lineage) hostrpc.Labels {
	all := hostrpc.Labels{}
	for _, rules := range view.Pools().RulesOf(team, lineage) {
		for name, value := range rules.HostSelector {
			if other := all[name]; other != "" && other != value {
				value = other + " and " + value
			}
			all[name] = value
		}
	}
	return all
}

// EgressOf returns the rules that a sandbox's VM should have.
func EgressOf(view state.View, sb state.Sandbox) hostrpc.Egress {
	return NarrowEgress(view, sb.Team, view.LineageOf(sb.Origin), hostEgress(sb.Egress))
}

// NarrowEgress narrows rules by those of the pools that bind the lineage.
func NarrowEgress(view state.View, team string, lineage state.Lineage, e hostrpc.Egress) hostrpc.Egress {
	for _, rules := range view.Pools().RulesOf(team, lineage) {
		if !rules.Egress.IsZero() {
			limit := hostEgress(rules.Egress)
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
