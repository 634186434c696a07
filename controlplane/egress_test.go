package controlplane_test

import (
	"net/http"
	"reflect"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func (c *cluster) wantEgress(when string, sb client.Sandbox, want hostrpc.Egress) {
	c.t.Helper()
	if got := c.guest(sb).Egress; !reflect.DeepEqual(got, want) {
		c.t.Errorf("%s: the VM has %+v within %+v, want %+v within %+v", when, got, got.Within, want, want.Within)
	}
}

func TestDomainsAndResolversReachTheHost(t *testing.T) {
	c := startCluster(t)
	s := c.e2bCreate(`{"network":{"allowOut":["*.example.com"],"denyOut":["0.0.0.0/0"],"dnsServers":["192.0.2.53"],"httpsPorts":[8443]}}`)
	all := []string{"0.0.0.0/0"}
	c.wantEgress("after create", s.sandbox(), hostrpc.Egress{Allow: []string{"*.example.com", "192.0.2.53"}, Deny: all})
	if res := c.want(http.StatusOK, http.MethodGet, s.path(""), ""); !strings.Contains(res.body, `"dnsServers":["192.0.2.53"],"httpsPorts":[8443]`) {
		t.Error(res.body)
	}
	c.want(http.StatusNoContent, http.MethodPut, s.path("/network"), `{"allow_internet_access":false,"dnsServers":["192.0.2.53"]}`)
	c.wantEgress("without a domain", s.sandbox(), hostrpc.Egress{Deny: all})
	for _, entry := range []string{"*", "a.*.com", "192.0.2", "https://example.com", "example.com:443", "é.com", "::1", ""} {
		c.want(http.StatusBadRequest, http.MethodPut, s.path("/network"), `{"denyOut":["0.0.0.0/0"],"allowOut":["`+entry+`"]}`)
	}
	c.want(http.StatusBadRequest, http.MethodPut, s.path("/network"), `{"denyOut":["example.com"]}`)
}

func TestAPoolsRulesBindAllThatComesFromItsTemplate(t *testing.T) {
	c := startCluster(t)
	early, outsider := c.create("base"), c.create(c.build(client.TemplateSpec{Name: "other"}).ID)
	spec := client.PoolSpec{
		Name: "web", TemplateID: must(c.Template(c.ctx, "base")).ID, Warm: 1,
		AllowOut: []string{"example.com"}, DenyOut: []string{"0.0.0.0/0"},
	}
	pool := must(c.CreatePool(c.ctx, spec))
	if !reflect.DeepEqual(pool.Spec, spec) {
		t.Errorf("the pool reads back as %+v", pool.Spec)
	}
	limit := &hostrpc.Egress{Allow: spec.AllowOut, Deny: spec.DenyOut}
	c.wantEgress("one that ran before", early, hostrpc.Egress{Within: limit})
	c.wantEgress("another template's", outsider, hostrpc.Egress{})

	c.awaitWarm(1)
	s := c.e2bCreate(`{}`)
	c.wantEgress("a warm one", s.sandbox(), hostrpc.Egress{Within: limit})
	c.want(http.StatusNoContent, http.MethodPut, s.path("/network"), `{"allowOut":["0.0.0.0/0"]}`)
	loose := hostrpc.Egress{Allow: []string{"0.0.0.0/0"}, Within: limit}
	c.wantEgress("after its caller's change", s.sandbox(), loose)
	var forks []struct{ Sandbox e2bSandbox }
	c.want(http.StatusCreated, http.MethodPost, s.path("/fork"), `{}`).into(&forks)
	c.wantEgress("a fork", forks[0].Sandbox.sandbox(), loose)
	child := c.create(c.snapshot(s.SandboxID, "").ID)
	c.wantEgress("a snapshot's child", child, hostrpc.Egress{Within: limit})

	c.pause(s.SandboxID)
	spec.AllowOut, limit.Allow = nil, nil
	must(c.UpdatePool(c.ctx, pool.ID, spec))
	c.wantEgress("after the pool's change", child, hostrpc.Egress{Within: limit})
	c.wantEgress("resumed after the pool's change", c.get(c.resume(s.SandboxID).ID), loose)

	check(t, c.DeletePool(c.ctx, pool.ID))
	c.wantEgress("without the pool", child, hostrpc.Egress{Within: limit})
}

func TestASandboxThatStartsDuringAPoolsChangeGetsTheNewRules(t *testing.T) {
	c := startCluster(t)
	reached, release := c.holdReply(string(hostrpc.Start))
	created := async(func() error { return errOf(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: "base"})) })
	<-reached
	deny := []string{"192.0.2.0/24"}
	must(c.CreatePool(c.ctx, client.PoolSpec{Name: "p", TemplateID: must(c.Template(c.ctx, "base")).ID, DenyOut: deny}))
	release()
	check(t, created())
	c.wantEgress("once created", c.get(c.list()[0].ID), hostrpc.Egress{Within: &hostrpc.Egress{Deny: deny}})
}
