package leader

import (
	"maps"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// loan is a login that a caller gave for one build. It never reaches Raft or a disk.
type loan struct {
	login hostrpc.RegistryLogin
	since time.Time
}

// lend keeps the build's own login, if it has one. Call it before the build is recorded.
func (w *imageWork) lend(b state.Build) {
	if login := b.Recipe.Pull.Login; login != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.loans[b.ID] = loan{*login, time.Now()}
	}
}

// lent returns the build's own login, or nil.
func (w *imageWork) lent(buildID string) *hostrpc.RegistryLogin {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l, ok := w.loans[buildID]; ok {
		return &l.login
	}
	return nil
}

// endLoans forgets the logins of builds that have ended or were never recorded.
func (w *imageWork) endLoans(view state.View) {
	building := map[string]bool{}
	for t := range view.TemplatesBuilding() {
		building[t.Attempt.ID] = true
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.loans, func(id string, l loan) bool { return !building[id] && time.Since(l.since) > time.Minute })
}

// PutRegistryLogin stores a team's credentials for a registry.
func (l *Leader) PutRegistryLogin(login state.RegistryLogin) (state.RegistryLogin, error) {
	login.UpdatedAt = now()
	if err := l.log.Apply(state.PutRegistryLogin{Login: login}); err != nil {
		return login, err
	}
	// A refusal that is kept for the next create may now be out of date.
	l.images.mu.Lock()
	defer l.images.mu.Unlock()
	maps.DeleteFunc(l.images.preparing, func(_ string, p *preparation) bool { return p.err != nil && p.team == login.Team })
	return login, nil
}

// DeleteRegistryLogin forgets a team's credentials for a registry.
func (l *Leader) DeleteRegistryLogin(team, registry string) error {
	return l.log.Apply(state.DeleteRegistryLogin{Team: team, Registry: registry})
}
