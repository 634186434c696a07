package api

import (
	"cmp"
	"errors"
	"net/http"
	"regexp"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/leader/secrets"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// This file serves secrets in Warren's API. No message quotes a value, or what may be one by mistake.

const (
	maxSecretBytes = 16 << 10
	maxBoundNames  = 64
	// These are E2B's limits on a secret's metadata.
	maxSecretLabels, maxSecretLabelKey, maxSecretLabelValue, maxSecretLabelBytes = 32, 128, 1024, 8192
)

var secretNamePattern = regexp.MustCompile(`^[a-z0-9_-]{1,128}$`)

// secretRoutes are below /warren/v1. The secrets' owner asks more of a call that concerns a bound secret.
func (a declaredAPI) secretRoutes() []route {
	return []route{
		{http.MethodPost, "/secrets", user, withBody(a.createSecret)},
		{http.MethodGet, "/secrets", user, a.listSecrets},
		{http.MethodGet, "/secrets/{ref}", user, a.getSecret},
		{http.MethodPost, "/secrets/{ref}", user, withBody(a.updateSecret)},
		{http.MethodDelete, "/secrets/{ref}", user, deleteSecret},
	}
}

func checkSecret(c secrets.Change) error {
	switch {
	case len(c.Value) > maxSecretBytes:
		return invalidf("the secret's value is longer than %d bytes", maxSecretBytes)
	case !httpguts.ValidHeaderFieldValue(c.Value):
		return invalidf("the secret's value holds a line break or another control character, which no header can carry")
	}
	size := 0
	for k, v := range c.Metadata {
		if size += len(k) + len(v); k == "" || len(k) > maxSecretLabelKey || len(v) > maxSecretLabelValue {
			return invalidf("a key of the secret's metadata has 1 to %d bytes, and a value at most %d", maxSecretLabelKey, maxSecretLabelValue)
		}
	}
	return cmp.Or(
		checkRange("the number of entries in metadata", len(c.Metadata), 0, maxSecretLabels),
		checkRange("the size of metadata", size, 0, maxSecretLabelBytes),
		checkEntries("domains", c.Domains, maxBoundNames, `a domain, or "*." and a domain`, hostrpc.IsDomain),
		checkEntries("headers", c.Headers, maxBoundNames, "a header that a rule can set", func(name string) bool { return checkHeaderName("", name) == nil }),
	)
}

func secretsCaller(r request) secrets.Caller {
	return secrets.Caller{Team: r.team, Operator: operator.check(r.key) == nil}
}

var errNoSecretValue = invalidf("the secret's value is missing or empty")

func createSecret(r request, name string, randomized bool, c secrets.Change) (state.Secret, error) {
	if name = strings.ToLower(name); !secretNamePattern.MatchString(name) || strings.HasPrefix(name, state.SecretIDPrefix) {
		return state.Secret{}, invalidf(`a secret's name must be 1 to 128 letters, digits, "-" and "_", and cannot begin with %q`, state.SecretIDPrefix)
	}
	if c.Value == "" {
		return state.Secret{}, errNoSecretValue
	}
	if err := checkSecret(c); err != nil {
		return state.Secret{}, err
	}
	s, err := r.leader.Secrets.Create(r.Context(), secretsCaller(r), name, randomized, c)
	r.made(s.ID)
	return s, withSecretCode(err)
}

// withSecretCode gives a refusal of the secrets' owner its error_code.
func withSecretCode(err error) error {
	switch {
	case errors.Is(err, state.ErrTooManySecrets):
		return statusErrorf(http.StatusConflict, "secret_limit_reached", "%v", err)
	case errors.Is(err, rpc.Denied):
		return statusErrorf(http.StatusForbidden, "role", "%v", err)
	}
	return err
}

func updateSecret(r request, c secrets.Change) (state.Secret, error) {
	if err := checkSecret(c); err != nil {
		return state.Secret{}, err
	}
	s, err := r.leader.Secrets.Update(r.Context(), secretsCaller(r), r.param("ref"), c)
	return s, withSecretCode(err)
}

func deleteSecret(r request) (reply, error) {
	return noContent, withSecretCode(r.leader.Secrets.Delete(r.Context(), secretsCaller(r), r.param("ref")))
}

func wireSecret(s state.Secret) client.Secret {
	return client.Secret{
		ID: s.ID, Name: s.Name, Placeholder: hostrpc.Placeholder(s.Reference()), Version: s.Version, Metadata: s.Metadata,
		Domains: s.Domains, Headers: s.Headers, CreatedAt: s.CreatedAt, UpdatedAt: s.UpdatedAt,
	}
}

func (a declaredAPI) createSecret(r request, spec client.SecretSpec) (reply, error) {
	s, err := createSecret(r, spec.Name, false, secrets.Change{Value: spec.Value, Metadata: spec.Metadata, Domains: spec.Domains, Headers: spec.Headers})
	return reply{http.StatusCreated, wireSecret(s)}, err
}

func (a declaredAPI) updateSecret(r request, c client.SecretChange) (reply, error) {
	if c.Value == "" && c.Metadata == nil && c.Domains == nil && c.Headers == nil {
		return reply{}, invalidf("the request changes nothing: give a value that is not empty, metadata, domains or headers")
	}
	s, err := updateSecret(r, secrets.Change(c))
	return ok(wireSecret(s)), err
}

func (a declaredAPI) listSecrets(r request) (reply, error) {
	return ok(whole(a.Store.View().Secrets().OfTeam(r.team), wireSecret)), nil
}

func (a declaredAPI) getSecret(r request) (reply, error) {
	s, err := a.Store.View().Secrets().Find(r.team, r.param("ref"))
	return ok(wireSecret(s)), err
}
