// Package registry reads images from OCI registries, and verifies all that it reads.
//
// A registry's address comes from a caller of the API, and its replies from whoever runs it. So
// connections are limited (see address.go), replies are bounded, and an error never repeats a reply's body.
package registry

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Mirror is a registry that is asked, without a login, before the one that it stands in for.
type Mirror struct {
	// For is the registry that it stands in for.
	For string
	// URL has a scheme, a host and perhaps a path, which is put before every repository's.
	URL *url.URL
}

// ParseMirror reads REGISTRY=URL.
func ParseMirror(s string) (m Mirror, err error) {
	origin, address, _ := strings.Cut(s, "=")
	m.URL, err = url.Parse(address)
	if err != nil || m.URL.Host == "" || m.URL.User != nil || m.URL.RawQuery != "" || m.URL.Scheme != "https" && m.URL.Scheme != "http" {
		return m, errors.New("a mirror is REGISTRY=URL with no login or query, such as docker.io=https://mirror.example")
	}
	m.For, err = imageref.ParseRegistry(origin)
	return m, err
}

// Client is safe for concurrent use.
type Client struct {
	mirrors []Mirror
	helpers []Helper
	logger  *slog.Logger
	// passwords holds those that ECR and the helpers gave.
	passwords *passwordCache
	// local serves images whose names are on loopback, trusted serves mirrors, and remote all else.
	local, trusted, remote *http.Transport
	proxy                  func(*http.Request) (*url.URL, error)
	// firstWait is the first delay of a back-off.
	firstWait time.Duration
}

// New returns a client that tries the mirrors in order. Beside those, it connects only to public
// addresses and to what allowed lists.
func New(mirrors []Mirror, allowed []Allowed, logger *slog.Logger) *Client {
	return newWithRules(mirrors, addressRules{allowed: allowed}, logger)
}

// NewUnscreened returns a client that may connect to every private address.
func NewUnscreened(mirrors []Mirror, logger *slog.Logger) *Client {
	return newWithRules(mirrors, addressRules{unscreened: true}, logger)
}

func newWithRules(mirrors []Mirror, rules addressRules, logger *slog.Logger) *Client {
	local := rules
	local.loopback = true
	return &Client{
		mirrors: mirrors, logger: logger, proxy: http.ProxyFromEnvironment, firstWait: 250 * time.Millisecond,
		local: newTransport(local), trusted: newTransport(addressRules{trusted: true}), remote: newTransport(rules),
		passwords: &passwordCache{now: time.Now, byKey: map[string]password{}},
	}
}

// endpoint is one place that may have a repository.
type endpoint struct {
	host, repository string
	login            credentials
	mirror           bool
	// plain allows HTTP without TLS to a host that is not on loopback.
	plain bool
}

// session is a logged-in connection to an endpoint.
type session struct {
	endpoint
	http *http.Client
}

// each calls f for the mirrors and then for the registry itself, until one succeeds.
func (c *Client) each(ctx context.Context, src hostrpc.ImageSource, f func(imageref.Ref, *session) error) error {
	ref, err := imageref.Parse(src.Ref)
	if err != nil {
		return rpc.Errorf(rpc.Invalid, "%v", err)
	}
	try := func(e endpoint) error {
		s, err := c.open(ctx, e)
		if err == nil {
			err = f(ref, s)
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return e.explain(err)
	}
	for _, m := range c.mirrors {
		if m.For != ref.Registry {
			continue
		}
		repository := strings.TrimPrefix(strings.TrimRight(m.URL.Path, "/")+"/"+ref.Repository, "/")
		err := try(endpoint{host: m.URL.Host, repository: repository, mirror: true, plain: m.URL.Scheme == "http"})
		if err == nil || ctx.Err() != nil || errors.As(err, new(consumerError)) {
			return err
		}
		c.logger.Info("a mirror did not serve an image", "mirror", m.URL.Host, "image", ref.String(), "error", err)
	}
	login := c.credentialsFor(ref.Registry, src)
	err = try(endpoint{host: ref.Registry, repository: ref.Repository, login: login})
	if errors.Is(err, ErrLogin) && login.source != nil {
		login.source.store(password{}) // it may have been revoked, so the next pull asks for another
	}
	return err
}

func (c *Client) open(ctx context.Context, e endpoint) (*session, error) {
	var options []name.Option
	if isLoopbackHost(e.host) || e.plain {
		options = append(options, name.Insecure)
	}
	registry, err := name.NewRegistry(e.host, options...)
	if err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "%v", err)
	}
	e.host = registry.RegistryStr()
	auth := authn.Anonymous
	if !e.login.anonymous() {
		auth = e.login
	}
	// A busy mirror is not retried, since asking the next endpoint is quicker.
	var inner http.RoundTripper = guard{client: c, endpoint: e}
	if !e.mirror {
		inner = backOff{next: inner, first: c.firstWait}
	}
	authorized, err := transport.NewWithContext(ctx, registry, auth, inner, []string{"repository:" + e.repository + ":pull"})
	if err != nil {
		return nil, err
	}
	return &session{endpoint: e, http: &http.Client{Transport: authorized}}, nil
}

// request returns a successful reply for a manifest or a blob.
func (s *session) request(ctx context.Context, method, kind, id string, header http.Header) (*http.Response, error) {
	// The library replaces the scheme with the one that the registry answered on.
	req, err := http.NewRequestWithContext(ctx, method, fmt.Sprintf("https://%s/v2/%s/%ss/%s", s.host, s.repository, kind, id), nil)
	if err != nil {
		return nil, err
	}
	if header != nil {
		req.Header = header
	}
	res, err := s.http.Do(req)
	if err != nil {
		return nil, err
	}
	if res.StatusCode == http.StatusOK || res.StatusCode == http.StatusPartialContent {
		return res, nil
	}
	res.Body.Close()
	if res.StatusCode == http.StatusNotFound {
		return nil, refuse(ErrMissing, "%s has no %s %s in %s", s.host, kind, id, s.repository)
	}
	return nil, &transport.Error{StatusCode: res.StatusCode}
}
