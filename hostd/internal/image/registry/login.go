package registry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"golang.org/x/sync/singleflight"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

const (
	renewTimeout = 30 * time.Second
	// renewPause is how long a password that is still valid is used after a renewal has failed.
	renewPause = time.Minute
)

// credentials tell a registry who asks. The library calls them for every request with basic
// authentication, and otherwise whenever the registry refuses a bearer token that has expired.
type credentials struct {
	// given is the team's login, or the zero value.
	given hostrpc.RegistryLogin
	// source, if set, makes the passwords that the registry is sent. given is then never sent there.
	source *passwordSource
}

// credentialsFor chooses the team's own login, and without one the helper that it was granted.
func (c *Client) credentialsFor(registry string, src hostrpc.ImageSource) credentials {
	creds := credentials{given: src.Login}
	if ecr, ok := imageref.ParseECR(registry); ok && imageref.IsAccessKeyID(src.Login.Username) {
		// The secret is part of the key, or a team that knew another's key ID would get its password.
		creds.source = c.passwords.source(fmt.Sprintf("ecr %q %q %q", ecr.API, src.Login.Username, src.Login.Password),
			func(ctx context.Context) (password, error) { return c.askECR(ctx, ecr, src.Login) })
	} else if h, ok := c.helperFor(src.Team, registry); ok && src.Login == (hostrpc.RegistryLogin{}) {
		creds.source = c.passwords.source(fmt.Sprintf("helper %q %q", h.Program, registry),
			func(ctx context.Context) (password, error) { return c.askHelper(ctx, h) })
	}
	return creds
}

func (c credentials) anonymous() bool { return c == credentials{} }

func (c credentials) Authorization() (*authn.AuthConfig, error) {
	return c.AuthorizationContext(context.Background())
}

func (c credentials) AuthorizationContext(ctx context.Context) (_ *authn.AuthConfig, err error) {
	login := c.given
	if c.source != nil {
		login, err = c.source.current(ctx)
	}
	return &authn.AuthConfig{Username: login.Username, Password: login.Password, IdentityToken: login.IdentityToken}, err
}

// password is a login that lasts for a limited time.
type password struct {
	login            hostrpc.RegistryLogin
	renewAt, expires time.Time
}

// passwordCache keeps passwords in memory, by what they were made from.
type passwordCache struct {
	now      func() time.Time
	renewals singleflight.Group

	mu    sync.Mutex
	byKey map[string]password
}

// passwordSource is one entry of a passwordCache, and the way to renew it.
type passwordSource struct {
	cache *passwordCache
	key   string
	ask   func(context.Context) (password, error)
}

func (c *passwordCache) source(key string, ask func(context.Context) (password, error)) *passwordSource {
	return &passwordSource{c, key, ask}
}

func (s *passwordSource) load() password {
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	return s.cache.byKey[s.key]
}

// store replaces the entry, and drops all that have expired. The zero password has.
func (s *passwordSource) store(p password) {
	s.cache.mu.Lock()
	defer s.cache.mu.Unlock()
	s.cache.byKey[s.key] = p
	now := s.cache.now()
	maps.DeleteFunc(s.cache.byKey, func(_ string, p password) bool { return !p.expires.After(now) })
}

// current returns the password, which it first renews if that is due. Callers share one renewal.
func (s *passwordSource) current(ctx context.Context) (hostrpc.RegistryLogin, error) {
	if p := s.load(); p.renewAt.After(s.cache.now()) {
		return p.login, nil
	}
	select {
	case result := <-s.cache.renewals.DoChan(s.key, func() (any, error) { return s.renew(context.WithoutCancel(ctx)) }):
		login, _ := result.Val.(hostrpc.RegistryLogin)
		return login, result.Err
	case <-ctx.Done():
		return hostrpc.RegistryLogin{}, context.Cause(ctx)
	}
}

func (s *passwordSource) renew(ctx context.Context) (hostrpc.RegistryLogin, error) {
	old := s.load()
	if old.renewAt.After(s.cache.now()) { // another caller has just renewed it
		return old.login, nil
	}
	ctx, cancel := context.WithTimeout(ctx, renewTimeout)
	defer cancel()
	p, err := s.ask(ctx)
	// An outage of the issuer is no reason to stop using what it issued. A refusal is.
	if pause := s.cache.now().Add(renewPause); err != nil && !errors.Is(err, ErrLogin) && old.expires.After(pause) {
		p, err = password{old.login, pause, old.expires}, nil
	}
	s.store(p)
	return p.login, err
}
