package leader

import (
	"reflect"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// maxRuleUpdates bounds the calls that a change of a pool's rules has in flight.
const maxRuleUpdates = 16

// egressOf returns the rules that a sandbox's VM should have.
func egressOf(view state.View, sb state.Sandbox) hostrpc.Egress {
	return within(view, sb.Team, view.LineageOf(sb.Origin), hostEgress(sb.Egress))
}

// within narrows rules by those of the pools that bind the lineage.
func within(view state.View, team string, lineage state.Lineage, e hostrpc.Egress) hostrpc.Egress {
	for _, rules := range view.RulesOf(team, lineage) {
		if !rules.Egress.IsZero() {
			limit := hostEgress(rules.Egress)
			limit.Within, e.Within = e.Within, &limit
		}
	}
	return e
}

func hostEgress(rules state.Egress) hostrpc.Egress {
	e := hostrpc.Egress{Allow: rules.Allow, Deny: rules.Deny}
	if rules.NoInternet {
		e.Deny = append(slices.Clone(e.Deny), "0.0.0.0/0")
	}
	if e.NamesDomains() {
		e.Allow = slices.Concat(e.Allow, rules.DNSServers)
	}
	return e
}

// spreadRules updates the team's VMs whose rules a change to a pool has altered. A VM that cannot be
// reached gets them when its host next reports.
func (l *Leader) spreadRules(team string, before state.View) {
	// A VM that is starting is not in the view yet. commitStarted takes care of it.
	l.mu.Lock()
	l.rulesEpoch = l.newEpoch()
	l.mu.Unlock()
	var affected []state.Sandbox
	view := l.store.View()
	for _, phase := range []state.Phase{state.Warm, state.Running} {
		for sb := range view.SandboxesIn(phase) {
			if sb.Team == team && !reflect.DeepEqual(egressOf(before, sb), egressOf(view, sb)) {
				l.setUnsynced(sb.ID, true)
				affected = append(affected, sb)
			}
		}
	}
	var g errgroup.Group
	g.SetLimit(maxRuleUpdates)
	for _, sb := range affected {
		g.Go(func() error {
			if !l.fleet.Status(sb.Host).Expected() || l.locked(sb.ID, l.resync) != nil {
				l.setUnsynced(sb.ID, true)
			}
			return nil
		})
	}
	_ = g.Wait() // no goroutine returns an error
}

// catchUpRules updates VMs that were given their rules before the last change to a pool's.
// The caller holds their locks.
func (l *Leader) catchUpRules(started []state.Sandbox) {
	l.mu.Lock()
	changed := l.rulesEpoch
	l.mu.Unlock()
	for _, sb := range started {
		if sb.Epoch < changed {
			if sb, _ = l.store.View().SandboxByID(sb.ID); l.resync(sb) != nil {
				l.setUnsynced(sb.ID, true)
			}
		}
	}
}
