package images

import (
	"context"
	"errors"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/moby/moby/api/types/registry"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

const loginTimeout = 30 * time.Second

// serveLogin tries a login at its registry, from this machine. The client stores it, and sends it with each pull.
func serveLogin(r *engine.Request) error {
	var login registry.AuthConfig
	if err := r.Decode(&login); err != nil {
		return err
	}
	if login.Password == "" && login.IdentityToken == "" {
		return engine.Invalid("a login needs a password or an identity token")
	}
	host, err := registryOf(login.ServerAddress)
	if err != nil {
		return engine.Invalid("%v", err)
	}
	ctx, cancel := context.WithTimeout(r.Context(), loginTimeout)
	defer cancel()
	err = tryLogin(ctx, host, login)
	if reply, ok := errors.AsType[*transport.Error](err); ok && (reply.StatusCode == http.StatusUnauthorized || reply.StatusCode == http.StatusForbidden) {
		return engine.Errorf(http.StatusUnauthorized, "unauthorized: %s does not accept the login of %.100q", host, login.Username)
	} else if err != nil {
		return engine.Errorf(http.StatusInternalServerError,
			"try the login at %s: %.500v. If only the cluster reaches that registry, use `warren registry login`.", host, err)
	}
	return r.JSON(http.StatusOK, registry.AuthResponse{Status: "Login Succeeded"})
}

// registryOf reads a registry's address as Docker's config file has it: a host, a URL, or nothing for Docker Hub.
func registryOf(address string) (string, error) {
	if address == "" {
		return imageref.DockerHub, nil
	}
	host, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://"), "/")
	return imageref.ParseRegistry(host)
}

func tryLogin(ctx context.Context, host string, login registry.AuthConfig) error {
	server, err := name.NewRegistry(host)
	if err != nil {
		return err
	}
	auth := authn.FromConfig(authn.AuthConfig{Username: login.Username, Password: login.Password, IdentityToken: login.IdentityToken})
	authorized, err := transport.NewWithContext(ctx, server, auth, tlsOrLoopback{}, nil)
	if err != nil {
		return err
	}
	// The library replaces the scheme with the one that the registry answered on.
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+server.RegistryStr()+"/v2/", nil)
	if err != nil {
		return err
	}
	res, err := (&http.Client{Transport: authorized}).Do(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	return transport.CheckError(res, http.StatusOK)
}

// tlsOrLoopback keeps a password off the network. The library would use plain HTTP for any private address.
type tlsOrLoopback struct{}

func (tlsOrLoopback) RoundTrip(req *http.Request) (*http.Response, error) {
	if !safeForPasswords(req.URL.Scheme, req.URL.Hostname()) {
		return nil, errors.New("it needs HTTPS, since it is not on loopback")
	}
	return http.DefaultTransport.RoundTrip(req)
}

func safeForPasswords(scheme, host string) bool {
	ip, _ := netip.ParseAddr(host) // a name gives no address
	return scheme == "https" || host == "localhost" || ip.IsLoopback()
}
