package controlplane_test

import (
	"encoding/json"
	"go/ast"
	"go/doc"
	"go/parser"
	gotoken "go/token"
	"io"
	"net/http"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
)

// This file makes docs/openapi.json from package client. A method's comment gives its route, query
// and status, as in "GET /warren/v1/keys?team=, 200 with a [Page]". Its signature gives the bodies.

const apiPrefix = "/warren/v1"

var (
	documentedCall = regexp.MustCompile(`(?m)^(GET|PUT|POST|DELETE) ` + apiPrefix + `([^\s?]+)(?:\?(\S+))?, (\d{3})(?: or \d{3})?(?: with (?:a |the |single )*\[?(\w+)\]?)?\.`)
	pathVariable   = regexp.MustCompile(`\{(\w+)\}`)
	docLink        = regexp.MustCompile(`\[(?:Client\.)?\*?([\w.]+)\]`)
)

// otherReplies are the bodies that a method does not return as they are, by the name in its comment.
var otherReplies = map[string]reflect.Type{"BuildLog": reflect.TypeFor[client.BuildLog](), "PullEvent": reflect.TypeFor[client.PullEvent]()}

var queryParameters = map[string]schema{
	"limit":      {Type: "integer", Description: "The size of the page."},
	"next_token": {Type: "string", Description: "From the previous page."},
	"state":      {Type: "string", Description: "Any of running, paused and ended, with commas between. The first two by default, and for records all."},
	"template":   {Type: "string", Description: "A template's ID or name."},
	"metadata":   {Type: "string", Description: "Pairs that a sandbox must all have, as a form such as job=7&owner=evals."},
	"older_than": {Type: "integer", Description: "Selects what was created at least this many seconds ago."},
	"all_teams":  {Type: "boolean", Description: "Lists every team's, for an admin of the default team."},
	"cause":      {Type: "string", Description: "One of deleted, timeout, workload and platform, or oom for a kill for lack of memory."},
	"by":         {Type: "string", Description: "One of team, which is the default, template and metadata.KEY."},
	"since":      {Type: "string", Description: "A time in RFC 3339, or a duration before now such as 90m or 7d. The default is 24h."},
	"until":      {Type: "string", Description: "As since. The default is now."},
	"sandbox_id": {Type: "string", Description: "A sandbox's ID."},
	"team":       {Type: "string", Description: "A team's name."},
	"offset":     {Type: "integer", Description: "How many lines to leave out."},
	"wait":       {Type: "integer", Description: "How many seconds to wait for news."},
	"window":     {Type: "string", Description: "One of 5m, 15m and 1h. The default is 15m."},
	"rebuild":    {Type: "boolean", Description: "Builds anew even if the spec has not changed."},
}

type schema struct {
	Ref         string             `json:"$ref,omitempty"`
	Description string             `json:"description,omitempty"`
	Type        string             `json:"type,omitempty"`
	Format      string             `json:"format,omitempty"`
	Enum        []string           `json:"enum,omitempty"`
	Items       *schema            `json:"items,omitempty"`
	Values      *schema            `json:"additionalProperties,omitempty"`
	Required    []string           `json:"required,omitempty"`
	Properties  map[string]*schema `json:"properties,omitempty"`
}

type parameter struct {
	Name     string `json:"name"`
	In       string `json:"in"`
	Required bool   `json:"required,omitempty"`
	Schema   schema `json:"schema"`
}

type media struct {
	Schema *schema `json:"schema,omitempty"`
}

// payload is a request's body or a response.
type payload struct {
	Ref         string           `json:"$ref,omitempty"`
	Description string           `json:"description,omitempty"`
	Content     map[string]media `json:"content,omitempty"`
}

type operation struct {
	ID          string             `json:"operationId"`
	Tags        []string           `json:"tags"`
	Description string             `json:"description"`
	LeastRole   client.Role        `json:"x-least-role"`
	DefaultTeam bool               `json:"x-default-team-only,omitempty"`
	Parameters  []parameter        `json:"parameters,omitempty"`
	Body        *payload           `json:"requestBody,omitempty"`
	Responses   map[string]payload `json:"responses"`

	status int
}

type generator struct {
	t       *testing.T
	types   map[string]*doc.Type
	schemas map[string]*schema
	// paths holds operations by their path and their method in lower case.
	paths map[string]map[string]*operation
}

func describeAPI(t *testing.T) *generator {
	g := &generator{t, map[string]*doc.Type{}, map[string]*schema{}, map[string]map[string]*operation{}}
	positions := gotoken.NewFileSet()
	var files []*ast.File
	for _, name := range must(filepath.Glob("client/*.go")) {
		if !strings.HasSuffix(name, "_test.go") {
			files = append(files, must(parser.ParseFile(positions, name, nil, parser.ParseComments)))
		}
	}
	for _, typ := range must(doc.NewFromFiles(positions, files, "client")).Types {
		g.types[typ.Name] = typ
	}
	// Of two methods for one route, the one without a query names it.
	for _, hasQuery := range []bool{false, true} {
		for _, method := range g.types["Client"].Methods {
			if call := documentedCall.FindStringSubmatch(method.Doc); call != nil && (call[3] != "") == hasQuery {
				g.addOperation(method, call)
			}
		}
	}
	g.paths["/sandboxes"]["post"].Parameters = []parameter{{Name: "Idempotency-Key", In: "header", Schema: schema{
		Type: "string", Description: "Makes a repeated request return the same sandbox.",
	}}}
	return g
}

func prose(comment string) string {
	return strings.NewReplacer(
		"ErrInvalid", "status 400", "ErrForbidden", "status 403", "ErrNotFound", "status 404",
		"ErrConflict", "status 409", "ErrBusy", "status 429", "ErrUnavailable", "status 503",
	).Replace(docLink.ReplaceAllString(strings.Join(strings.Fields(comment), " "), "$1"))
}

func (g *generator) addOperation(method *doc.Func, call []string) {
	verb, path, query, reply := strings.ToLower(call[1]), call[2], call[3], call[5]
	if g.paths[path] == nil {
		g.paths[path] = map[string]*operation{}
	}
	op := g.paths[path][verb]
	if op == nil {
		op = &operation{
			ID: method.Name, Tags: strings.Split(path, "/")[1:2], status: must(strconv.Atoi(call[4])),
			Description: prose(strings.Replace(method.Doc, call[0], "", 1)),
		}
		g.paths[path][verb] = op
		for _, m := range pathVariable.FindAllStringSubmatch(path, -1) {
			op.Parameters = append(op.Parameters, parameter{Name: m[1], In: "path", Required: true, Schema: schema{Type: "string"}})
		}
		m, _ := reflect.TypeFor[*client.Client]().MethodByName(method.Name)
		g.addBodies(op, verb, m.Type, reply)
	}
	for pair := range strings.FieldsFuncSeq(query, func(r rune) bool { return r == '&' }) {
		name, _, _ := strings.Cut(pair, "=")
		s, ok := queryParameters[name]
		if !ok {
			g.t.Errorf("%s: %q is not in queryParameters", method.Name, name)
		}
		op.Parameters = append(op.Parameters, parameter{Name: name, In: "query", Schema: s})
	}
}

func (g *generator) addBodies(op *operation, verb string, signature reflect.Type, reply string) {
	bytes := map[string]media{"application/octet-stream": {}}
	switch last := signature.In(signature.NumIn() - 1); {
	case last == reflect.TypeFor[io.Reader]():
		op.Body = &payload{Content: bytes}
	case last.Kind() == reflect.Struct && verb != "get":
		op.Body = &payload{Content: g.json(last)}
	}
	response := payload{Description: http.StatusText(op.status)}
	switch {
	case op.status == http.StatusNoContent:
	case reply == "file":
		response.Content = bytes
	case otherReplies[reply] != nil:
		response.Content = g.json(otherReplies[reply])
	default:
		response.Content = g.json(signature.Out(0))
	}
	op.Responses = map[string]payload{strconv.Itoa(op.status): response, "default": {Ref: "#/components/responses/Error"}}
}

func (g *generator) json(typ reflect.Type) map[string]media {
	if strings.HasPrefix(typ.Name(), "Page[") {
		typ = typ.Field(0).Type
	}
	s := g.schemaOf(typ)
	if typ.Kind() == reflect.Slice { // every listing is a page
		name := typ.Elem().Name() + "Page"
		g.schemas[name] = &schema{Type: "object", Required: []string{"items"}, Properties: map[string]*schema{
			"items": s, "next_token": {Type: "string", Description: "Absent on the last page."},
		}}
		s = &schema{Ref: "#/components/schemas/" + name}
	}
	return map[string]media{"application/json": {s}}
}

func (g *generator) schemaOf(typ reflect.Type) *schema {
	if typ == reflect.TypeFor[time.Time]() {
		return &schema{Type: "string", Format: "date-time"}
	}
	if typ == reflect.TypeFor[json.RawMessage]() {
		return &schema{Type: "object"}
	}
	if typ == reflect.TypeFor[[]byte]() {
		return &schema{Type: "string", Format: "byte"}
	}
	switch typ.Kind() {
	case reflect.Pointer:
		return g.schemaOf(typ.Elem())
	case reflect.Bool:
		return &schema{Type: "boolean"}
	case reflect.Int, reflect.Int64, reflect.Uint64:
		return &schema{Type: "integer", Format: "int64"}
	case reflect.Float64:
		return &schema{Type: "number"}
	case reflect.String:
		return &schema{Type: "string", Enum: g.constants(typ.Name())}
	case reflect.Slice:
		return &schema{Type: "array", Items: g.schemaOf(typ.Elem())}
	case reflect.Map:
		return &schema{Type: "object", Values: g.schemaOf(typ.Elem())}
	case reflect.Struct:
		if g.schemas[typ.Name()] == nil {
			s := &schema{Type: "object", Description: prose(g.types[typ.Name()].Doc), Properties: map[string]*schema{}}
			g.schemas[typ.Name()] = s
			g.addFields(s, typ)
		}
		return &schema{Ref: "#/components/schemas/" + typ.Name()}
	}
	g.t.Fatalf("there is no schema for %v", typ)
	return nil
}

func (g *generator) addFields(s *schema, typ reflect.Type) {
	comments := map[string]string{}
	for _, f := range g.types[typ.Name()].Decl.Specs[0].(*ast.TypeSpec).Type.(*ast.StructType).Fields.List {
		for _, name := range f.Names {
			comments[name.Name] = prose(f.Doc.Text() + f.Comment.Text())
		}
	}
	for f := range typ.Fields() {
		tag := strings.Split(f.Tag.Get("json"), ",")
		switch {
		case f.Anonymous && tag[0] == "":
			g.addFields(s, f.Type)
		case f.IsExported() && tag[0] != "-":
			s.Properties[tag[0]] = g.schemaOf(f.Type)
			s.Properties[tag[0]].Description = strings.Replace(comments[f.Name], f.Name+" ", "`"+tag[0]+"` ", 1)
			if !slices.Contains(tag, "omitempty") && !slices.Contains(tag, "omitzero") {
				s.Required = append(s.Required, tag[0])
			}
		}
	}
}

func (g *generator) constants(typeName string) (values []string) {
	if typ := g.types[typeName]; typ != nil {
		for _, group := range typ.Consts {
			for _, spec := range group.Decl.Specs {
				values = append(values, must(strconv.Unquote(spec.(*ast.ValueSpec).Values[0].(*ast.BasicLit).Value)))
			}
		}
	}
	return values
}

func (g *generator) document() any {
	type object = map[string]any
	failure := payload{Description: "The call failed. A 429 has Retry-After.", Content: g.json(reflect.TypeFor[client.Error]())}
	return struct {
		OpenAPI    string   `json:"openapi"`
		Info       object   `json:"info"`
		Servers    []object `json:"servers"`
		Security   []object `json:"security"`
		Paths      any      `json:"paths"`
		Components object   `json:"components"`
	}{
		"3.1.0",
		object{"title": "Warren", "version": "v1", "description": "Warren's own HTTP API. Replies may gain fields, and a request with an unknown field is refused. " +
			"A {ref} is an ID or a name. Generated from the package controlplane/client: do not edit."},
		[]object{{"url": "{endpoint}" + apiPrefix, "variables": object{"endpoint": object{"default": "http://127.0.0.1:8000"}}}},
		[]object{{"key": []string{}}},
		g.paths,
		object{
			"schemas":         g.schemas,
			"responses":       object{"Error": failure},
			"securitySchemes": object{"key": object{"type": "apiKey", "in": "header", "name": "X-API-Key"}},
		},
	}
}
