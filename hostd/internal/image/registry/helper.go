package registry

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// helperPasswordLife is how long a helper's answer is used. Helpers do not say when it expires.
const helperPasswordLife = time.Minute

// everyTeam in a Helper grants it to all teams.
const everyTeam = "*"

// Helper is one entry of --registry-helper: an operator's grant that a team may pull from a registry
// with what one of Docker's credential helpers answers on this host.
type Helper struct{ Team, Registry, Program string }

// ParseHelper reads TEAM@REGISTRY=PROGRAM, and finds the program.
func ParseHelper(s string) (h Helper, err error) {
	grant, program, _ := strings.Cut(s, "=")
	team, registry, _ := strings.Cut(grant, "@")
	if team == "" || registry == "" || program == "" {
		return h, fmt.Errorf("%q is not TEAM@REGISTRY=PROGRAM, such as evals@us-docker.pkg.dev=docker-credential-gcr", s)
	}
	h.Team = team
	if h.Registry, err = imageref.ParseRegistry(registry); err == nil {
		h.Program, err = exec.LookPath(program)
	}
	return h, err
}

// WithHelpers sets the grants of a new client, and returns it.
func (c *Client) WithHelpers(helpers []Helper) *Client {
	c.helpers = helpers
	return c
}

// helperFor returns the first grant that applies.
func (c *Client) helperFor(team, registry string) (Helper, bool) {
	for _, h := range c.helpers {
		if h.Registry == registry && (h.Team == team || h.Team == everyTeam) {
			return h, true
		}
	}
	return Helper{}, false
}

// LoginFor returns what to give a client that has no helpers: the team's stored login, or else what
// its helper answers now.
func (c *Client) LoginFor(ctx context.Context, ref hostrpc.LoginRef, stored hostrpc.RegistryLogin) (hostrpc.RegistryLogin, error) {
	if creds := c.credentialsFor(ref.Registry, hostrpc.ImageSource{Team: ref.Team}); stored == (hostrpc.RegistryLogin{}) && creds.source != nil {
		return creds.source.current(ctx)
	}
	return stored, nil
}

// askHelper runs a helper. Its arguments and its input are the operator's alone, and only the host's log gets its errors.
func (c *Client) askHelper(ctx context.Context, h Helper) (password, error) {
	server := h.Registry
	if server == imageref.DockerHub {
		server = authn.DefaultAuthKey
	}
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, h.Program, "get")
	cmd.Stdin, cmd.Stderr, cmd.WaitDelay = strings.NewReader(server), &stderr, time.Second
	out, err := cmd.Output()
	var reply struct{ Username, Secret string }
	if err != nil {
		err = fmt.Errorf("%w: %.500s", err, out) // a helper that fails says why on its standard output
	} else if json.Unmarshal(out, &reply) != nil || reply.Username == "" || reply.Secret == "" {
		err = errors.New("its answer lacks a Username or a Secret")
	}
	if err != nil {
		c.logger.Warn("a credential helper failed", "program", h.Program, "registry", h.Registry, "error", err, "stderr", fmt.Sprintf("%.1000s", stderr.String()))
		return password{}, refuse(ErrUnavailable, "the host's credential helper for %s failed, and warren-hostd's log says why", h.Registry)
	}
	login := hostrpc.RegistryLogin{Username: reply.Username, Password: reply.Secret}
	if reply.Username == "<token>" {
		login.Password, login.IdentityToken = "", reply.Secret
	}
	expires := c.passwords.now().Add(helperPasswordLife)
	return password{login, expires, expires}, nil
}
