package api

import (
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// addImage puts what a request says about the template's image into its recipe.
func addImage(r request, s client.TemplateSpec, recipe *state.Recipe) error {
	switch rebuild := r.URL.Query().Get("rebuild"); rebuild {
	case "", "false", "true":
		recipe.Image, recipe.Pull.Again = s.Image, rebuild == "true"
	default:
		return invalidf("rebuild is %.100q, and must be true or false", rebuild)
	}
	ref, err := imageref.Parse(s.Image)
	switch {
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
	return checkCredentials(ref.Registry, *s.RegistryCredentials)
}

func (a declaredAPI) evictImage(r request) (reply, error) {
	ref, err := imageref.Parse(r.param("ref"))
	if err != nil {
		return reply{}, invalidf("%v", err)
	}
	return noContent, r.leader.Images.Evict(r.team, ref)
}

func wireRegistry(l state.RegistryLogin) client.Registry {
	return client.Registry{Host: l.Registry, Username: l.Login.Username, UpdatedAt: l.UpdatedAt, Warning: imageref.TokenAdvice(l.Registry, l.Login.Username)}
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
	if err := checkCredentials(host, c); err != nil {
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
