package cli_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
)

func TestLsAllJoinsSandboxesWithTheRecordsOfDeletedOnes(t *testing.T) {
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		const live = `{"id":"live","state":"paused","durable":true,"created_at":"2020-01-01T00:00:00Z"}`
		const gone = `{"id":"gone","state":"ended","created_at":"2020-01-02T00:00:00Z","end":{"cause":"deleted"},"oom_kills":1,"oom_command":"train \u001b"}`
		switch {
		case strings.HasSuffix(r.URL.Path, "/sandboxes"):
			fmt.Fprint(w, `{"items":[`+live+`]}`)
		case r.URL.Query().Get("cause") == "oom":
			fmt.Fprint(w, `{"items":[`+gone+`]}`)
		default:
			fmt.Fprint(w, `{"items":[`+gone+","+live+`],"missing":["an hour is missing"]}`)
		}
	})
	o := warren(t, "", "ls", "--all")
	o.wantFailure(t, 0, "an hour is missing")
	if want := []string{"KILLED-FOR-MEMORY", `train \x1b`, " durable"}; !slices.EqualFunc(strings.Split(strings.TrimSpace(o.stdout), "\n"), want, strings.Contains) {
		t.Errorf("got:\n%s", o.stdout)
	}
	warren(t, "", "ls", "-q", "--cause", "oom").wantOutput(t, "gone\n")
	if o = warren(t, "", "ls", "-q", "--all", "--limit", "1"); o.stdout != "gone\n" || !strings.Contains(o.stderr, "Raise --limit") {
		t.Errorf("with a limit: %+v", o)
	}
}
