package state

import (
	"fmt"
	"iter"
)

// This file answers questions about many sandboxes without reading the records of all.

const (
	byToken = "token"
	// byLineage is an index of sandboxes and of snapshots.
	byLineage = "lineage"
)

// hostKeys lists a warm sandbox twice, so that CountOn can tell it from a running one.
func (s *Sandbox) hostKeys() []string {
	if s.Phase == Warm {
		return []string{s.Host, key(s.Host, string(Warm))}
	}
	return keyIf(s.Phase == Running, s.Host)
}

// CountOn counts the sandboxes that SandboxesOn would yield.
func (v View) CountOn(host string) (running, warm int) {
	count := func(key string) (n int) {
		for range sandboxes.tree(v.txn, byHost).Under(key + "\x00") {
			n++
		}
		return n
	}
	warm = count(key(host, string(Warm)))
	return count(host) - warm, warm
}

// AccessTokens yields the ID and the access token of every running or paused sandbox.
func (v View) AccessTokens() iter.Seq2[string, string] {
	return func(yield func(id, token string) bool) {
		for e := range sandboxes.tree(v.txn, byToken).Ascend("") {
			if token, id := splitEntry(e); !yield(id, token) {
				return
			}
		}
	}
}

// SandboxesChangedSince yields each sandbox that has changed since an earlier view, as it was and as it
// is. One that does not exist is zero. Its cost follows the number of changes.
func (v View) SandboxesChangedSince(earlier View) iter.Seq2[Sandbox, Sandbox] {
	return sandboxes.changes(earlier.txn, v.txn)
}

// ChangedSince yields the pools that have changed since an earlier view, as they were and as they are,
// and those whose policies have. A pool can come more than once.
func (v PoolView) ChangedSince(earlier View) iter.Seq[Pool] {
	return func(yield func(Pool) bool) {
		for was, is := range pools.changes(earlier.txn, v.txn) {
			if was.ID != "" && !yield(was) || is.ID != "" && !yield(is) {
				return
			}
		}
		for _, policy := range policies.changes(earlier.txn, v.txn) {
			for p := range pools.where(v.txn, byPolicy, policy.ID) {
				if !yield(p) {
					return
				}
			}
		}
	}
}

// lineageKeys sorts a team's records by each template that they descend from, and then by Ancestor.Since.
// A record of version 1 has no lineage, and is under the templates or tags that it names.
func lineageKeys(team string, l Lineage, named ...string) (keys []string) {
	if len(l) == 0 {
		for _, id := range named {
			l = append(l, Ancestor{Template: id})
		}
	}
	for _, a := range l {
		if a.Of != "" {
			a.Template = a.Of
		}
		keys = append(keys, key(team, a.Template, fmt.Sprintf("%016x", a.Since)))
	}
	return keys
}

func (s *Sandbox) lineageKeys() []string {
	if s.Phase == Warm || s.Phase == Ended {
		return nil
	}
	return lineageKeys(s.Team, s.Lineage, s.TemplateID, s.RootTemplateID)
}

func (s *Snapshot) lineageKeys() []string { return lineageKeys(s.Team, s.Lineage, s.RootTemplateID) }

// bindsUnder reports whether the former pool binds the first sandbox or snapshot that lineageKeys has put
// under the template. If it does not, it binds no later one.
func (v PoolView) bindsUnder(p FormerPool, template string) bool {
	prefix := key(p.Team, template, "")
	end := prefix + fmt.Sprintf("%016x", p.Epoch)
	sb, _, anySandbox := sandboxes.find(v.txn, byLineage+asPrefix, prefix)
	s, _, anySnapshot := snapshots.find(v.txn, byLineage+asPrefix, prefix)
	return anySandbox && sb.Key < end || anySnapshot && s.Key < end
}
