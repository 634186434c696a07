// Package secrets owns teams' secrets: it stores them, checks the rules that name them, and gives their
// values to the hosts that need them.
package secrets

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/keyring"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// defaultHeaders may carry a bound secret that names no headers. Servers take credentials in these, and so do
// not repeat them in replies, as they do with Origin or X-Request-Id.
var defaultHeaders = []string{"Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key"}

// Owner is safe for concurrent use.
type Owner struct {
	term *term.Term
	// locks has one for each team, which is held from the reading of a secret to the commit of its change.
	locks   *term.Locks
	watches *watches
}

// New returns an owner that needs Bind.
func New() Owner { return Owner{locks: &term.Locks{}, watches: &watches{byHost: map[string]*watch{}}} }

// Bind sets the term that this copy of the owner works in.
func (o *Owner) Bind(t *term.Term) { o.term = t }

// Caller is who asks for a change.
type Caller struct {
	Team string
	// Operator says that the caller may bind secrets, and change or delete bound ones.
	Operator bool
}

// Change is what a call sets. An empty Value and a nil field leave what the secret has.
type Change struct {
	Value            string
	Metadata         map[string]string
	Domains, Headers []string
}

func (c Caller) check(s state.Secret) error {
	if len(s.Domains) > 0 && !c.Operator {
		return rpc.Errorf(rpc.Denied, "the secret %q is or would be bound to domains, so this needs a key with the role %q", s.Name, state.RoleOperator)
	}
	return nil
}

// Create adds a secret. With randomized, only a random placeholder stands for it.
func (o *Owner) Create(ctx context.Context, by Caller, name string, randomized bool, c Change) (state.Secret, error) {
	s := state.Secret{ID: state.SecretIDPrefix + ids.NewToken()[:24], Team: by.Team, Name: name, CreatedAt: term.Now()}
	if randomized {
		s.RandomName = hostrpc.RandomPrefix + ids.NewToken()
	}
	s, err := o.put(by, s, c)
	if err == nil {
		o.deliver(ctx, s, s.Revision)
	}
	return s, err
}

// Update changes a secret. Like Create and Delete, it waits briefly until the hosts that use the secret know.
func (o *Owner) Update(ctx context.Context, by Caller, ref string, c Change) (s state.Secret, err error) {
	err = o.locked(ctx, by, ref, func(old state.Secret) (err error) {
		s, err = o.put(by, old, c)
		return err
	})
	if err == nil {
		o.deliver(ctx, s, s.Revision)
	}
	return s, err
}

// Delete deletes a secret. Requests whose rules name it then fail.
func (o *Owner) Delete(ctx context.Context, by Caller, ref string) error {
	var deleted state.Secret
	err := o.locked(ctx, by, ref, func(s state.Secret) error {
		deleted = s
		return o.term.Log.Apply(state.DeleteSecret{Team: s.Team, ID: s.ID, Revision: s.Revision})
	})
	if err == nil {
		o.deliver(ctx, deleted, missingRevision)
	}
	return err
}

// locked calls change with the secret as it is, if the caller may change that.
func (o *Owner) locked(ctx context.Context, by Caller, ref string, change func(state.Secret) error) error {
	unlock, err := o.locks.Queue(ctx, o.term, by.Team)
	if err != nil {
		return err
	}
	defer unlock()
	s, err := o.term.View().Secrets().Find(by.Team, ref)
	if err == nil {
		err = by.check(s)
	}
	if err != nil {
		return err
	}
	return change(s)
}

func (o *Owner) put(by Caller, s state.Secret, c Change) (state.Secret, error) {
	if c.Metadata != nil {
		s.Metadata = c.Metadata
	}
	if c.Domains != nil {
		if s.Domains = c.Domains; len(s.Domains) == 0 {
			s.Headers = nil
		}
	}
	if c.Headers != nil {
		s.Headers = c.Headers
	}
	if len(s.Headers) > 0 && len(s.Domains) == 0 {
		return s, rpc.Errorf(rpc.Invalid, "a secret can be bound to headers only if it is bound to domains")
	}
	if err := by.check(s); err != nil {
		return s, err
	}
	if c.Value != "" {
		key, err := o.term.Keys.Current()
		if err != nil {
			return s, err
		}
		if o.term.View().Secrets().Trust() == nil {
			return s, rpc.Errorf(rpc.Unavailable, "the cluster stores secrets once every node runs this release; start or remove those that `warren cluster nodes` shows as unreachable")
		}
		s.Sealed, s.Version = key.Seal(keyring.SecretPlace(s), []byte(c.Value)), s.Version+1
	}
	was := s.Revision
	if s.Revision, s.UpdatedAt = ids.NewToken()[:16], term.Now(); was == "" {
		s.UpdatedAt = s.CreatedAt
	}
	return s, o.term.Log.Apply(state.PutSecret{Secret: s, Replaces: was})
}

// describe returns what a host is told of a name, but for the value, and the record that has that.
func describe(view state.View, ref hostrpc.SecretRef) (hostrpc.Secret, state.Secret) {
	s, ok := view.Secrets().Referred(ref)
	if !ok {
		return hostrpc.Secret{SecretRef: ref, Revision: missingRevision, Missing: "does not exist"}, s
	}
	told := hostrpc.Secret{SecretRef: ref, Revision: s.Revision}
	for _, domain := range s.Domains {
		told.Domains = append(told.Domains, strings.TrimSuffix(strings.ToLower(domain), "."))
	}
	for _, header := range s.Headers {
		told.Headers = append(told.Headers, http.CanonicalHeaderKey(header))
	}
	if len(s.Domains) > 0 && len(s.Headers) == 0 {
		told.Headers = slices.Clone(defaultHeaders)
	}
	return told, s
}
