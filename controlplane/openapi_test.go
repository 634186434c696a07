package controlplane_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"os"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gorilla/mux"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/api"
)

var updateOpenAPI = flag.Bool("update-openapi", false, "write docs/openapi.json anew")

// TestOpenAPIDescribesEveryRoute makes each route's good call, and holds the answer against the file.
func TestOpenAPIDescribesEveryRoute(t *testing.T) {
	c, g, router := startCluster(t), describeAPI(t), api.New(api.Config{})
	must(c.CreateTeam(c.ctx, client.TeamSpec{Name: "other"}))
	shape := func(method, path string) string {
		return strings.ToUpper(method) + " " + pathVariable.ReplaceAllString(path, "{}")
	}
	operations := map[string]*operation{}
	for path, methods := range g.paths {
		for method, op := range methods {
			operations[shape(method, apiPrefix+path)] = op
		}
	}

	// Another test sees to it that routeCases has every route, with the right role.
	made, kinds := &records{cluster: c}, regexp.MustCompile(`<\w+>`)
	for _, rc := range routeCases {
		if !strings.Contains(rc.call, " "+apiPrefix+"/") {
			continue
		}
		call, _, fails := strings.Cut(kinds.ReplaceAllStringFunc(rc.call, made.make), " -> ")
		method, rest, _ := strings.Cut(call, " ")
		target, body, _ := strings.Cut(rest, " ")
		var match mux.RouteMatch
		router.Match(must(http.NewRequestWithContext(c.ctx, method, target, nil)), &match)
		op := operations[shape(method, must(match.Route.GetPathTemplate()))]
		if op == nil {
			t.Errorf("%s: no comment in package client names this route and its status", rc.call)
			continue
		}
		op.LeastRole, op.DefaultTeam = rc.least, rc.scope == whole

		res := c.send(method, target, body)
		want := op.Responses[strconv.Itoa(op.status)].Content
		if fails {
			want = g.json(reflect.TypeFor[client.Error]())
		} else if res.status != op.status {
			t.Errorf("%s: got %d %s, but the file says %d", rc.call, res.status, res.body, op.status)
			continue
		}
		if media, ok := want["application/json"]; ok {
			var got any
			res.into(&got)
			for _, problem := range g.misfits("the reply", got, media.Schema) {
				t.Errorf("%s: %s", rc.call, problem)
			}
		}
	}
	for route, op := range operations {
		if op.LeastRole == "" {
			t.Errorf("%s is documented by %s, and not served", route, op.ID)
		}
	}

	const file = "../docs/openapi.json"
	want := append(must(json.MarshalIndent(g.document(), "", "  ")), '\n')
	if *updateOpenAPI {
		check(t, os.WriteFile(file, want, 0o644))
	} else if !bytes.Equal(must(os.ReadFile(file)), want) {
		t.Error("docs/openapi.json is stale. Run: go test ./controlplane -run OpenAPI -update-openapi")
	}
}

// misfits says where a decoded value differs from its schema. An unknown field is one.
func (g *generator) misfits(at string, value any, s *schema) (problems []string) {
	if s.Ref != "" {
		s = g.schemas[path.Base(s.Ref)]
	}
	var fits bool
	switch v := value.(type) {
	case bool:
		fits = s.Type == "boolean"
	case float64:
		fits = s.Type == "number" || s.Type == "integer" && v == float64(int64(v))
	case string:
		fits = s.Type == "string" && (s.Enum == nil || slices.Contains(s.Enum, v))
	case []any:
		for i := 0; s.Type == "array" && i < len(v); i++ {
			problems = append(problems, g.misfits(fmt.Sprintf("%s[%d]", at, i), v[i], s.Items)...)
		}
		fits = s.Type == "array"
	case map[string]any:
		for name, element := range v {
			if property := cmp.Or(s.Properties[name], s.Values); property != nil {
				problems = append(problems, g.misfits(at+"."+name, element, property)...)
			} else {
				problems = append(problems, at+" has the unknown field "+name)
			}
		}
		fits = s.Type == "object" && !slices.ContainsFunc(s.Required, func(name string) bool { return v[name] == nil })
	}
	if !fits {
		problems = append(problems, fmt.Sprintf("%s is %v, want %s %v%v", at, value, s.Type, s.Enum, s.Required))
	}
	return problems
}
