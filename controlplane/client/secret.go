package client

import (
	"context"
	"net/http"
	"time"
)

// SecretSpec declares a secret, which a sandbox's host puts in headers without the sandbox seeing it.
type SecretSpec struct {
	Name string `json:"name"`
	// Value is never returned.
	Value    string            `json:"value"`
	Metadata map[string]string `json:"metadata,omitempty"`
	// Domains binds the secret: it is sent only to these, given as "example.com" or "*.example.com", and only
	// an operator can change or delete it. Any key of the team can send a secret that is not bound anywhere.
	Domains []string `json:"domains,omitempty"`
	// Headers are the only ones that may carry a bound secret. The default is Authorization, X-Api-Key, Api-Key
	// and X-Goog-Api-Key.
	Headers []string `json:"headers,omitempty"`
}

// SecretChange changes a secret. What it leaves out stays as it is, and an empty list or map clears its field.
type SecretChange struct {
	Value    string            `json:"value,omitempty"`
	Metadata map[string]string `json:"metadata,omitzero"`
	Domains  []string          `json:"domains,omitzero"`
	Headers  []string          `json:"headers,omitzero"`
}

// Secret describes a secret, without its value.
type Secret struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	// Placeholder stands for the secret in the value of a header in Egress.Headers.
	Placeholder string `json:"placeholder"`
	// Version counts the values that the secret has had.
	Version   int               `json:"version"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	Domains   []string          `json:"domains,omitempty"`
	Headers   []string          `json:"headers,omitempty"`
	CreatedAt time.Time         `json:"created_at"`
	UpdatedAt time.Time         `json:"updated_at"`
}

// EgressProxy is a SOCKS5 proxy that carries all of a sandbox's outbound TCP. If it fails, so do the connections.
type EgressProxy struct {
	// Address is host:port.
	Address  string `json:"address"`
	Username string `json:"username,omitempty"`
	// Password is never returned, so give it again with each change.
	Password string `json:"password,omitempty"`
	// TLS wraps the connection to the proxy. The two fields below need it.
	TLS bool `json:"tls,omitempty"`
	// ServerName is the one in the proxy's certificate, by default the host in Address.
	ServerName string `json:"server_name,omitempty"`
	// CACert holds PEM certificates to trust for the proxy, in place of the host's own.
	CACert string `json:"ca_cert,omitempty"`
}

// CreateSecret stores a secret. A name that is taken is ErrConflict. To bind it takes an operator's key.
//
// POST /warren/v1/secrets, 201.
func (c *Client) CreateSecret(ctx context.Context, spec SecretSpec) (Secret, error) {
	return call[Secret](ctx, c, http.MethodPost, at("secrets"), spec)
}

// Secret returns one secret.
//
// GET /warren/v1/secrets/{ref}, 200.
func (c *Client) Secret(ctx context.Context, ref string) (Secret, error) {
	return call[Secret](ctx, c, http.MethodGet, at("secrets", ref), nil)
}

// Secrets returns every secret, by name.
//
// GET /warren/v1/secrets, 200 with a [Page].
func (c *Client) Secrets(ctx context.Context) ([]Secret, error) {
	return list[Secret](ctx, c, at("secrets"))
}

// UpdateSecret changes a secret, also for the sandboxes that run. A bound one takes an operator's key.
//
// POST /warren/v1/secrets/{ref}, 200.
func (c *Client) UpdateSecret(ctx context.Context, ref string, change SecretChange) (Secret, error) {
	return call[Secret](ctx, c, http.MethodPost, at("secrets", ref), change)
}

// DeleteSecret deletes a secret. Requests that would carry it then fail. A bound one takes an operator's key.
//
// DELETE /warren/v1/secrets/{ref}, 204.
func (c *Client) DeleteSecret(ctx context.Context, ref string) error {
	return c.do(ctx, http.MethodDelete, at("secrets", ref), nil, nil)
}
