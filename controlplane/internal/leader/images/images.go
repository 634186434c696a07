// Package images pulls OCI images, converts and boots them for the sandboxes and builds that name
// them, and evicts those that nobody uses. It also stores teams' registry logins.
package images

import (
	"cmp"
	"maps"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// Defaults of Limits' fields.
const (
	DefaultTrustTags = 5 * time.Minute
	DefaultKeep      = 7 * 24 * time.Hour
	DefaultMax       = 2_000_000
)

// Limits say how long images are trusted and kept. A zero field has its default.
type Limits struct {
	// TrustTags is how long a create uses what a tag last resolved to.
	TrustTags time.Duration
	// Keep is how long an unused image stays.
	Keep time.Duration
	// Max is the number of images past which the least recently used go.
	Max int
}

// Owner is safe for concurrent use.
type Owner struct {
	term  *term.Term
	loads *launch.LoadFailures
	work  *hostwork.Owner
	*shared
}

type shared struct {
	limits Limits
	// locks has one for each layer, disk and booted machine that is being made. Nobody holds two.
	locks term.Locks

	manifests manifestCache

	// evicting is held from the choice of victims until their removal, and excludes new pins. It comes before mu.
	evicting sync.RWMutex
	mu       sync.Mutex
	// pins counts the users of images and layers, by ID or key.
	pins      map[string]int
	preparing map[string]*preparation // by image ID
}

// New returns an owner that needs Bind.
func New(limits Limits) Owner {
	limits = Limits{cmp.Or(max(0, limits.TrustTags), DefaultTrustTags), cmp.Or(max(0, limits.Keep), DefaultKeep), cmp.Or(max(0, limits.Max), DefaultMax)}
	return Owner{shared: &shared{limits: limits, pins: map[string]int{}, preparing: map[string]*preparation{}}}
}

// Bind sets the term that this copy of the owner works in, and the owners that it calls.
func (o *Owner) Bind(t *term.Term, loads *launch.LoadFailures, work *hostwork.Owner) {
	o.term, o.loads, o.work = t, loads, work
}

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() { return []func(){o.evictRegularly} }

// PutLogin stores a team's credentials for a registry.
func (o *Owner) PutLogin(login state.RegistryLogin) (state.RegistryLogin, error) {
	login.UpdatedAt = term.Now()
	if err := o.term.Log.Apply(state.PutRegistryLogin{Login: login}); err != nil {
		return login, err
	}
	// A refusal that is kept for the next create may now be out of date.
	o.mu.Lock()
	defer o.mu.Unlock()
	maps.DeleteFunc(o.preparing, func(_ string, p *preparation) bool { return p.err != nil && p.team == login.Team })
	return login, nil
}

// DeleteLogin forgets a team's credentials for a registry.
func (o *Owner) DeleteLogin(team, registry string) error {
	return o.term.Log.Apply(state.DeleteRegistryLogin{Team: team, Registry: registry})
}
