package state

import (
	"iter"
	"slices"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Bounds that are part of what a stored log means.
const (
	MaxTeams = 10000
	// MaxKeys is for one team.
	MaxKeys = 1000
)

// The roles of keys. Each may do all that the one before it may.
const (
	RoleUser     = "user"
	RoleOperator = "operator"
	RoleAdmin    = "admin"
)

// Team owns records, under its name. The default team has no record until it is given a quota.
type Team struct {
	Name      string    `json:"name"`
	Quota     Usage     `json:"quota,omitzero"`
	CreatedAt time.Time `json:"created_at"`
	// Deleted marks what is left of a team, which refuses the work that was in flight.
	Deleted bool `json:"deleted,omitempty"`
}

// Key is an API key, known only by its hash. Revoking it removes the record.
type Key struct {
	ID        string    `json:"id"`
	Team      string    `json:"team"`
	Role      string    `json:"role"`
	Hash      string    `json:"hash"`
	Name      string    `json:"name,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

// Expired reports whether the key's time is over.
func (k Key) Expired(at time.Time) bool { return !k.ExpiresAt.IsZero() && !at.Before(k.ExpiresAt) }

const byTeam = "team"

var (
	teams = table[Team]{name: "team", id: func(t *Team) string { return t.Name }}

	keys = table[Key]{name: "key", id: func(k *Key) string { return k.ID }, indexes: map[string]func(*Key) []string{
		byHash: func(k *Key) []string { return []string{k.Hash} },
		byTeam: func(k *Key) []string { return keyIf(true, k.Team, timeKey(k.CreatedAt)) },
	}}
)

// Find returns one team.
func (v TeamView) Find(name string) (Team, error) {
	if t, ok := teams.first(v.txn, byID, name); ok && !t.Deleted {
		return t, nil
	}
	if name != DefaultTeam {
		return Team{}, notFound("team", name)
	}
	cluster, _ := View(v).Cluster()
	return Team{Name: name, CreatedAt: cluster.CreatedAt}, nil
}

// All yields the default team, and then the others by name.
func (v TeamView) All() iter.Seq[Team] {
	return func(yield func(Team) bool) {
		if first, _ := v.Find(DefaultTeam); !yield(first) {
			return
		}
		for t := range teams.under(v.txn, byID, "") {
			if !t.Deleted && t.Name != DefaultTeam && !yield(t) {
				return
			}
		}
	}
}

// Key returns an API key of any team. It may have expired.
func (v TeamView) Key(id string) (Key, bool) { return keys.first(v.txn, byID, id) }

// KeyByHash returns the API key with that hash. It may have expired.
func (v TeamView) KeyByHash(hash string) (Key, bool) { return keys.first(v.txn, byHash, hash) }

// Keys yields the team's keys, oldest first.
func (v TeamView) Keys(team string) iter.Seq[Key] { return keys.under(v.txn, byTeam, team+"/") }

// PutTeam adds a team or, with Replace, changes its quota.
type PutTeam struct {
	Team    Team `json:"team"`
	Replace bool `json:"replace,omitempty"`
}

func (c PutTeam) apply(tx *tx) error {
	switch old, err := tx.view().Teams().Find(c.Team.Name); {
	case c.Replace && err != nil:
		return err
	case c.Replace:
		c.Team.CreatedAt = old.CreatedAt
	case err == nil || c.Team.Name == SystemTeam:
		return rpc.Errorf(rpc.Conflict, "a team named %q exists already", c.Team.Name)
	case len(slices.Collect(tx.view().Teams().All())) >= MaxTeams:
		return rpc.Errorf(rpc.Conflict, "a cluster can have at most %d teams", MaxTeams)
	case teams.has(tx.txn, byID, c.Team.Name):
		tx.purgeTeam(c.Team.Name) // of what calls in flight added after its namesake was deleted
	}
	teams.put(tx.txn, c.Team)
	return nil
}

// DeleteTeam deletes a team that has nothing but keys, logins, secrets and caches.
type DeleteTeam struct {
	Name string `json:"name"`
}

func (c DeleteTeam) apply(tx *tx) error {
	if _, err := tx.view().Teams().Find(c.Name); err != nil {
		return err
	}
	if c.Name == DefaultTeam {
		return rpc.Errorf(rpc.Conflict, "team %q runs the cluster, and cannot be deleted", c.Name)
	}
	if what := tx.view().Teams().belongings(c.Name); what != "" {
		return rpc.Errorf(rpc.Conflict, "team %q still has %s", c.Name, what)
	}
	tx.purgeKept(c.Name)
	tx.purgeTeam(c.Name)
	teams.put(tx.txn, Team{Name: c.Name, Deleted: true})
	return nil
}

// belongings names one kind of the records that keep a team from being deleted.
func (v TeamView) belongings(team string) string {
	switch u := v.Usage(team); {
	case u.Sandboxes+u.Paused > 0:
		return "sandboxes"
	case u.Snapshots > 0:
		return "snapshots"
	case pools.has(v.txn, byName+"_prefix", team+"/"):
		return "pools"
	case u.Templates > 0:
		return "templates"
	case volumes.has(v.txn, byName+"_prefix", team+"/"):
		return "volumes"
	case policies.has(v.txn, byName+"_prefix", team+"/"):
		return "snapshot policies"
	}
	return ""
}

// purgeTeam leaves nothing that a later team of the same name could use.
func (tx *tx) purgeTeam(team string) {
	tx.forgetNames(team, 0)
	tx.forgetDockerImages(team)
	tx.evictSizesOf(team)
	for _, k := range slices.Collect(tx.view().Teams().Keys(team)) {
		keys.delete(tx.txn, k)
	}
	for _, l := range slices.Collect(tx.view().Images().Logins(team)) {
		registryLogins.delete(tx.txn, l)
	}
	for _, s := range slices.Collect(tx.view().Secrets().OfTeam(team)) {
		secrets.delete(tx.txn, s)
	}
	for _, c := range slices.Collect(cached.under(tx.txn, byID, team+"/")) {
		tx.deleteCached(c)
	}
	for _, sb := range slices.Collect(tx.view().Sandboxes(team, Position{}, true)) {
		tx.deleteSandbox(sb)
	}
	var owned []string
	for img := range allImages(tx.txn) {
		if img.Team == team {
			owned = append(owned, img.ID)
		}
	}
	for _, id := range owned {
		tx.deleteImage(id)
	}
}

// AddKey records an API key, and forgets the team's expired ones.
type AddKey struct {
	Key Key `json:"key"`
}

func (c AddKey) apply(tx *tx) error {
	if _, err := tx.view().Teams().Find(c.Key.Team); err != nil {
		return err
	}
	live := 0
	for _, k := range slices.Collect(tx.view().Teams().Keys(c.Key.Team)) {
		if k.Expired(c.Key.CreatedAt) {
			keys.delete(tx.txn, k)
		} else {
			live++
		}
	}
	if live >= MaxKeys {
		return rpc.Errorf(rpc.Conflict, "a team can have at most %d keys", MaxKeys)
	}
	keys.put(tx.txn, c.Key)
	return nil
}

// RevokeKey removes an API key, unless it is the last with which the cluster can always be run.
type RevokeKey struct {
	ID string `json:"id"`
}

func (c RevokeKey) apply(tx *tx) error {
	k, ok := tx.view().Teams().Key(c.ID)
	if !ok {
		return notFound("key", c.ID)
	}
	keys.delete(tx.txn, k)
	lasting := func(k Key) bool { return k.Team == DefaultTeam && k.Role == RoleAdmin && k.ExpiresAt.IsZero() }
	if lasting(k) && !slices.ContainsFunc(slices.Collect(tx.view().Teams().Keys(DefaultTeam)), lasting) {
		return rpc.Errorf(rpc.Conflict, "key %s is the cluster's last admin key that does not expire; make another first", k.ID)
	}
	return nil
}
