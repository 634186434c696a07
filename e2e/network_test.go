package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testnet"
)

// probe tries each host/port from inside a sandbox, and returns those that took a connection.
func probe(t *testing.T, sb *harness.Sandbox, targets ...string) string {
	t.Helper()
	const script = `for target; do if { exec 3<>/dev/tcp/$target; } 2>/dev/null; then echo $target; fi; done`
	return sb.Run(t, envd.Command{Cmd: "/bin/bash", Args: append([]string{"-c", script, "probe"}, targets...)}).OK(t)
}

// vethAddresses returns the host's end of each sandbox's link. The other end is the next address.
func vethAddresses(t *testing.T) []netip.Addr {
	links, err := net.Interfaces()
	must(t, err)
	var found []netip.Addr
	for _, link := range links {
		if addrs, err := link.Addrs(); err == nil && strings.HasPrefix(link.Name, "warren-") && len(addrs) > 0 {
			found = append(found, netip.MustParsePrefix(addrs[0].String()).Addr())
		}
	}
	return found
}

func TestGuestReachesTheInternetAndNothingElse(t *testing.T) {
	d := harness.Shared(t)
	sb, neighbour := createServed(t, d), createServed(t, d)
	wantEqual(t, "the internet, by name", sb.Sh(t, "curl -sS http://"+testnet.WebName), testnet.Greeting)

	service, err := net.Listen("tcp4", ":0")
	must(t, err)
	defer service.Close()
	port := service.Addr().(*net.TCPAddr).Port

	// What the guest must not reach does answer the host.
	closed := []string{fmt.Sprint(testnet.HostIP, "/", port)}
	for _, ip := range testnet.PrivateIPs {
		closed = append(closed, ip+"/80")
	}
	for _, target := range closed {
		conn, err := net.Dial("tcp", strings.Replace(target, "/", ":", 1))
		must(t, err)
		must(t, conn.Close())
	}
	serverIdentity(t, neighbour)
	veths := vethAddresses(t)
	if len(veths) < 2 {
		t.Fatalf("two sandboxes run, and the veths are %v", veths)
	}
	for _, outer := range veths {
		closed = append(closed, fmt.Sprint(outer, "/", port), fmt.Sprint(outer.Next(), "/", servedPort), fmt.Sprint(outer.Next(), "/", client.AgentPort))
	}
	gateway := sb.Sh(t, `while read key value; do [ "$key" != nameserver ] || echo $value; done < /etc/resolv.conf`)
	closed = append(closed, fmt.Sprint(gateway, "/", port), fmt.Sprint(gateway, "/", d.Endpoint[strings.LastIndex(d.Endpoint, ":")+1:]))

	open := testnet.OtherWebIP + "/80"
	wantEqual(t, "the reachable addresses", probe(t, sb, append(closed, open)...), open)
}

func TestEgressRulesHoldInWarmAndResumedSandboxes(t *testing.T) {
	d := harness.Shared(t)
	pool := d.Pool(t, client.PoolSpec{Name: "egress", TemplateID: servedTemplate(t, d).ID, Warm: 1})
	web, byName, other := testnet.WebIP+"/80", testnet.WebName+"/80", testnet.OtherWebIP+"/80"
	for options, want := range map[string]string{
		`"allow_internet_access":false`:                                               "",
		`"network":{"denyOut":["` + testnet.OtherWebIP + `"]}`:                        web + "\n" + byName,
		`"network":{"denyOut":["0.0.0.0/0"],"allowOut":["` + testnet.WebIP + `/32"]}`: web,
	} {
		d.AwaitPool(t, pool.ID, client.PoolStatus{Ready: 1})
		status, body := callAPI(t, d, http.MethodPost, "/v2/sandboxes", `{"templateID":"served","timeout":3600,`+options+"}")
		var created struct{ SandboxID, EnvdAccessToken string }
		if err := json.Unmarshal([]byte(body), &created); err != nil || status != http.StatusCreated {
			t.Fatalf("create with %s: %d %s", options, status, body)
		}
		sb := d.Attach(t, client.Sandbox{ID: created.SandboxID, AccessToken: created.EnvdAccessToken})
		wantEqual(t, options, probe(t, sb, web, byName, other), want)

		_, err := d.Client.Pause(harness.Context(t), sb.ID, client.PauseRequest{})
		must(t, err)
		_, err = d.Client.Resume(harness.Context(t), sb.ID, client.ResumeRequest{})
		must(t, err)
		wantEqual(t, options+" after a resume", probe(t, sb, web, byName, other), want)
		sb.Delete(t)
	}
}
