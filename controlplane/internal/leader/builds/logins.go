package builds

import (
	"maps"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// buildLogins holds the logins and the secrets that callers gave for single builds. They never reach Raft or a disk.
type buildLogins struct {
	mu      sync.Mutex
	byBuild map[string]buildLogin
}

type buildLogin struct {
	login   *hostrpc.RegistryLogin
	secrets map[string][]byte
	since   time.Time
}

// add keeps the build's own login and secrets, if it has any. Call it before the build is recorded.
func (ls *buildLogins) add(b state.Build) {
	if login := b.Recipe.Pull.Login; login != nil || len(b.Recipe.SecretValues) > 0 {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		ls.byBuild[b.ID] = buildLogin{login, b.Recipe.SecretValues, time.Now()}
	}
}

// find returns the build's own login, or nil.
func (ls *buildLogins) find(buildID string) *hostrpc.RegistryLogin {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.byBuild[buildID].login
}

// secret returns the value of one of the build's secrets.
func (ls *buildLogins) secret(buildID, id string) ([]byte, bool) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	value, ok := ls.byBuild[buildID].secrets[id]
	return value, ok
}

// dropEnded is the duty that forgets the logins of builds that have ended or were never recorded.
func (ls *buildLogins) dropEnded(view state.View, _ time.Time) time.Time {
	building := map[string]bool{}
	for t := range view.Templates().Building() {
		building[t.Attempt.ID] = true
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	maps.DeleteFunc(ls.byBuild, func(id string, l buildLogin) bool { return !building[id] && time.Since(l.since) > time.Minute })
	return time.Time{}
}
