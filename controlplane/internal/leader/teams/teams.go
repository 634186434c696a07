// Package teams owns teams, their API keys and their audit logs.
package teams

import (
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// Owner is safe for concurrent use.
type Owner struct {
	term    *term.Term
	auditor *auditor
}

// New returns an owner that needs Bind.
func New() Owner { return Owner{auditor: &auditor{waiting: make(chan struct{}, 1)}} }

// Bind sets the term that this copy of the owner works in.
func (o *Owner) Bind(t *term.Term) { o.term = t }

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() {
	return []func(){o.auditRegularly}
}

// Put adds a team or, with replace, changes its quota. What is over a lower quota stays.
func (o *Owner) Put(name string, quota state.Usage, replace bool) (state.Team, error) {
	if err := o.term.Log.Apply(state.PutTeam{Team: state.Team{Name: name, Quota: quota, CreatedAt: term.Now()}, Replace: replace}); err != nil {
		return state.Team{}, err
	}
	return o.term.View().Teams().Find(name)
}

// Delete deletes a team that has no sandboxes and has declared nothing, with its keys.
func (o *Owner) Delete(name string) error { return o.term.Log.Apply(state.DeleteTeam{Name: name}) }

// CreateKey makes an API key that lasts for life, or for ever if that is zero. Only its hash is kept.
func (o *Owner) CreateKey(team, name, role string, life time.Duration) (_ state.Key, secret string, _ error) {
	secret = ids.NewAPIKey()
	k := state.Key{ID: ids.New(ids.Key), Team: team, Name: name, Role: role, Hash: ids.Hash(secret), CreatedAt: term.Now()}
	if life > 0 {
		k.ExpiresAt = k.CreatedAt.Add(life)
	}
	return k, secret, o.term.Log.Apply(state.AddKey{Key: k})
}

// RevokeKey ends an API key.
func (o *Owner) RevokeKey(id string) error { return o.term.Log.Apply(state.RevokeKey{ID: id}) }
