package controlplane_test

import (
	"net/http"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

// An encoding that dropped an empty map would leave the name's TLS unopened, and tell nobody.
func TestAnEmptyRuleHasTheHostOpenItsName(t *testing.T) {
	c := startCluster(t)
	wantOpened := func(when string, sb client.Sandbox, name string) {
		t.Helper()
		if f := c.guest(sb).Egress.Forwarding; !f.Opens(name) || len(f.Authority) == 0 {
			t.Errorf("%s: the host does not open %s: %+v", when, name, f)
		}
	}
	const mirror = "mirror.example.com"
	s := c.e2bCreate(`{"network":{"denyOut":["0.0.0.0/0"],"allowOut":["mirror.example.com"],"rules":{"mirror.example.com":[]}}}`)
	wantOpened("after a create", s.sandbox(), mirror)
	c.pause(s.SandboxID)
	resumed := c.get(c.resume(s.SandboxID).ID)
	wantOpened("after a resume", resumed, mirror)
	var forks []struct{ Sandbox e2bSandbox }
	c.want(http.StatusCreated, http.MethodPost, s.path("/fork"), `{}`).into(&forks)
	wantOpened("in a fork", forks[0].Sandbox.sandbox(), mirror)

	must(c.CreatePool(c.ctx, client.PoolSpec{
		Name: "checked", TemplateID: must(c.Template(c.ctx, "base")).ID, Headers: map[string]map[string]string{"*.example.org": {}},
	}))
	wantOpened("under a pool's rule", resumed, "cdn.example.org")
}
