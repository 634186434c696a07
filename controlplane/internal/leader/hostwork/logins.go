package hostwork

import (
	"maps"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// grantMargin is how long a grant outlasts its work. A VM runs for a moment before Raft has it.
const grantMargin = time.Minute

// loginGrants decides which stored logins a host may read: those for the overlaybd images under its
// VMs, and under the work that it has been given and that Raft does not show. The zero value is ready.
type loginGrants struct {
	mu     sync.Mutex
	grants map[grant]grantUse
	pruned time.Time
}

type grant struct {
	host, team string
	links      state.Links
}

type grantUse struct {
	running int
	ended   time.Time
}

func (u grantUse) over() bool { return u.running == 0 && time.Since(u.ended) > grantMargin }

// GrantLogins lets the host read the team's logins for the links, until grantMargin after done.
func (o *Owner) GrantLogins(host, team string, links state.Links) (done func()) {
	if links == state.NoLinks {
		return func() {}
	}
	key := grant{host, team, links}
	o.logins.count(key, 1)
	return func() { o.logins.count(key, -1) }
}

func (g *loginGrants) count(key grant, change int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.grants == nil {
		g.grants = map[grant]grantUse{}
	}
	now := time.Now()
	g.grants[key] = grantUse{g.grants[key].running + change, now}
	if now.Sub(g.pruned) > grantMargin {
		g.pruned = now
		maps.DeleteFunc(g.grants, func(_ grant, u grantUse) bool { return u.over() })
	}
}

func (g *loginGrants) given(host string, ref hostrpc.LoginRef) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	for key, use := range g.grants {
		if key.host == host && key.team == ref.Team && key.links.MayRead(ref.Registry) && !use.over() {
			return true
		}
	}
	return false
}

// ReadLogin returns the stored login, or the zero value if there is none. It is rpc.Denied if there is one
// that the host does not need.
func (o *Owner) ReadLogin(host string, ref hostrpc.LoginRef) (hostrpc.RegistryLogin, error) {
	view := o.term.View()
	stored, ok := view.Images().Login(ref.Team, ref.Registry)
	if !ok || o.logins.given(host, ref) {
		return o.term.Keys.OpenLogin(stored)
	}
	for sb := range view.SandboxesOn(host) {
		if sb.Team == ref.Team && view.Images().LinksOf(sb.Capture).MayRead(ref.Registry) {
			return o.term.Keys.OpenLogin(stored)
		}
	}
	return hostrpc.RegistryLogin{}, rpc.Errorf(rpc.Denied, "host %s has no work of team %.100q that reads from %.200q", host, ref.Team, ref.Registry)
}

// linksOfBuild returns the links of the captures that a build makes, and of all that it reads.
func linksOfBuild(view state.View, req hostrpc.BuildRequest) (made, read state.Links) {
	if made = state.NoLinks; req.From != "" {
		made = view.Images().LinksOf(req.From)
	}
	for _, d := range req.Drives {
		made = made.Plus(view.Images().LinksOf(d.Capture))
	}
	read = made
	for _, step := range req.Steps {
		for _, disk := range step.Disks() {
			read = read.Plus(view.Images().LinksOf(disk))
		}
	}
	return made, read
}
