package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestEachEgressRuleAllowsAndDeniesAlsoAfterResumeAndFork(t *testing.T) {
	testsize.OnlyFull(t, "it starts thirty guests")
	d := harness.Shared(t)
	fill := strings.NewReplacer("WEB", testnet.WebIP, "OTHER", testnet.OtherWebIP, "NAME", testnet.WebName, "ALL", "0.0.0.0/0")
	named, byAddress := reach{dns: true}, reach{http: true, echo: true}
	for _, c := range []struct {
		options  string
		web, sub reach
	}{
		{`"allow_internet_access":true`, everyWay, everyWay},
		{`"allow_internet_access":false`, reach{}, reach{}},
		{`"network":{"denyOut":["WEB"]}`, named, everyWay},
		{`"network":{"denyOut":["203.0.113.0/24"]}`, everyWay, named},
		{`"network":{"denyOut":["198.51.100.0/24","OTHER"],"allowOut":["WEB"]}`, everyWay, named},
		{`"network":{"denyOut":["ALL"],"allowOut":["WEB"]}`, byAddress, reach{}},
		{`"network":{"denyOut":["ALL"],"allowOut":["203.0.113.0/24"]}`, reach{}, byAddress},
		{`"network":{"denyOut":["ALL"],"allowOut":["169.254.77.1"]}`, named, named},
		{`"network":{"denyOut":["ALL"],"allowOut":["NAME"]}`, httpOnly, reach{}},
		{`"network":{"denyOut":["ALL"],"allowOut":["*.NAME"]}`, reach{}, httpOnly},
	} {
		t.Run(c.options, func(t *testing.T) {
			var created e2bCreated
			callE2B(t, d, http.MethodPost, "/v2/sandboxes", `{"templateID":"`+servedTemplate(t, d).ID+`","timeout":3600,`+fill.Replace(c.options)+"}", &created)
			sb := created.attach(t, d)
			wantReach(t, sb, "after create", c.web, c.sub)

			callE2B(t, d, http.MethodPost, "/sandboxes/"+sb.ID+"/pause", "", nil)
			callE2B(t, d, http.MethodPost, "/v2/sandboxes/"+sb.ID+"/connect", "", nil)
			wantReach(t, sb, "after a resume", c.web, c.sub)

			var forks []struct{ Sandbox e2bCreated }
			callE2B(t, d, http.MethodPost, "/sandboxes/"+sb.ID+"/fork", "", &forks)
			wantReach(t, forks[0].Sandbox.attach(t, d), "in a fork", c.web, c.sub)
		})
	}
}
