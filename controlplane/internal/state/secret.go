package state

import (
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// MaxSecrets is for one team. Changing it changes what a stored log means.
const MaxSecrets = 1000

// SecretIDPrefix begins a secret's ID, and no secret's name.
const SecretIDPrefix = "sec_"

// ErrTooManySecrets refuses a team's secret beyond MaxSecrets.
var ErrTooManySecrets = rpc.Errorf(rpc.Conflict, "a team can have at most %d secrets", MaxSecrets)

// Secret is a value that hosts put in the headers of a sandbox's requests.
type Secret struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	Name string `json:"name"`
	// RandomName, if set, is what placeholders must use in place of Name.
	RandomName string `json:"random_name,omitempty"`
	// Sealed is the encrypted value. Version counts the values that the secret has had.
	Sealed  []byte `json:"sealed"`
	Version int    `json:"version"`
	// Revision is random, and new with every change.
	Revision string            `json:"revision"`
	Metadata map[string]string `json:"metadata,omitempty"`
	// Domains and Headers are the binding as it was given. See Binding.
	Domains   []string  `json:"domains,omitempty"`
	Headers   []string  `json:"headers,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	UpdatedAt time.Time `json:"updated_at"`
}

// Reference returns the name by which placeholders and hosts know the secret.
func (s Secret) Reference() string {
	if s.RandomName != "" {
		return s.RandomName
	}
	return s.Name
}

// Forward is the part of Egress that only a host's proxy can do.
type Forward struct {
	// Headers maps a domain in lower case to the headers that are set on requests to it, as they were given.
	Headers map[string]map[string]string `json:"headers,omitempty"`
	Proxy   *Proxy                       `json:"proxy,omitempty"`
}

// Proxy is a user's SOCKS5 proxy. Its fields are as in hostrpc.SOCKSProxy.
type Proxy struct {
	Address  string `json:"address"`
	Username string `json:"username,omitempty"`
	// Password is set only in a request, until it is encrypted as Sealed.
	Password   string `json:"-"`
	Sealed     []byte `json:"sealed,omitempty"`
	TLS        bool   `json:"tls,omitempty"`
	ServerName string `json:"server_name,omitempty"`
	CACert     string `json:"ca_cert,omitempty"`
}

const byReference = "reference"

var secrets = table[Secret]{name: "secret", id: func(s *Secret) string { return s.ID }, indexes: map[string]func(*Secret) []string{
	byName:      func(s *Secret) []string { return keyIf(true, s.Team, s.Name) },
	byReference: func(s *Secret) []string { return keyIf(true, s.Team, s.Reference()) },
}}

// SecretView reads secrets, and the record of the key that encrypts them.
type SecretView View

// Secrets returns the part of the view that is about secrets.
func (v View) Secrets() SecretView { return SecretView(v) }

// Find returns one of the team's secrets, by its ID or by its name in any case.
func (v SecretView) Find(team, ref string) (Secret, error) {
	s, ok := secrets.first(v.txn, byID, ref)
	if !ok {
		s, ok = secrets.first(v.txn, byName, key(team, strings.ToLower(ref)))
	}
	if !ok || s.Team != team {
		return Secret{}, notFound("secret", ref)
	}
	return s, nil
}

// Referred returns the secret that a placeholder stands for.
func (v SecretView) Referred(ref hostrpc.SecretRef) (Secret, bool) {
	s, ok := secrets.first(v.txn, byReference, key(ref.Team, ref.Name))
	return s, ok && s.Team == ref.Team
}

// OfTeam yields the team's secrets by name.
func (v SecretView) OfTeam(team string) iter.Seq[Secret] {
	return secrets.under(v.txn, byName, team+"/")
}

// PutSecret adds a secret, or replaces the one that has the revision Replaces.
type PutSecret struct {
	Secret   Secret `json:"secret"`
	Replaces string `json:"replaces,omitempty"`
}

func (c PutSecret) apply(tx *tx) error {
	s, view := c.Secret, tx.view()
	if _, err := view.Teams().Find(s.Team); err != nil {
		return err
	}
	switch old, err := view.Secrets().Find(s.Team, s.Name); {
	case c.Replaces == "" && err == nil:
		return rpc.Errorf(rpc.Conflict, "a secret named %q exists already", s.Name)
	case c.Replaces == "" && len(slices.Collect(view.Secrets().OfTeam(s.Team))) >= MaxSecrets:
		return ErrTooManySecrets
	case old.Revision != c.Replaces:
		return errSecretChanged(s.Name)
	}
	secrets.put(tx.txn, s)
	return nil
}

func errSecretChanged(name string) error {
	return rpc.Errorf(rpc.Conflict, "the secret %q was changed during the call", name)
}

// DeleteSecret deletes a secret that still has the revision.
type DeleteSecret struct {
	Team     string `json:"team"`
	ID       string `json:"id"`
	Revision string `json:"revision"`
}

func (c DeleteSecret) apply(tx *tx) error {
	s, err := tx.view().Secrets().Find(c.Team, c.ID)
	if err != nil {
		return err
	}
	if s.Revision != c.Revision {
		return errSecretChanged(s.Name)
	}
	secrets.delete(tx.txn, s)
	return nil
}
