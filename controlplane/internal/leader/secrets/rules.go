package secrets

import (
	"maps"
	"net/http"
	"slices"

	"github.com/warren-vm/warren/controlplane/internal/keyring"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Admit makes a request's rules fit to store: it encrypts their password, and refuses those that could not
// work. The lineage is that of the sandbox, or nil for a pool's rules.
//
// It is not what protects a bound secret, whose binding can change later. Hosts check that on each request.
func (o *Owner) Admit(team string, lineage state.Lineage, f *state.Forward) error {
	if f == nil {
		return nil
	}
	key, err := o.term.Keys.Current()
	if err != nil {
		return err
	}
	view := o.term.View()
	for _, domain := range slices.Sorted(maps.Keys(f.Headers)) {
		for _, header := range slices.Sorted(maps.Keys(f.Headers[domain])) {
			for _, name := range hostrpc.Placeholders(f.Headers[domain][header]) {
				if err := checkUse(view, hostrpc.SecretRef{Team: team, Name: name}, domain, header); err != nil {
					return err
				}
			}
		}
	}
	p := f.Proxy
	if p == nil {
		return nil
	}
	for _, rules := range view.Pools().RulesOf(team, lineage) {
		if pool := rules.Egress.Forward; pool != nil && pool.Proxy != nil {
			return rpc.Errorf(rpc.Invalid, "the sandbox's pool sends its traffic through the proxy at %s, so it cannot have a proxy of its own", pool.Proxy.Address)
		}
	}
	if p.Password != "" {
		p.Password, p.Sealed = "", key.Seal(keyring.PasswordPlace(team, *p), []byte(p.Password))
	}
	return nil
}

func checkUse(view state.View, ref hostrpc.SecretRef, domain, header string) error {
	s, _ := describe(view, ref)
	code := rpc.Denied
	if s.Missing != "" {
		// Not NotFound, which clients take to be about the template or the sandbox.
		code = rpc.Invalid
		if named, err := view.Secrets().Find(ref.Team, ref.Name); err == nil && named.RandomName != "" {
			s.Missing = "can be used only through its randomized placeholder"
		}
	}
	if err := s.CheckUse(domain, http.CanonicalHeaderKey(header)); err != nil {
		return rpc.Errorf(code, "the rule for %s: %v", domain, err)
	}
	return nil
}
