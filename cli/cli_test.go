package cli_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/cli"
)

// TestMain lets the test binary be the program, for tests of signals and terminals.
func TestMain(m *testing.M) {
	if os.Getenv("CLI_TEST_PROGRAM") != "" {
		os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
	}
	if err := os.Setenv("WARREN_CONFIG", os.DevNull); err != nil { // and not the user's own
		panic(err)
	}
	os.Exit(m.Run())
}

type outcome struct {
	code           int
	stdout, stderr string
}

// serve points the CLI at a server of the test's own.
func serve(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	t.Setenv("WARREN_ENDPOINT", server.URL)
	t.Setenv("WARREN_API_KEY", "e2b_00")
	return server
}

func answer(t *testing.T, status int, body string) {
	t.Helper()
	serve(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, body, status) })
}

func warren(t *testing.T, stdin string, args ...string) outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	code := cli.Run(t.Context(), args, strings.NewReader(stdin), &stdout, &stderr)
	return outcome{code, stdout.String(), stderr.String()}
}

func (o outcome) wantFailure(t *testing.T, code int, message string) {
	t.Helper()
	if o.code != code || !strings.Contains(o.stderr, message) {
		t.Errorf("got %+v, want the code %d and %q", o, code, message)
	}
}

func TestCommandsMakeTheirCalls(t *testing.T) {
	const (
		sandbox  = `{"id":"s1","state":"paused","durable":true}`
		snapshot = `{"id":"n1","name":"good"}`
	)
	page := func(item string) string { return `{"items":[` + item + `]}` }
	for _, tc := range []struct{ args, request, reply, stdout string }{
		{"start", `POST sandboxes {"template":"base","timeout_seconds":300}`, sandbox, "s1\n"},
		{
			"start web --timeout 1h -e A=b,c=d --metadata k=v --auto-pause --auto-resume",
			`POST sandboxes {"template":"web","timeout_seconds":3600,"env":{"A":"b,c=d"},"metadata":{"k":"v"},"auto_pause":true,"auto_resume":true}`,
			sandbox, "s1\n",
		},
		{
			"start --no-internet --allow-out *.example.com --allow-out 192.0.2.1 --dns-server 192.0.2.53",
			`POST sandboxes {"template":"base","timeout_seconds":300,"egress":{"no_internet":true,"allow_out":["*.example.com","192.0.2.1"],"dns_servers":["192.0.2.53"]}}`,
			sandbox, "s1\n",
		},
		{
			"start --check-host a.test --check-host b.test --header b.test=K:v",
			`POST sandboxes {"template":"base","timeout_seconds":300,"egress":{"headers":{"a.test":{},"b.test":{"K":"v"}}}}`,
			sandbox, "s1\n",
		},
		{
			"start --deny-out 192.0.2.0/24 --deny-out= --private-traffic -o json",
			`POST sandboxes {"template":"base","timeout_seconds":300,"egress":{"deny_out":["192.0.2.0/24",""]},"private_traffic":true}`,
			`{"traffic_token":"t1"}`, `"traffic_token": "t1"`,
		},
		{"ls -q --state paused --template web", "GET sandboxes?state=paused&template=web", page(sandbox), "s1\n"},
		{"ls -o json", "GET sandboxes", page(""), "[]\n"},
		{"timeout s1 90", `POST sandboxes/s1/timeout {"timeout_seconds":90}`, sandbox, "s1 is"},
		{"pause s1 --disk-only --wait-durable", `POST sandboxes/s1/pause {"disk_only":true,"wait_durable":true}`, sandbox, "s1 is paused (durable)\n"},
		{"resume s1 --timeout 2m", `POST sandboxes/s1/resume {"timeout_seconds":120}`, sandbox, "s1 is"},
		{"fork s1 -n 2", `POST sandboxes/s1/fork {"count":2,"timeout_seconds":300}`, page(`{"sandbox":{"id":"a"}},{"sandbox":{"id":"b"}}`), "a\nb\n"},
		{"rollback s1 good", `POST sandboxes/s1/rollback {"snapshot":"good"}`, sandbox, "s1 is"},
		{"delete s1", "DELETE sandboxes/s1", "", "s1\n"},
		{"snapshot create s1 --name good", `POST sandboxes/s1/snapshots {"name":"good"}`, snapshot, "n1\n"},
		{"snapshot list --sandbox s1", "GET snapshots?sandbox_id=s1", page(snapshot), "n1  good"},
		{"snapshot get good -o json", "GET snapshots/good", snapshot, `"id": "n1"`},
		{"snapshot ancestry good", "GET snapshots/good/ancestry", page(snapshot), "n1  good"},
		{"snapshot delete good", "DELETE snapshots/good", "", "good\n"},
		{"template get web", "GET templates/web", `{"effective":{"memory_mb":512}}`, "512MiB"},
		{"pool list", "GET pools", page(`{"spec":{"warm":4},"status":{"ready":3}}`), "3/4"},
		{"policy list", "GET snapshot-policies", page(`{"spec":{"interval":"5m"}}`), "5m"},
		{"host list", "GET hosts", page(`{"fault":"disk full"}`), "disk full"},
		{"cluster verify", "POST cluster/verify {}", `{"captures":2}`, "all whole"},
		{"cluster collect", "POST cluster/collect {}", `{"objects":2,"bytes":1048576}`, "2 objects, 1.0 MiB"},
	} {
		t.Run(tc.args, func(t *testing.T) {
			serve(t, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				got := strings.TrimSpace(fmt.Sprintf("%s %s %s", r.Method, strings.TrimPrefix(r.RequestURI, "/warren/v1/"), body))
				if got != tc.request {
					t.Errorf("got  %s\nwant %s", got, tc.request)
				}
				fmt.Fprint(w, tc.reply)
			})
			if o := warren(t, "", strings.Fields(tc.args)...); o.code != 0 || o.stderr != "" || !strings.Contains(o.stdout, tc.stdout) {
				t.Errorf("got %+v, want %q", o, tc.stdout)
			}
		})
	}
}

func TestListingsShowEveryPageAndEscapeGuestsText(t *testing.T) {
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Get("next_token") == "" {
			fmt.Fprint(w, `{"items":[{"id":"s1","state":"running"}],"next_token":"2"}`)
		} else {
			fmt.Fprint(w, `{"items":[{"id":"s2","state":"ended","end":{"cause":"workload","reason":"\u001b[2J\u009b\n\t\u202eé"}}]}`)
		}
	})
	o := warren(t, "", "ls", "--all")
	lines := strings.Split(strings.TrimSpace(o.stdout), "\n")
	if len(lines) != 3 || !strings.HasPrefix(lines[1], "s1 ") || !strings.HasSuffix(lines[2], `workload: \x1b[2J\u009b\n\t\u202eé`) {
		t.Errorf("got:\n%s%s", o.stdout, o.stderr)
	}
}

func TestErrorsSayWhatToDoNext(t *testing.T) {
	answer(t, 401, `{"code":401,"message":"wrong key"}`)
	warren(t, "", "ls").wantFailure(t, 1, "warren env")
	answer(t, 404, `{"code":404,"message":"no template \u001b"}`)
	warren(t, "", "start", "x").wantFailure(t, 1, "no template \\x1b\n`warren template list`")
	serve(t, nil).Close()
	warren(t, "", "ls").wantFailure(t, 1, "Start `sudo warren dev`")
	t.Setenv("WARREN_API_KEY", "")
	warren(t, "", "ls").wantFailure(t, 1, "WARREN_API_KEY")
	warren(t, "", "env", "--data-dir", t.TempDir()).wantFailure(t, 1, "sudo warren dev")
}

func TestBadUsageMakesNoCall(t *testing.T) {
	serve(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("got %s", r.URL) })
	for args, message := range map[string]string{
		"nonsense":           "unknown command",
		"snapshot nonsense":  "unknown command",
		"rollback s1":        "SNAPSHOT is missing",
		"delete":             "SANDBOX is missing",
		"pause s1 s2":        `unexpected argument "s2"`,
		"timeout s1 soon":    "such as 90s",
		"start --timeout 0":  "a second or more",
		"start --env NOPAIR": "KEY=VALUE",
		"ls --output yaml":   "table or json",
	} {
		warren(t, "", strings.Fields(args)...).wantFailure(t, 2, message)
	}
}

func TestPartialFailuresFailButShowTheRest(t *testing.T) {
	answer(t, 201, `{"items":[{"error":{"code":429,"message":"the host is full"}},{"sandbox":{"id":"b"}}]}`)
	o := warren(t, "", "fork", "s1", "-n", "2")
	o.wantFailure(t, 1, "child 1 of 2: the host is full")
	if o.stdout != "b\n" {
		t.Errorf("fork printed %q", o.stdout)
	}

	serve(t, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/a") {
			http.Error(w, `{"code":404,"message":"gone"}`, http.StatusNotFound)
		}
	})
	o = warren(t, "", "delete", "a", "b")
	o.wantFailure(t, 1, "delete a: gone")
	if o.stdout != "b\n" {
		t.Errorf("delete printed %q", o.stdout)
	}

	answer(t, 200, `{"problems":[{"object":"pack7","message":"missing"}]}`)
	o = warren(t, "", "cluster", "verify", "-o", "json")
	o.wantFailure(t, 1, "missing or damaged")
	if !json.Valid([]byte(o.stdout)) || !strings.Contains(o.stdout, "pack7") {
		t.Errorf("verify printed %q", o.stdout)
	}
}

func TestAShellReadsEnvBackExactly(t *testing.T) {
	const key = `it's $(echo not run) "x"`
	dir := filepath.Join(t.TempDir(), "server")
	if err := errors.Join(
		os.Mkdir(dir, 0o700),
		os.WriteFile(filepath.Join(dir, "addresses.json"), []byte(`{"api":"http://[::]:8123"}`), 0o600),
		os.WriteFile(filepath.Join(dir, "admin.key"), []byte(key+"\n"), 0o600),
	); err != nil {
		t.Fatal(err)
	}
	t.Setenv("WARREN_DATA_DIR", filepath.Dir(dir))
	script := warren(t, "", "env").stdout +
		"for v in WARREN_ENDPOINT E2B_API_URL E2B_SANDBOX_URL E2B_VOLUME_API_URL WARREN_API_KEY E2B_API_KEY E2B_DOMAIN; do printenv $v; done"
	got, err := exec.CommandContext(t.Context(), "sh", "-c", script).CombinedOutput()
	if want := strings.Repeat("http://127.0.0.1:8123\n", 4) + strings.Repeat(key+"\n", 2) + "localhost:8123\n"; err != nil || string(got) != want {
		t.Errorf("got %q, %v, want %q", got, err, want)
	}
}
