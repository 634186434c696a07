package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
)

// e2bCreated is the reply of E2B's create and fork.
type e2bCreated struct{ SandboxID, EnvdAccessToken, TrafficAccessToken string }

func (c e2bCreated) attach(t *testing.T, d *harness.Dev) *harness.Sandbox {
	return d.Attach(t, client.Sandbox{ID: c.SandboxID, AccessToken: c.EnvdAccessToken})
}

// callE2B expects success, and decodes the reply unless into is nil.
func callE2B(t *testing.T, d *harness.Dev, method, path, body string, into any) {
	t.Helper()
	status, reply := callAPI(t, d, method, path, body)
	if status >= http.StatusMultipleChoices {
		t.Fatalf("%s %s %s: %d %s", method, path, body, status, reply)
	}
	if into != nil {
		must(t, json.Unmarshal([]byte(reply), into))
	}
}

func createWithNetwork(t *testing.T, d *harness.Dev, network string) (sb *harness.Sandbox, trafficToken string) {
	t.Helper()
	var created e2bCreated
	callE2B(t, d, http.MethodPost, "/v2/sandboxes", fmt.Sprintf(`{"templateID":%q,"timeout":3600,"network":%s}`, servedTemplate(t, d).ID, network), &created)
	return created.attach(t, d), created.TrafficAccessToken
}

// reach says whether a site's name resolves, whether it answers HTTP for that name, and whether its address answers over TCP and UDP.
type reach struct{ dns, http, echo bool }

var everyWay, httpOnly = reach{dns: true, http: true, echo: true}, reach{dns: true, http: true}

// wantSites is wantReach for rules on domains, under which a site is open by its name or closed.
func wantSites(t *testing.T, sb *harness.Sandbox, when string, web, sub bool) {
	t.Helper()
	wantReach(t, sb, when, reach{dns: web, http: web}, reach{dns: sub, http: sub})
}

// wantReach tries two names and then their addresses, and compares what answers over DNS, HTTP, TCP and UDP.
func wantReach(t *testing.T, sb *harness.Sandbox, when string, web, sub reach) {
	t.Helper()
	script := `try() {
		if getent ahostsv4 $1 >/dev/null; then echo dns $1; fi
		if { exec 3<>/dev/tcp/$2/80 && printf 'GET / HTTP/1.0\r\nHost: %s\r\n\r\n' $1 | cat >&3 && read -u 3 -N 1; } 2>/dev/null; then echo http $1; fi
		for transport in tcp udp; do
			if { exec 3<>/dev/$transport/$2/7 && echo >&3 && read -u 3 -N 1; } 2>/dev/null; then echo $transport $2; fi
		done
	}`
	var want []string
	for _, site := range []struct {
		name, ip string
		reach
	}{{testnet.WebName, testnet.WebIP, web}, {"a." + testnet.WebName, testnet.OtherWebIP, sub}} {
		script += fmt.Sprintf("\ntry %s %s", site.name, site.ip)
		if site.dns {
			want = append(want, "dns "+site.name)
		}
		if site.http {
			want = append(want, "http "+site.name)
		}
		if site.echo {
			want = append(want, "tcp "+site.ip, "udp "+site.ip)
		}
	}
	cmd := harness.Script("", script)
	cmd.Cmd = "/bin/bash"
	wantEqual(t, when, sb.Run(t, cmd).OK(t), strings.Join(want, "\n"))
}

func TestDomainRulesHoldThroughResumeForkAndARestartOfHostd(t *testing.T) {
	d := harness.Shared(t)
	only := func(entry string) string { return `{"denyOut":["0.0.0.0/0"],"allowOut":["` + entry + `"]}` }
	sb, _ := createWithNetwork(t, d, only(testnet.WebName))
	wantSites(t, sb, "after create", true, false)
	callE2B(t, d, http.MethodPut, "/sandboxes/"+sb.ID+"/network", only("*."+testnet.WebName), nil)
	wantSites(t, sb, "after a change", false, true)

	d.Kill(t, harness.Hostd)
	wantSites(t, sb, "after a restart of hostd", false, true)

	callE2B(t, d, http.MethodPost, "/sandboxes/"+sb.ID+"/pause", "", nil)
	callE2B(t, d, http.MethodPost, "/v2/sandboxes/"+sb.ID+"/connect", "", nil)
	wantSites(t, sb, "after a resume", false, true)
	var forks []struct{ Sandbox e2bCreated }
	callE2B(t, d, http.MethodPost, "/sandboxes/"+sb.ID+"/fork", "", &forks)
	wantSites(t, forks[0].Sandbox.attach(t, d), "in a fork", false, true)

	pool, err := d.Client.CreatePool(harness.Context(t), client.PoolSpec{
		Name: "limited", TemplateID: servedTemplate(t, d).ID, DenyOut: []string{"0.0.0.0/0"}, AllowOut: []string{testnet.WebName},
	})
	must(t, err)
	defer func() { must(t, d.Client.DeletePool(harness.Context(t), pool.ID)) }()
	wantSites(t, sb, "within a pool's rules", false, false)
	callE2B(t, d, http.MethodPut, "/sandboxes/"+sb.ID+"/network", `{"allowOut":["0.0.0.0/0"]}`, nil)
	wantSites(t, sb, "with everything allowed, within a pool's rules", true, false)
}
