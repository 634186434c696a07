package docker_test

import (
	"bytes"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/warren-vm/warren/cli/docker"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
)

var variable = regexp.MustCompile(`\{[^}]*\}`)

// plain spells a route without its variables' names and patterns. A path that takes all below it ends in "/*".
func plain(method, path string) string {
	if before, _, ok := strings.Cut(path, "{rest"); ok {
		return "ANY " + before + "/*"
	}
	return method + " " + variable.ReplaceAllString(path, "{}")
}

// routes says of each of the router's routes whether it is served.
func routes(t *testing.T) map[string]bool {
	s := ensure.Value(docker.New(docker.Config{Cluster: client.Config{Endpoint: "http://127.0.0.1:1", APIKey: "e2b_00"}, Logger: slog.New(slog.DiscardHandler)}))
	defer s.Close()
	served := map[string]bool{}
	for _, r := range s.Routes() {
		route := plain(r.Method, r.Path)
		if _, repeated := served[route]; repeated && !strings.HasPrefix(route, "ANY") {
			t.Errorf("the router has %s twice", route)
		}
		served[route] = served[route] || r.Serve != nil
	}
	return served
}

func TestTheManualListsEveryRouteAsItIsServed(t *testing.T) {
	page, unlisted := string(ensure.Value(os.ReadFile("../../docs/using/docker.md"))), routes(t)
	for _, row := range regexp.MustCompile(`(?m)^\| (.*?) \| (same|differs|refused) \|(.*)\|$`).FindAllStringSubmatch(page, -1) {
		if row[2] != "same" && strings.TrimSpace(row[3]) == "" {
			t.Errorf("%s needs a note", row[1])
		}
		for _, m := range regexp.MustCompile("`(?:([A-Z]+) )?(/[^`]*)`").FindAllStringSubmatch(row[1], -1) {
			route := plain(m[1], m[2])
			if m[1] == "" {
				route = "ANY " + m[2]
			}
			if served, ok := unlisted[route]; !ok {
				t.Errorf("the manual has %s twice, or the router lacks it", route)
			} else if served == (row[2] == "refused") {
				t.Errorf("the manual says %q of %s, but served is %v", row[2], route, served)
			}
			delete(unlisted, route)
		}
	}
	for route := range unlisted {
		t.Errorf("the manual lacks %s", route)
	}
}

func TestEveryOperationOfTheEngineAPIHasARoute(t *testing.T) {
	dir := ensure.Value(exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/moby/moby/api").Output())
	description := ensure.Value(os.ReadFile(filepath.Join(string(bytes.TrimSpace(dir)), "swagger.yaml")))
	all, path, operations := routes(t), "", 0
	for _, m := range regexp.MustCompile(`(?m)^  (/\S+):$|^    (get|head|put|post|delete):$`).FindAllStringSubmatch(string(description), -1) {
		if m[1] != "" {
			path = m[1]
			continue
		}
		operations++
		_, own := all[plain(strings.ToUpper(m[2]), path)]
		if _, below := all["ANY /"+strings.Split(path, "/")[1]+"/*"]; !own && !below {
			t.Errorf("%s %s is neither served nor refused", m[2], path)
		}
	}
	if operations < 100 {
		t.Errorf("Docker's description seems to have only %d operations", operations)
	}
}
