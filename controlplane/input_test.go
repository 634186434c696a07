package controlplane_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/testsize"
)

// refuses checks that a call, written as "METHOD PATH BODY", gets 400 with the text.
func (c *cluster) refuses(call, text string) {
	c.t.Helper()
	method, rest, _ := strings.Cut(call, " ")
	path, body, _ := strings.Cut(rest, " ")
	if res := c.send(method, path, body); res.status != http.StatusBadRequest || !strings.Contains(res.body, text) {
		c.t.Errorf("%s: got %d %.200s, want 400 with %q", call, res.status, res.body, text)
	}
}

func TestEveryRouteRefusesAQueryThatItDoesNotKnow(t *testing.T) {
	c, kinds := startCluster(t), regexp.MustCompile(`<\w+>`)
	for _, rc := range routeCases {
		if rc.scope == public || strings.Contains(rc.call, "/templates/uploads/") {
			continue
		}
		call := strings.Fields(kinds.ReplaceAllString(strings.ReplaceAll(rc.call, "<reserved>", "x/builds/x"), "x"))
		path, _, _ := strings.Cut(call[1], "?")
		c.refuses(call[0]+" "+path+"?dry_run=true", "dry_run")
		c.refuses(call[0]+" "+path+"?a=%zz", "malformed")
	}
	if res := c.send(http.MethodGet, "/volumecontent/x/file?pth=a", ""); !strings.Contains(res.body, `"code":"400"`) {
		t.Errorf("a volume's error is %s, and its code must be a string", res.body)
	}
}

func TestAFilterWorksOrIsRefused(t *testing.T) {
	c := startCluster(t)
	var all []string
	for _, metadata := range []map[string]string{{"job": "alive", "a b": "5%;x"}, {"job": "other"}} {
		all = append(all, must(c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Metadata: metadata})).ID)
	}
	c.pause(all[1])
	for path, want := range map[string][]string{
		"/warren/v1/sandboxes?metadata=job%3Dalive":                        all[:1],
		"/warren/v1/sandboxes?metadata=job%3Dalive%26a%2Bb%3D5%2525%253Bx": all[:1],
		"/warren/v1/sandboxes?metadata=job%3Dother&state=running":          nil,
		"/warren/v1/sandboxes?next_token=":                                 all,
		// These are as E2B's SDKs send them.
		"/v2/sandboxes?metadata=a%252520b%3D5%252525%25253Bx&limit=100": all[:1],
		"/v2/sandboxes?metadata=&nextToken=":                            all,
		"/v2/sandboxes?state=running,paused&order=asc":                  all,
		"/v2/sandboxes?state=running&state=paused":                      all,
		"/v2/sandboxes?state=paused&template=default%2Fbase%3Adefault":  all[1:],
		"/v2/sandboxes?startedAfter=2999-01-01T00%3A00%3A00%2B01%3A00":  nil,
		"/sandboxes?metadata=job%3Dalive":                               all[:1],
		"/templates?teamID=default":                                     nil,
	} {
		body := c.want(http.StatusOK, http.MethodGet, path, "").body
		if got := slices.DeleteFunc(slices.Clone(all), func(id string) bool { return !strings.Contains(body, id) }); !slices.Equal(got, want) {
			t.Errorf("%s lists %v, want %v", path, got, want)
		}
	}
	for path, text := range map[string]string{
		"/warren/v1/sandboxes?stat=paused":                 "state",
		"/warren/v1/sandboxes?state=%zz":                   "malformed",
		"/warren/v1/sandboxes?state=":                      "state is empty",
		"/warren/v1/sandboxes?state=,":                     "state",
		"/warren/v1/sandboxes?template=":                   "template is empty",
		"/warren/v1/sandboxes?template=base&template=web":  "more than once",
		"/warren/v1/sandboxes?metadata=":                   "metadata is empty",
		"/warren/v1/sandboxes?metadata=job":                "KEY=VALUE",
		"/warren/v1/sandboxes?metadata=a%3D1%26a%3D2":      "twice",
		`/warren/v1/sandboxes {"state":"paused"}`:          "body",
		"/warren/v1/snapshots?sandbox_id=":                 "sandbox_id is empty",
		"/warren/v1/snapshots?sandboxID=x":                 "sandbox_id",
		"/warren/v1/keys?team=":                            "team is empty",
		"/v2/sandboxes?metadata=n=5;x":                     "malformed",
		"/v2/sandboxes?metadata=%26":                       "KEY=VALUE",
		"/v2/sandboxes?metadata=a%3D1%26%252561%3D2":       "twice",
		"/v2/sandboxes?metadata=&metadata=job%3Dalive":     "more than once",
		"/v2/sandboxes?metadata=job%3Dalive&a=b":           `\"a\"`,
		"/sandboxes?state=paused":                          "metadata",
		"/snapshots?sandboxID=":                            "sandboxID is empty",
		"/templates?teamID=other":                          "teamID",
		"/templates/base/builds/x/status?level=everything": "level",
	} {
		c.refuses("GET "+path, text)
	}

	built := c.build(client.TemplateSpec{Name: "web", Run: []string{"one"}})
	for query, want := range map[string]bool{"logsOffset=0&limit=100": true, "level=info": true, "level=error": false, "limit=0": false} {
		var status struct{ LogEntries []any }
		c.want(http.StatusOK, http.MethodGet, "/templates/web/builds/"+built.Build.ID+"/status?"+query, "").into(&status)
		if got := len(status.LogEntries) > 0; got != want {
			t.Errorf("%s gives the log %v", query, status.LogEntries)
		}
	}
}

func TestNullsAreNotTakenForSomethingElse(t *testing.T) {
	c := startCluster(t)
	for call, text := range map[string]string{
		`POST /warren/v1/templates {"name":"a","run":["true",null]}`:                                 "run[1] cannot be null",
		`POST /warren/v1/templates {"name":"a","RUN":[null]}`:                                        "RUN[0] cannot be null",
		`POST /warren/v1/templates {"name":"a","drives":[null]}`:                                     "drives[0] cannot be null",
		`POST /warren/v1/builds {"spec":{"name":"a","env":{"A":null}}}`:                              "spec.env.A cannot be null",
		`POST /warren/v1/sandboxes {"metadata":{"job":null}}`:                                        "metadata.job cannot be null",
		`POST /v2/sandboxes {"envVars":{"A":null}}`:                                                  "envVars.A cannot be null",
		`POST /v2/templates/a/builds/b {"fromImage":"a","steps":[{"type":"ENV","args":["A",null]}]}`: "steps[0].args[1] cannot be null",
		`POST /v2/sandboxes {"templateID":""}`:                                                       "templateID is empty",
		`POST /v3/templates {"name":"a","teamID":"other"}`:                                           "teamID",
	} {
		c.refuses(call, text)
	}
	// A null field is an absent one.
	c.want(http.StatusCreated, http.MethodPost, "/warren/v1/sandboxes", `{"env":null,"timeout_seconds":null}`)
}

func TestAllowingWithoutDenyingIsRefused(t *testing.T) {
	c := startCluster(t)
	network := "/sandboxes/" + c.create("base").ID + "/network"
	pool := `{"name":"a","template_id":"` + must(c.Template(c.ctx, "base")).ID + `"`
	c.refuses(`POST /v2/sandboxes {"network":{"allowOut":["203.0.113.11"]}}`, "denyOut")
	c.refuses("PUT "+network+` {"allowOut":["203.0.113.0/24"],"denyOut":[]}`, "denyOut")
	c.refuses("POST /warren/v1/pools "+pool+`,"allow_out":["203.0.113.11"]}`, "deny_out")
	c.send(http.MethodPost, "/warren/v1/pools", pool+"}")
	c.refuses("PUT /warren/v1/pools/a "+pool+`,"allow_out":["203.0.113.11"]}`, "deny_out")
	c.want(http.StatusNoContent, http.MethodPut, network, `{"allowOut":["203.0.113.11"],"allow_internet_access":false}`)
	c.want(http.StatusNoContent, http.MethodPut, network, `{"allowOut":["0.0.0.0/0"]}`)
}

func TestOnlyAStreamMaySendItsBodySlowly(t *testing.T) {
	testsize.OnlyFull(t, "it waits for 30 s")
	n := startNodes(t, 2)
	var wg sync.WaitGroup
	for _, m := range n.all {
		wg.Go(func() { checkSlowBodies(t, n.via(m)) })
	}
	wg.Wait()
}

func checkSlowBodies(t *testing.T, c *cluster) {
	sb := c.create("base")
	// begin sends the first of a body's two bytes.
	begin := func(request, headers string) net.Conn {
		conn := must(new(net.Dialer).DialContext(c.ctx, "tcp", strings.TrimPrefix(c.endpoint, "http://")))
		t.Cleanup(func() { _ = conn.Close() })
		check(t, conn.SetDeadline(time.Now().Add(2*time.Minute)))
		must(fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n%s\r\n{", request, headers))
		return conn
	}
	key, guest := "X-API-Key: "+c.key+"\r\n", "E2b-Sandbox-Id: "+sb.ID+"\r\nE2b-Sandbox-Port: 49983\r\n"
	streams := []net.Conn{begin("PUT /", guest+"X-Access-Token: "+sb.AccessToken+"\r\n"), begin("PUT /warren/v1/uploads/a", key)}
	var wg sync.WaitGroup
	for request, headers := range map[string]string{
		"POST /sandboxes": "", "POST /nowhere": "", "GET /health": "", "PUT /volumecontent/x/file": "", "PUT /templates/uploads/a": "",
		"PUT /": guest, "POST /v2/sandboxes": key, "DELETE /sandboxes/x": key,
	} {
		conn := begin(request, headers)
		wg.Go(func() {
			if _, err := io.ReadAll(conn); err != nil {
				t.Errorf("%s was not let go: %v", request, err)
			}
		})
	}
	wg.Wait()
	for _, conn := range streams {
		must(io.WriteString(conn, "}"))
		res := must(http.ReadResponse(bufio.NewReader(conn), nil))
		if _ = res.Body.Close(); res.StatusCode/100 != 2 {
			t.Errorf("a stream got %s", res.Status)
		}
	}
	c.wantGuest(sb, "{}", "{}")
}

func TestACopyOfTerraformsStateSaysWhyItIsMissing(t *testing.T) {
	c := startCluster(t)
	c.want(http.StatusNoContent, http.MethodPut, "/warren/v1/uploads/files", "x")
	for _, source := range []string{"terraform.tfstate", "infra/*.tfstate", "./.terraform/providers"} {
		spec := client.TemplateSpec{Name: "web", Context: "files", Dockerfile: "FROM template:base\nCOPY a " + source + " /app/"}
		b := c.await(must(c.StartBuild(c.ctx, client.BuildRequest{Spec: spec})))
		if !strings.Contains(b.Failure, "line 2") || !strings.Contains(b.Failure, "always left out") {
			t.Errorf("the copy of %s is %s: %s", source, b.Status, b.Failure)
		}
	}
}
