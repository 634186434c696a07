package state

import (
	"iter"
	"slices"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

// SecretsKey describes the key that encrypts secrets. The key itself is never in the state.
type SecretsKey struct {
	ID   string `json:"id"`
	Team string `json:"team"`
	// ProxyAuthority is the certificate that guests trust, and ProxyKey its encrypted key.
	ProxyAuthority []byte `json:"proxy_authority"`
	ProxyKey       []byte `json:"proxy_key"`
	// Late says that the cluster ran without a key at first, so its nodes' files may hold logins in plain text.
	Late bool `json:"late,omitempty"`
	// Trust says which certificates count. Its endorser follows from the key.
	Trust *pki.Trust `json:"trust,omitempty"`
}

var secretsKeys = table[SecretsKey]{name: "secrets_key", id: func(k *SecretsKey) string { return k.Team }}

// Key returns the record of the cluster's key, if it has one yet.
func (v SecretView) Key() (SecretsKey, bool) { return secretsKeys.first(v.txn, byID, SystemTeam) }

// Trust returns the rule for certificates, or nil if the authority's signature is still enough.
func (v SecretView) Trust() *pki.Trust {
	k, _ := v.Key()
	return k.Trust
}

// Any reports whether any team has a secret or a registry login.
func (v SecretView) Any() bool {
	return secrets.has(v.txn, byID+"_prefix", "") || registryLogins.has(v.txn, byID+"_prefix", "")
}

// PlainLogins yields the registry logins that were stored before the cluster had a key.
func (v SecretView) PlainLogins() iter.Seq[RegistryLogin] {
	return func(yield func(RegistryLogin) bool) {
		for l := range registryLogins.under(v.txn, byID, "") {
			if l.Sealed == nil && !yield(l) {
				return
			}
		}
	}
}

// KeyUses counts the records that are of no use without the key.
type KeyUses struct {
	Secrets, Logins int
	// Rules counts the sandboxes and pools that rely on the proxy's authority or on a SOCKS5 password.
	Rules int
}

// KeyUses reads every sandbox, and so is not for a node that serves.
func (v SecretView) KeyUses() (uses KeyUses) {
	for range secrets.under(v.txn, byID, "") {
		uses.Secrets++
	}
	for l := range registryLogins.under(v.txn, byID, "") {
		if l.Sealed != nil {
			uses.Logins++
		}
	}
	count := func(e Egress) {
		if f := e.Forward; f != nil && (len(f.Headers) > 0 || f.Proxy != nil && f.Proxy.Sealed != nil) {
			uses.Rules++
		}
	}
	for p := range pools.under(v.txn, byID, "") {
		count(p.Egress)
	}
	for p := range formerPools.under(v.txn, byID, "") {
		count(p.Egress)
	}
	for team := range View(v).Teams().All() {
		for sb := range View(v).Sandboxes(team.Name, Position{}, true) {
			count(sb.Egress)
		}
	}
	return uses
}

// SetSecretsKey gives the cluster its key, and replaces the logins that are in plain text.
type SetSecretsKey struct {
	Key    SecretsKey      `json:"key"`
	Logins []RegistryLogin `json:"logins,omitempty"`
}

func (c SetSecretsKey) apply(tx *tx) error {
	if _, ok := tx.view().Secrets().Key(); ok {
		return rpc.Errorf(rpc.Conflict, "the cluster has a key for its secrets already")
	}
	secretsKeys.put(tx.txn, c.Key)
	for _, l := range c.Logins {
		// One that is missing was deleted since the command was made.
		if _, ok := tx.view().Images().Login(l.Team, l.Registry); ok {
			registryLogins.put(tx.txn, l)
		}
	}
	return nil
}

// SetTrust records which certificates count, for as long as the cluster has its present key.
type SetTrust struct {
	Trust pki.Trust `json:"trust"`
}

func (c SetTrust) apply(tx *tx) error {
	k, ok := tx.view().Secrets().Key()
	if !ok {
		return rpc.Errorf(rpc.Conflict, "the cluster has no key for its secrets yet")
	}
	if k.Trust == nil {
		k.Trust = &c.Trust
		secretsKeys.put(tx.txn, k)
	}
	return nil
}

// ForgetSecretsKey gives up a key that is lost, with the secrets and the logins that it encrypted.
type ForgetSecretsKey struct{}

func (ForgetSecretsKey) apply(tx *tx) error {
	if k, ok := tx.view().Secrets().Key(); ok {
		secretsKeys.delete(tx.txn, k)
	}
	for _, s := range slices.Collect(secrets.under(tx.txn, byID, "")) {
		secrets.delete(tx.txn, s)
	}
	for _, l := range slices.Collect(registryLogins.under(tx.txn, byID, "")) {
		if l.Sealed != nil {
			registryLogins.delete(tx.txn, l)
		}
	}
	return nil
}
