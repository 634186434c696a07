// Package images pulls OCI images, converts them for the sandboxes and builds that name them, and
// evicts those that nobody uses. It also stores teams' registry logins. Package sizes boots them.
package images

import (
	"cmp"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/sizes"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// Defaults of Limits' fields.
const (
	DefaultTrustTags = 5 * time.Minute
	DefaultKeep      = 7 * 24 * time.Hour
	DefaultMax       = 2_000_000
	DefaultMemoryMiB = 4096
)

// Limits say how long images are trusted and kept, and how large their sandboxes are. A zero field has its default.
type Limits struct {
	// TrustTags is how long a create uses what a tag last resolved to.
	TrustTags time.Duration
	// Keep is how long an unused image stays.
	Keep time.Duration
	// Max is the number of images past which the least recently used go.
	Max int
	// MemoryMiB is the memory of an image's sandbox whose create asks for none.
	MemoryMiB int
}

// WithDefaults returns the limits with no zero field.
func (l Limits) WithDefaults() Limits {
	return Limits{
		TrustTags: cmp.Or(max(0, l.TrustTags), DefaultTrustTags), Keep: cmp.Or(max(0, l.Keep), DefaultKeep),
		Max: cmp.Or(max(0, l.Max), DefaultMax), MemoryMiB: cmp.Or(max(0, l.MemoryMiB), DefaultMemoryMiB),
	}
}

// Owner is safe for concurrent use.
type Owner struct {
	term  *term.Term
	sizes *sizes.Owner
	work  *hostwork.Owner
	*shared
}

type shared struct {
	limits Limits
	// locks has one for each layer and disk that is being made. Nobody holds two.
	locks term.Locks

	manifests manifestCache

	// evicting is held from the choice of victims until their removal, and excludes new pins. It comes before mu.
	evicting sync.RWMutex
	mu       sync.Mutex
	// pins counts the users of images and layers, by ID or key.
	pins map[string]int
	// pulls counts those under way on each host.
	pulls map[string]int
}

// New returns an owner that needs Bind.
func New(limits Limits) Owner {
	return Owner{shared: &shared{limits: limits.WithDefaults(), pins: map[string]int{}, pulls: map[string]int{}}}
}

// Bind sets the term that this copy of the owner works in, and the owners that it calls.
func (o *Owner) Bind(t *term.Term, sizes *sizes.Owner, work *hostwork.Owner) {
	o.term, o.sizes, o.work = t, sizes, work
}

// Duties returns what runs for as long as the term lasts.
func (o *Owner) Duties() []func() { return []func(){o.evictRegularly} }

// PutLogin stores a team's credentials for a registry.
func (o *Owner) PutLogin(login state.RegistryLogin) (state.RegistryLogin, error) {
	key, err := o.term.Keys.Current()
	if err != nil {
		return login, err
	}
	login.UpdatedAt = term.Now()
	if err := o.term.Log.Apply(state.PutRegistryLogin{Login: key.SealLogin(login)}); err != nil {
		return login, err
	}
	// A refusal that is kept for the next create may now be out of date.
	o.sizes.ForgetFailures(login.Team)
	return login, nil
}

// DeleteLogin forgets a team's credentials for a registry.
func (o *Owner) DeleteLogin(team, registry string) error {
	return o.term.Log.Apply(state.DeleteRegistryLogin{Team: team, Registry: registry})
}
