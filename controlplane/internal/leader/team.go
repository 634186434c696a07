package leader

import (
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// PutTeam adds a team or, with replace, changes its quota. What is over a lower quota stays.
func (l *Leader) PutTeam(name string, quota state.Usage, replace bool) (state.Team, error) {
	if err := l.log.Apply(state.PutTeam{Team: state.Team{Name: name, Quota: quota, CreatedAt: now()}, Replace: replace}); err != nil {
		return state.Team{}, err
	}
	return l.store.View().Team(name)
}

// DeleteTeam deletes a team that has no sandboxes and has declared nothing, with its keys.
func (l *Leader) DeleteTeam(name string) error { return l.log.Apply(state.DeleteTeam{Name: name}) }

// CreateKey makes an API key that lasts for life, or for ever if that is zero. Only its hash is kept.
func (l *Leader) CreateKey(team, name, role string, life time.Duration) (_ state.Key, secret string, _ error) {
	secret = ids.NewAPIKey()
	k := state.Key{ID: ids.New(ids.Key), Team: team, Name: name, Role: role, Hash: ids.Hash(secret), CreatedAt: now()}
	if life > 0 {
		k.ExpiresAt = k.CreatedAt.Add(life)
	}
	return k, secret, l.log.Apply(state.AddKey{Key: k})
}

// RevokeKey ends an API key.
func (l *Leader) RevokeKey(id string) error { return l.log.Apply(state.RevokeKey{ID: id}) }

// promises holds room in teams' quotas for sandboxes that are on their way to a phase. The commit
// is what enforces a quota on running sandboxes; a promise keeps a burst from starting VMs that
// it would refuse. For pauses, which the commit never refuses, the promise is the enforcement.
type promises struct {
	mu sync.Mutex
	// teams holds each sandbox as it will be. Two calls can promise the same one.
	teams map[string]map[*state.Sandbox]bool
}

// promise holds room for the sandbox to be in the phase, with the machine that it names.
func (l *Leader) promise(sb state.Sandbox, phase state.Phase) (release func(), err error) {
	if t, _ := l.store.View().Team(sb.Team); t.Quota == (state.Usage{}) {
		return func() {}, nil
	}
	p := &l.promises
	p.mu.Lock()
	defer p.mu.Unlock()
	view, promised, counted := l.store.View(), state.Usage{}, map[string]bool{sb.ID: true}
	for other := range p.teams[sb.Team] {
		if is, _ := view.SandboxByID(other.ID); is.Phase != other.Phase && is.Phase != state.Ended && !counted[other.ID] {
			promised, counted[other.ID] = promised.Plus(1, other.Usage()), true
			promised.DiskMiB -= is.Usage().DiskMiB // which a pause or a resume leaves as it is
		}
	}
	is, _ := view.SandboxByID(sb.ID)
	sb.Phase = phase
	if err := view.CheckQuota(sb.Team, promised, sb.Usage().Plus(-1, is.Usage())); err != nil {
		return nil, err
	}
	if p.teams == nil {
		p.teams = map[string]map[*state.Sandbox]bool{}
	}
	if p.teams[sb.Team] == nil {
		p.teams[sb.Team] = map[*state.Sandbox]bool{}
	}
	p.teams[sb.Team][&sb] = true
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if delete(p.teams[sb.Team], &sb); len(p.teams[sb.Team]) == 0 {
			delete(p.teams, sb.Team)
		}
	}, nil
}

// PromisePause holds room among the team's paused sandboxes, for a pause that a user asks for.
func (l *Leader) PromisePause(team, id string) (release func(), err error) {
	sb, err := l.store.View().Sandbox(team, id)
	if err != nil {
		return nil, err
	}
	return l.promise(sb, state.Paused)
}

// reserve holds room for a sandbox that is about to run, in its team's quota and in its pool.
func (l *Leader) reserve(sb state.Sandbox) (release func(), err error) {
	unpromise, err := l.promise(sb, state.Running)
	if err != nil {
		return nil, err
	}
	unreserve, err := l.reserveInPool(sb)
	if err != nil {
		unpromise()
		return nil, err
	}
	return func() { unreserve(); unpromise() }, nil
}
