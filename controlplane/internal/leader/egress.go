package leader

import (
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/hostrpc"
)

// maxRuleUpdates bounds the calls that a change of a pool's rules has in flight.
const maxRuleUpdates = 16

// egressOf returns the rules that a sandbox's VM should have now.
func (l *Leader) egressOf(sb state.Sandbox) hostrpc.Egress {
	e := hostEgress(sb.Egress)
	if limit := poolEgress(l.store.View(), sb); !limit.IsZero() {
		e.Within = new(hostEgress(limit))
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

// poolEgress returns the rules of the sandbox's pool. They also bind sandboxes that were created
// from snapshots of the pool's, or taking a snapshot would be a way out.
func poolEgress(view state.View, sb state.Sandbox) state.Egress { return bindingPool(view, sb).Egress }

func bindingPool(view state.View, sb state.Sandbox) state.Pool {
	pool, ok := view.PoolOf(sb.Team, sb.TemplateID)
	if !ok {
		pool, _ = view.PoolOf(sb.Team, sb.RootTemplateID)
	}
	return pool
}

// spreadRules gives VMs the rules of the pools of some templates, which have just changed. A VM
// that cannot be reached gets them when its host next reports.
func (l *Leader) spreadRules(team string, templates ...string) {
	// A VM that is starting is not in the view yet. commitStarted takes care of it.
	l.mu.Lock()
	l.rulesEpoch = l.newEpoch()
	l.mu.Unlock()
	var affected []state.Sandbox
	view := l.store.View()
	for _, phase := range []state.Phase{state.Warm, state.Running} {
		for sb := range view.SandboxesIn(phase) {
			if sb.Team == team && (slices.Contains(templates, sb.TemplateID) || slices.Contains(templates, sb.RootTemplateID)) {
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
