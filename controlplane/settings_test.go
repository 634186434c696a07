package controlplane_test

import (
	"errors"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func TestWarrensAPISetsAndShowsEgress(t *testing.T) {
	c := startCluster(t)
	all := []string{"0.0.0.0/0"}
	rules := client.Egress{AllowOut: []string{"*.example.com"}, DenyOut: all, DNSServers: []string{"192.0.2.53"}}
	onHost := hostrpc.Egress{Allow: []string{"*.example.com", "192.0.2.53"}, Deny: all}
	shows := func(when string, sb client.Sandbox, want client.Egress) {
		t.Helper()
		if !reflect.DeepEqual(sb.Egress, want) {
			t.Errorf("%s: the sandbox shows %+v, want %+v", when, sb.Egress, want)
		}
	}
	sb := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Egress: rules}))
	c.wantEgress("after create", sb, onHost)
	shows("after create", sb, rules)
	shows("in a listing", c.list()[0], rules)
	c.wantEgress("a fork", *must(c.Fork(c.ctx, sb.ID, client.ForkRequest{}))[0].Sandbox, onHost)

	shows("without rules", must(c.SetEgress(c.ctx, sb.ID, client.Egress{})), client.Egress{})
	c.wantEgress("without rules", sb, hostrpc.Egress{})

	c.pause(sb.ID)
	offline := client.Egress{NoInternet: true}
	shows("while paused", must(c.SetEgress(c.ctx, sb.ID, offline)), offline)
	c.wantEgress("after a resume", c.resume(sb.ID), hostrpc.Egress{Deny: all})
	if res := c.want(http.StatusOK, http.MethodGet, "/sandboxes/"+sb.ID, ""); !strings.Contains(res.body, `"allowInternetAccess":false`) {
		t.Errorf("E2B's API shows %s", res.body)
	}

	for cause, bad := range map[string]client.Egress{
		`allow_out: "*" is not`:          {AllowOut: []string{"*"}, DenyOut: all},
		`deny_out: "example.com" is not`: {DenyOut: []string{"example.com"}},
		`dns_servers: "::1" is not`:      {DNSServers: []string{"::1"}},
		"every other domain":             {AllowOut: []string{"example.com"}},
		"restricts nothing":              {AllowOut: []string{"192.0.2.1"}},
		"deny_out has 257 entries":       {DenyOut: slices.Repeat(all, 257)},
	} {
		for _, err := range []error{errOf(c.SetEgress(c.ctx, sb.ID, bad)), errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Egress: bad}))} {
			if !errors.Is(err, client.ErrInvalid) || !strings.Contains(err.Error(), cause) {
				t.Errorf("got %v, want a refusal with %q", err, cause)
			}
		}
	}
	shows("after refusals", c.get(sb.ID), offline)
}

func TestAWarmClaimUpdatesItsVMOnlyIfTheHostsSettingsDiffer(t *testing.T) {
	c := startCluster(t)
	c.pool(client.PoolSpec{Warm: 1})
	for _, claim := range []struct {
		body    string
		updates int
		want    hostrpc.Egress
	}{
		{`{"template":"web","env":{},"egress":{"deny_out":[]},"metadata":{"a":"b"},"private_traffic":true}`, 0, hostrpc.Egress{}},
		{`{"template":"web","egress":{"no_internet":true}}`, 1, hostrpc.Egress{Deny: []string{"0.0.0.0/0"}}},
	} {
		c.awaitWarm(1)
		var sb client.Sandbox
		c.want(http.StatusCreated, http.MethodPost, "/warren/v1/sandboxes", claim.body).into(&sb)
		c.wantEgress(claim.body, sb, claim.want)
		if got := c.host.Calls(string(hostrpc.Update)); got != claim.updates {
			t.Errorf("%s: the host has had %d updates, want %d", claim.body, got, claim.updates)
		}
	}
}

func TestPrivateTrafficNeedsTheSandboxsOwnToken(t *testing.T) {
	c := startCluster(t)
	sb := must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{PrivateTraffic: true}))
	if listed := c.list()[0]; !listed.PrivateTraffic || listed.TrafficToken != "" {
		t.Errorf("a listing shows %+v", listed)
	}
	child := *must(c.Fork(c.ctx, sb.ID, client.ForkRequest{}))[0].Sandbox
	c.pause(sb.ID)
	for _, call := range []struct {
		what   string
		sb     client.Sandbox
		status int
	}{
		{"with the token of the create, after a resume", client.Sandbox{ID: c.resume(sb.ID).ID, TrafficToken: sb.TrafficToken}, http.StatusOK},
		{"as it is read", c.get(sb.ID), http.StatusOK},
		{"without a token", client.Sandbox{ID: sb.ID}, http.StatusForbidden},
		{"a fork", child, http.StatusOK},
		{"a fork with its parent's token", client.Sandbox{ID: child.ID, TrafficToken: sb.TrafficToken}, http.StatusForbidden},
		{"a public sandbox", client.Sandbox{ID: c.create("base").ID}, http.StatusOK},
	} {
		var pairs []string
		_, header := c.Gateway(call.sb, 8080)
		for name := range header {
			pairs = append(pairs, name, header.Get(name))
		}
		if res := c.send(http.MethodGet, "/", "", pairs...); res.status != call.status {
			t.Errorf("%s: got %d %s, want %d", call.what, res.status, res.body, call.status)
		}
	}
}
