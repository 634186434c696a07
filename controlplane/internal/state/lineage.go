package state

import (
	"cmp"
	"iter"
	"slices"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MaxLineage bounds the templates in a Lineage.
const MaxLineage = 32

// Lineage lists the templates whose sandboxes' state a sandbox, a snapshot or a build has or once
// had. Their pools' rules bind it.
type Lineage []Ancestor

// Ancestor is one template of a Lineage.
type Ancestor struct {
	// Template is a template's or a tag's ID. For a tag, Of is its template's.
	Template string `json:"template"`
	Of       string `json:"of,omitempty"`
	// Since is an epoch from when the sandbox was created. A pool that was deleted earlier does not bind it.
	Since uint64 `json:"since,omitempty"`
	// RateLimits are those that the template had then.
	RateLimits hostrpc.RateLimits `json:"rate_limits,omitzero"`
}

// With returns the lineage of something that has the state of both.
func (l Lineage) With(other Lineage) (Lineage, error) {
	all := slices.Concat(l, other)
	slices.SortFunc(all, func(a, b Ancestor) int {
		return cmp.Or(cmp.Compare(a.Template, b.Template), cmp.Compare(a.Since, b.Since))
	})
	for i := len(all) - 1; i > 0; i-- { // the first of each template is kept
		if all[i-1].Template == all[i].Template {
			all[i-1].RateLimits = all[i-1].RateLimits.Tightest(all[i].RateLimits)
		}
	}
	all = slices.CompactFunc(all, func(a, b Ancestor) bool { return a.Template == b.Template })
	if len(all) > MaxLineage {
		return nil, rpc.Errorf(rpc.Conflict, "it would descend from the sandboxes of %d templates, and the limit is %d", len(all), MaxLineage)
	}
	return all, nil
}

// LineageOf returns the lineage of a sandbox, also of one whose record is of version 1 and lacks it.
func (v View) LineageOf(o Origin) Lineage {
	if len(o.Lineage) > 0 {
		return o.Lineage
	}
	var l Lineage
	for _, id := range slices.Compact([]string{o.TemplateID, o.RootTemplateID}) {
		t, _ := templates.first(v.txn, byID, id)
		l = append(l, Ancestor{Template: id, Of: t.Of})
	}
	return l
}

// SnapshotLineage is LineageOf for a snapshot.
func (v View) SnapshotLineage(s Snapshot) Lineage {
	return v.LineageOf(Origin{TemplateID: s.RootTemplateID, RootTemplateID: s.RootTemplateID, Lineage: s.Lineage})
}

// Rules are the part of a pool that follows its sandboxes' state.
type Rules struct {
	// HostSelector holds the labels that a host must have to start the sandboxes.
	HostSelector hostrpc.Labels `json:"host_selector,omitempty"`
	// Egress binds the sandboxes, beside their own rules.
	Egress     Egress             `json:"egress,omitzero"`
	RateLimits hostrpc.RateLimits `json:"rate_limits,omitzero"`
}

func (r Rules) none() bool {
	return len(r.HostSelector) == 0 && r.Egress.IsZero() && r.RateLimits.IsZero()
}

// Rules returns the pool's rules.
func (p Pool) Rules() Rules { return Rules{p.HostSelector, p.Egress, p.RateLimits} }

// FormerPool holds the last rules of a pool that was deleted, or given another template. They bind
// what they bound then, until the template has a pool again.
type FormerPool struct {
	Team     string `json:"team"`
	Template string `json:"template"`
	Of       string `json:"of,omitempty"`
	Rules
	// Epoch is from when the pool went.
	Epoch uint64 `json:"epoch"`
}

var formerPools = table[FormerPool]{name: "former_pool", id: func(p *FormerPool) string { return key(p.Team, p.Template) }}

func (p FormerPool) binds(a Ancestor) bool {
	return cmp.Or(p.Of, p.Template) == cmp.Or(a.Of, a.Template) && a.Since < p.Epoch
}

// RulesOf returns all the rules that bind a lineage of the team's. A tag that has a pool of its own
// goes by that pool alone, and any other by the pools of all its template's tags.
func (v PoolView) RulesOf(team string, l Lineage) (all []Rules) {
	for _, a := range l {
		if own, ok := v.OfTemplate(team, a.Template); ok {
			all = append(all, own.Rules())
			continue
		}
		if own, ok := formerPools.first(v.txn, byID, key(team, a.Template)); ok && own.binds(a) {
			all = append(all, own.Rules)
			continue
		}
		for p := range pools.where(v.txn, byRules, team) {
			if t, _ := templates.first(v.txn, byID, p.TemplateID); cmp.Or(t.Of, t.ID) == cmp.Or(a.Of, a.Template) {
				all = append(all, p.Rules())
			}
		}
		for p := range formerPools.under(v.txn, byID, team+"/") {
			if p.binds(a) {
				all = append(all, p.Rules)
			}
		}
	}
	return all
}

// HasRules reports whether any of the team's pools or former pools has rules.
func (v PoolView) HasRules(team string) bool {
	return pools.has(v.txn, byRules, team) || formerPools.has(v.txn, byID+"_prefix", team+"/")
}

// leaveRules records a FormerPool for a pool that leaves its template. Commands of version 1 have no epoch.
func (tx *tx) leaveRules(p Pool, epoch uint64) {
	if t, _ := templates.first(tx.txn, byID, p.TemplateID); epoch > 0 && !p.Rules().none() {
		formerPools.put(tx.txn, FormerPool{Team: p.Team, Template: t.ID, Of: t.Of, Rules: p.Rules(), Epoch: epoch})
	}
}

func (tx *tx) forgetFormerPool(team, templateID string) {
	if p, ok := formerPools.first(tx.txn, byID, key(team, templateID)); ok {
		formerPools.delete(tx.txn, p)
	}
}

// UnusedFormerPools yields the former pools whose templates are gone, and that bind nothing.
func (v PoolView) UnusedFormerPools() iter.Seq[FormerPool] {
	return func(yield func(FormerPool) bool) {
		for p := range formerPools.under(v.txn, byID, "") {
			if !templates.has(v.txn, byID, p.Template) && !v.bindsAnything(p) && !yield(p) {
				return
			}
		}
	}
}

func (v PoolView) bindsAnything(p FormerPool) bool {
	root := cmp.Or(p.Of, p.Template)
	if v.bindsUnder(p, root) {
		return true
	}
	for t := range templates.under(v.txn, byName, p.Team+"/") {
		// A build's lineage is recorded only when it ends.
		if t.Building() || slices.ContainsFunc(t.Active.Traits.Lineage, p.binds) || t.Of == root && v.bindsUnder(p, t.ID) {
			return true
		}
	}
	for s := range stranded.under(v.txn, byID, "") {
		if slices.ContainsFunc(s.Snapshot.Lineage, p.binds) {
			return true
		}
	}
	return false
}

// ForgetFormerPool deletes one that UnusedFormerPools has given.
type ForgetFormerPool struct {
	Team     string `json:"team"`
	Template string `json:"template"`
}

func (c ForgetFormerPool) apply(tx *tx) error {
	tx.forgetFormerPool(c.Team, c.Template)
	return nil
}
