package cli_test

import (
	"bufio"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestConnectResumesAndOpensAShell(t *testing.T) {
	started := fakeSandbox(t)
	running, err := url.Parse(os.Getenv("WARREN_ENDPOINT"))
	ensure.NoError(t, err)
	var resumed atomic.Bool
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/resume") {
			resumed.Store(true)
		}
		if resumed.Load() {
			httputil.NewSingleHostReverseProxy(running).ServeHTTP(w, r)
		} else {
			fmt.Fprint(w, `{"id":"s1","state":"paused"}`)
		}
	})
	warren(t, "", "connect", "s1").wantFailure(t, 1, "warren exec")
	cmd, keyboard, _ := onTerminal(t, "connect", "s1")
	ensure.NoError(t, cmd.Start())
	screen := bufio.NewReader(keyboard)
	expect(t, screen, "Connected to sandbox s1")
	if got := <-started; got.PTY == nil {
		t.Fatalf("got %+v", got)
	}
	fmt.Fprint(keyboard, "hi\n")
	expect(t, screen, "hi\n") // without the carriage return of the terminal's own echo
	fmt.Fprint(keyboard, "\x04")
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 7 {
		t.Errorf("got %v", err)
	}
}

func TestLongWorkShowsProgressOnlyOnATerminal(t *testing.T) {
	t.Setenv("TERM", "xterm")
	release := make(chan struct{})
	arrived := make(chan struct{}, 3)
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		arrived <- struct{}{}
		select {
		case <-release:
		case <-t.Context().Done():
		}
		fmt.Fprint(w, `{"id":"n1"}`)
	})
	// This one waits for longer than the others, which do show progress.
	piped := program(t, "snapshot", "create", "s1")
	var pipedOutput strings.Builder
	piped.Stdout, piped.Stderr = &pipedOutput, &pipedOutput
	ensure.NoError(t, piped.Start())
	<-arrived

	interrupted, keyboard, _ := onTerminal(t, "snapshot", "create", "s1")
	ensure.NoError(t, interrupted.Start())
	expect(t, bufio.NewReader(keyboard), "Capturing and storing... ")
	fmt.Fprint(keyboard, "\x03")
	if err := interrupted.Wait(); err == nil || !strings.Contains(err.Error(), "interrupt") {
		t.Errorf("after Ctrl-C: %v", err)
	}

	cmd, keyboard, _ := onTerminal(t, "snapshot", "create", "s1")
	ensure.NoError(t, cmd.Start())
	screen := bufio.NewReader(keyboard)
	expect(t, screen, "Capturing and storing... ")
	close(release)
	expect(t, screen, "\r\x1b[Kn1\r\n")
	ensure.NoError(t, cmd.Wait(), piped.Wait())
	if got := pipedOutput.String(); got != "n1\n" {
		t.Errorf("the pipe got %q", got)
	}
}

func TestLogsShowEachEntryOnceUntilTheEnd(t *testing.T) {
	const (
		ran   = `{"timestamp":"2030-01-01T00:00:01Z","level":"info","message":"Process started","fields":{"command":"echo \u001b[2J\n"}}`
		ended = `{"timestamp":"2030-01-01T00:00:02Z","level":"error","message":"Sandbox ended","fields":{"cause":"workload"}}`
	)
	var asked atomic.Int32
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.RequestURI != "/v2/sandboxes/s1/logs?direction=backward":
			fmt.Fprintf(w, `{"state":%q}`, []string{"running", "ended"}[asked.Load()])
		case asked.Add(1) == 1:
			fmt.Fprint(w, `{"logs":[`+ran+`]}`)
		default:
			fmt.Fprint(w, `{"logs":[`+ended+","+ran+`]}`)
		}
	})
	followed := warren(t, "", "logs", "--follow", "s1").stdout
	lines := strings.Split(followed, "\n")
	if len(lines) != 3 || !strings.HasSuffix(lines[0], `Process started command="echo \x1b[2J\n"`) || !strings.HasSuffix(lines[1], "cause=workload") {
		t.Errorf("got:\n%s", followed)
	}
	warren(t, "", "logs", "s1").wantOutput(t, followed)
}

func TestSnapshotsAsATree(t *testing.T) {
	answer(t, 200, `{"items":[{"id":"f","parent_id":"deleted"},{"id":"e","parent_id":"c"},{"id":"d","parent_id":"b"},
		{"id":"c","parent_id":"b"},{"id":"b","parent_id":"a"},{"id":"a","name":"clean"}]}`)
	warren(t, "", "snapshot", "list", "--tree").wantOutput(t, `ID      NAME   SANDBOX  CREATED
a       clean  -        -
↓ b     -      -        -
├─ c    -      -        -
│  ↓ e  -      -        -
└─ d    -      -        -
f       -      -        -
`)
}

func TestCompletionKnowsWhatExists(t *testing.T) {
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"items":[%s]}`, map[string]string{
			"sandboxes":              `{"id":"s1"},{"id":"s2"}`,
			"sandboxes?state=paused": `{"id":"s2"}`,
			"templates":              `{"spec":{"name":"web"}}`,
			"snapshots":              `{"id":"n1","name":"good"}`,
		}[strings.TrimPrefix(r.RequestURI, "/warren/v1/")])
	})
	complete := func(line string) string {
		var words []string
		for suggestion := range strings.Lines(warren(t, "", strings.Split("__completeNoDesc "+line, " ")...).stdout) {
			if !strings.HasPrefix(suggestion, ":") {
				words = append(words, strings.TrimSpace(suggestion))
			}
		}
		return strings.Join(words, " ")
	}
	for line, want := range map[string]string{
		"exec ": "s1 s2", "exec s1 ": "", "resume ": "s2", "delete s1 ": "s2", "rollback s1 ": "good", "start ": "web good", "start w": "web",
		"ls --template ": "web", "cp s": "s1: s2:", "cp ./": "", "pause s1 ": "", "ls -o ": "table json",
	} {
		if got := complete(line); got != want {
			t.Errorf("%q: got %q, want %q", line, got, want)
		}
	}
	server.Close()
	if got := complete("exec "); got != "" {
		t.Errorf("without a cluster: got %q", got)
	}
}

func TestCopyNeedsOneSandbox(t *testing.T) {
	serve(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("got %s", r.URL) })
	warren(t, "", "cp", "a", "./b:c").wantFailure(t, 2, "SANDBOX:PATH")
	warren(t, "", "cp", "s1:a", "s2:b").wantFailure(t, 2, "SANDBOX:PATH")
	warren(t, "", "cp", "--max-size", "lots", "s1:a", "b").wantFailure(t, 2, "500MiB")
}
