package builds

import (
	"maps"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// buildLogins holds the logins that callers gave for single builds. They never reach Raft or a disk.
type buildLogins struct {
	mu      sync.Mutex
	byBuild map[string]buildLogin
}

type buildLogin struct {
	login hostrpc.RegistryLogin
	since time.Time
}

// add keeps the build's own login, if it has one. Call it before the build is recorded.
func (ls *buildLogins) add(b state.Build) {
	if login := b.Recipe.Pull.Login; login != nil {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		ls.byBuild[b.ID] = buildLogin{*login, time.Now()}
	}
}

// find returns the build's own login, or nil.
func (ls *buildLogins) find(buildID string) *hostrpc.RegistryLogin {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l, ok := ls.byBuild[buildID]; ok {
		return &l.login
	}
	return nil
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
