package cli_test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
)

func TestATemplateThatHasOnlyTagsIsShownByThem(t *testing.T) {
	const web = `{"id":"t","spec":{"name":"web"},"build":{"status":"none"},"tags":[
		{"id":"t:v1","spec":{"name":"web:v1"},"effective":{"cpu_count":3},"build":{"build_id":"new","status":"ready","started_at":"2027-01-02T00:00:00Z"}},
		{"id":"t:v2","spec":{"name":"web:v2"},"effective":{"cpu_count":1},"build":{"build_id":"old","status":"ready","started_at":"2027-01-01T00:00:00Z"}}]}`
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		reply, ok := map[string]string{
			"GET templates":                 `{"items":[` + web + `]}`,
			"GET templates/web":             web,
			"GET templates/empty":           `{"spec":{"name":"empty"},"build":{"status":"none"}}`,
			"GET templates/t:v1/builds/new": `{"status":"ready","log":"newer\n"}`,
			"DELETE templates/web:v2":       "",
		}[r.Method+" "+strings.TrimPrefix(r.URL.Path, "/warren/v1/")]
		if !ok {
			t.Errorf("the CLI called %s %s", r.Method, r.URL)
		}
		fmt.Fprint(w, reply)
	})
	for args, want := range map[string]string{
		"template list":          `^ID .*\nt:v1 +web:v1 +- +3 .* ready .*\nt:v2 +web:v2 +- +1 .* ready .*\n$`,
		"template list -o json":  `(?s)"id": "t",.*"tags"`,
		"template get web":       `CPUs: +3\n`,
		"template logs web":      `^newer\n$`,
		"template delete web:v2": `^web:v2\n$`,
	} {
		if o := warren(t, "", strings.Fields(args)...); o.code != 0 || !regexp.MustCompile(want).MatchString(o.stdout) {
			t.Errorf("%s: got %+v, want %s", args, o, want)
		}
	}
	warren(t, "", "template", "logs", "empty").wantFailure(t, 1, "has no build")
}
