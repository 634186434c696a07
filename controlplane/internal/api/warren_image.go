package api

import (
	"strings"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// maxCredentialsBytes leaves room for a cloud's token, or for the key file of a service account.
const maxCredentialsBytes = 16 << 10

func checkCredentials(c client.RegistryCredentials) error {
	switch {
	case len(c.Username)+len(c.Password)+len(c.IdentityToken) > maxCredentialsBytes:
		return invalidf("the registry's credentials are longer than %d bytes", maxCredentialsBytes)
	case c.IdentityToken == "" && (c.Username == "" || c.Password == ""):
		return invalidf("a registry's credentials need a username and a password, or an identity_token")
	case strings.Contains(c.Username, ":"):
		return invalidf(`a registry's username cannot hold ":"`)
	}
	return nil
}

// addImage puts what a request says about the template's image into its recipe.
func addImage(r request, s client.TemplateSpec, recipe *state.Recipe) error {
	switch rebuild := r.URL.Query().Get("rebuild"); rebuild {
	case "", "false", "true":
		recipe.Image, recipe.Pull.Again = s.Image, rebuild == "true"
	default:
		return invalidf("rebuild is %.100q, and must be true or false", rebuild)
	}
	switch _, err := imageref.Parse(s.Image); {
	case s.Image == "" && s.RegistryCredentials != nil:
		return invalidf("registry_credentials need an image")
	case s.Image == "":
		return nil
	case err != nil:
		return invalidf("image: %v", err)
	case s.FromTemplate != "":
		return invalidf("a template has an image or a from_template, not both")
	case s.RegistryCredentials == nil:
		return nil
	}
	recipe.Pull.Login = (*hostrpc.RegistryLogin)(s.RegistryCredentials)
	return checkCredentials(*s.RegistryCredentials)
}

func (a declaredAPI) evictImage(r request) (reply, error) {
	ref, err := imageref.Parse(r.param("ref"))
	if err != nil {
		return reply{}, invalidf("%v", err)
	}
	return noContent, r.leader.Images.Evict(r.team, ref)
}

func wireRegistry(l state.RegistryLogin) client.Registry {
	return client.Registry{Host: l.Registry, Username: l.Login.Username, UpdatedAt: l.UpdatedAt}
}

func (a declaredAPI) listRegistries(r request) (reply, error) {
	return ok(whole(a.Store.View().Images().Logins(r.team), wireRegistry)), nil
}

func (a declaredAPI) putRegistry(r request) (reply, error) {
	host, err := imageref.ParseRegistry(r.param("registry"))
	if err != nil {
		return reply{}, invalidf("%v", err)
	}
	var c client.RegistryCredentials
	if err := r.decode(&c); err != nil {
		return reply{}, err
	}
	if err := checkCredentials(c); err != nil {
		return reply{}, err
	}
	login, err := r.leader.Images.PutLogin(state.RegistryLogin{Team: r.team, Registry: host, Login: hostrpc.RegistryLogin(c)})
	return ok(wireRegistry(login)), err
}

func (a declaredAPI) deleteRegistry(r request) (reply, error) {
	host, err := imageref.ParseRegistry(r.param("registry"))
	if err != nil {
		return reply{}, invalidf("%v", err)
	}
	return noContent, r.leader.Images.DeleteLogin(r.team, host)
}
