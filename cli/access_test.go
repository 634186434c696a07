package cli_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestAccessCommandsMakeTheirCalls(t *testing.T) {
	const team = `{"spec":{"name":"ml","quota":{"sandboxes":5,"templates":2}},"usage":{"sandboxes":3}}`
	quota := func(sandboxes, cpus, templates int) string {
		return fmt.Sprintf(`{"name":"ml","quota":{"sandboxes":%d,"cpu_count":%d,"memory_mb":0,"paused_sandboxes":0,"snapshots":0,"templates":%d}}`, sandboxes, cpus, templates)
	}
	for _, tc := range []struct{ args, requests, reply, stdout string }{
		{"team create ml --max-cpus 8", "POST teams " + quota(0, 8, 0), team, "ml\n"},
		{"team update ml --max-cpus 8 --max-templates 0", "GET teams/ml; PUT teams/ml " + quota(5, 8, 0), team, "3/5"},
		{"team create ml --max-disk-mb 9", "POST teams " + strings.Replace(quota(0, 0, 0), "}", `,"disk_mb":9}`, 1), team, "ml\n"},
		{"team get", "GET whoami; GET teams/ml", `{"team":"ml",` + team[1:], "3/5"},
		{"team delete ml", "DELETE teams/ml", "", "ml\n"},
		{"key create ci --team ml --ttl 1h", `POST keys {"team":"ml","name":"ci","role":"user","ttl_seconds":3600}`, `{"secret":"e2b_1"}`, "e2b_1\n"},
		{"key list --team ml", "GET keys?team=ml", `{"items":[{"role":"operator"}]}`, "operator"},
		{"key revoke k1", "DELETE keys/k1", "", "k1\n"},
		{"audit -n 2", "GET audit?limit=2; GET audit?limit=1&next_token=7", `{"items":[{"path":"/sandboxes"}],"next_token":"7"}`, "/sandboxes"},
	} {
		t.Run(tc.args, func(t *testing.T) {
			var requests []string
			server := serve(t, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				requests = append(requests, strings.TrimSpace(fmt.Sprintf("%s %s %s", r.Method, strings.TrimPrefix(r.RequestURI, "/warren/v1/"), body)))
				fmt.Fprint(w, tc.reply)
			})
			o := warren(t, "", strings.Fields(tc.args)...)
			server.Close()
			if got := strings.Join(requests, "; "); got != tc.requests || o.code != 0 || !strings.Contains(o.stdout, tc.stdout) {
				t.Errorf("got %s and %+v\nwant %s and %q", got, o, tc.requests, tc.stdout)
			}
		})
	}
}
