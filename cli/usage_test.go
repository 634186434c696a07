package cli_test

import (
	"encoding/csv"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
)

func TestUsageKeepsUsersTextAsText(t *testing.T) {
	answer(t, 200, `{"by":"metadata.job","missing":["A host did not answer."],"items":[
		{"key":"=SUM(A1)","sandbox_seconds":7200,"cpu_seconds":1.5,"memory_mb_seconds":3686400000,"stored_bytes":2048},
		{"key":" \n@a"},{"key":"a;-b,\"c\""},{"key":"\u001b[2J"},{"key":"'quoted"},{"key":""}]}`)
	result := warren(t, "", "usage", "--by", "metadata.job", "--output", "csv")
	rows, err := csv.NewReader(strings.NewReader(result.stdout)).ReadAll()
	if err != nil || len(rows) != 7 || !slices.Equal(rows[1], []string{"'=SUM(A1)", "7200", "1.5", "3686400000", "2048", "A host did not answer."}) || !strings.Contains(result.stderr, "did not answer") {
		t.Fatalf("got %v from:\n%s%s", err, result.stdout, result.stderr)
	}
	for i, want := range []string{"' \n@a", `a;-b,"c"`, `\x1b[2J`, "''quoted", ""} {
		if rows[i+2][0] != want {
			t.Errorf("a key is %q, want %q", rows[i+2][0], want)
		}
	}
	table := warren(t, "", "usage").stdout
	if first := strings.Fields(strings.Split(table, "\n")[1]); !slices.Equal(first, []string{"=SUM(A1)", "2.000", "1.5", "1000.000", "2.0KiB"}) || strings.Contains(table, "\x1b") ||
		!strings.HasSuffix(table, "\nIncomplete: A host did not answer.\n") {
		t.Errorf("got:\n%s", table)
	}
	if got := warren(t, "", "-o", "json", "usage").stdout; !strings.Contains(got, `"memory_mb_seconds": 3686400000`) {
		t.Errorf("got:\n%s", got)
	}
	warren(t, "", "usage", "-o", "xml").wantFailure(t, 2, "table, json or csv")

	answer(t, 200, `{"items":[],"missing":["A gap.","Another."]}`)
	if got := warren(t, "", "usage", "-o", "csv").stdout; !strings.HasSuffix(got, `,0,0,0,0,"A gap. Another."`+"\n") {
		t.Errorf("without items, got:\n%s", got)
	}
}

func TestLogsSearchesPastEmptyPagesAndSaysWhatItLeftOut(t *testing.T) {
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasSuffix(r.URL.Path, "/logs"):
			fmt.Fprint(w, `{"logs":[{"level":"error","message":"Process killed for lack of memory","fields":{"command":"train"}}]}`)
		case r.URL.Query().Get("next_token") == "":
			fmt.Fprint(w, `{"items":[],"next_token":"more","missing":["A gap."]}`)
		default:
			fmt.Fprint(w, `{"items":[{"id":"s2","state":"ended","metadata":{"job":"7"}},{"id":"s1"}],"missing":["A gap."]}`)
		}
	})
	got := warren(t, "", "logs", "--metadata", "job=7", "--limit", "1")
	if !strings.HasPrefix(got.stdout, "== s2  ended  job=7\n") || !strings.HasSuffix(got.stdout, "command=train\n") || strings.Count(got.stderr, "A gap.") != 1 || !strings.Contains(got.stderr, "--limit") {
		t.Errorf("got:\n%s%s", got.stdout, got.stderr)
	}
	warren(t, "", "logs").wantFailure(t, 2, "SANDBOX is missing")
	warren(t, "", "logs", "s1", "--cause", "oom").wantFailure(t, 2, "no SANDBOX")
}
