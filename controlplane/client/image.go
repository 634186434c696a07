package client

import (
	"context"
	"net/http"
	"time"
)

// RegistryCredentials log in to an OCI registry, with a password or an identity token.
//
// Two kinds of registry have tokens that expire, and take a key from which Warren renews them. For ECR,
// give an access key's ID as Username and its secret as Password. For Artifact Registry, give "_json_key"
// and the text of a service account's key file.
type RegistryCredentials struct {
	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`
	// IdentityToken is an OAuth refresh token, as in Docker's config file.
	IdentityToken string `json:"identity_token,omitempty"`
}

// Registry says that the team has credentials for a registry. The secrets are never returned.
type Registry struct {
	// Host is the part of an image's name before the first slash, or "docker.io".
	Host      string    `json:"host"`
	Username  string    `json:"username,omitempty"`
	UpdatedAt time.Time `json:"updated_at"`
	// Warning is set if the password is a cloud's token that will expire. It says what to store instead.
	Warning string `json:"warning,omitempty"`
}

// PutRegistry stores the credentials with which the team pulls from a registry. It does not try them.
//
// PUT /warren/v1/registries/{host}, 200.
func (c *Client) PutRegistry(ctx context.Context, host string, credentials RegistryCredentials) (Registry, error) {
	return call[Registry](ctx, c, http.MethodPut, at("registries", host), credentials)
}

// Registries returns the registries that the team has credentials for, by host.
//
// GET /warren/v1/registries, 200 with a [Page].
func (c *Client) Registries(ctx context.Context) ([]Registry, error) {
	return list[Registry](ctx, c, at("registries"))
}

// DeleteRegistry forgets the team's credentials for a registry.
//
// DELETE /warren/v1/registries/{host}, 204.
func (c *Client) DeleteRegistry(ctx context.Context, host string) error {
	return c.do(ctx, http.MethodDelete, at("registries", host), nil, nil)
}

// EvictImage forgets what an image's reference resolved to, and frees the layers that nothing else
// needs. Its sandboxes and templates live on. It is ErrConflict while a create or a build uses it.
//
// DELETE /warren/v1/images/{ref}, 204.
func (c *Client) EvictImage(ctx context.Context, image string) error {
	return c.do(ctx, http.MethodDelete, at("images", image), nil, nil)
}

// RebuildTemplate is [Client.UpdateTemplate], but always begins a build. That follows a tag that
// has moved, or a parent that was rebuilt.
//
// PUT /warren/v1/templates/{ref}?rebuild=true, 200.
func (c *Client) RebuildTemplate(ctx context.Context, ref string, spec TemplateSpec) (Template, error) {
	return call[Template](ctx, c, http.MethodPut, at("templates", ref).with("rebuild", "true"), spec)
}
