package launch

import (
	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// RateLimitsOf returns the limits that a sandbox's VM should have.
func RateLimitsOf(view state.View, sb state.Sandbox) hostrpc.RateLimits {
	lineage := view.LineageOf(sb.Origin)
	return tightest(lineage, view.Pools().RulesOf(sb.Team, lineage))
}

// tightest returns the lowest limits of a lineage's templates and of the pools that bind it.
func tightest(lineage state.Lineage, pools []state.Rules) (limits hostrpc.RateLimits) {
	for _, ancestor := range lineage {
		limits = limits.Tightest(ancestor.RateLimits)
	}
	for _, rules := range pools {
		limits = limits.Tightest(rules.RateLimits)
	}
	return limits
}

// CheckEnforces returns rpc.Conflict if the host has reported, and cannot enforce one of the limits.
func CheckEnforces(h fleet.Status, limits hostrpc.RateLimits) error {
	name := limits.Unenforced(h.Labels)
	switch {
	case name == "" || h.SeenAt.IsZero():
		return nil
	case len(h.Labels.Given()) == len(h.Labels):
		return rpc.Errorf(rpc.Conflict, "host %s cannot enforce %s until it is upgraded", h.ID, name)
	}
	return rpc.Errorf(rpc.Conflict, "host %s cannot enforce %s, since %s has no rate limiter for it", h.ID, name, h.Class.VMM)
}
