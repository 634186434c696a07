package docker

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/creack/pty"
	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
)

// post sends JSON that must be accepted, and decodes the reply into result unless that is nil.
func (e *endpoint) post(t *testing.T, path, body string, result any) {
	t.Helper()
	status, reply := e.call(t, http.MethodPost, path, strings.NewReader(body))
	if status/100 != 2 {
		t.Fatalf("POST %s: %d %s", path, status, reply)
	}
	if result != nil {
		must(t, json.Unmarshal([]byte(reply), result))
	}
}

func (e *endpoint) inspectExec(t *testing.T, id string) (exec container.ExecInspectResponse) {
	t.Helper()
	_, reply := e.call(t, http.MethodGet, "/exec/"+id+"/json", nil)
	must(t, json.Unmarshal([]byte(reply), &exec))
	return exec
}

func TestExecBehavesAsInDocker(t *testing.T) {
	e := startEndpoint(t, client.RoleUser)
	id := e.docker(t, "run", "-d", "-e", "A=container", "-e", "B=container", "-w", "/work", busybox(t), "sleep", "3600").OK(t)

	wantEqual(t, "streams and exit code", e.docker(t, "exec", id, "sh", "-c", "echo out; echo err >&2; exit 7"), harness.Result{Code: 7, Stdout: "out\n", Stderr: "err\n"})
	const settings = `echo $A $B $(id -u):$(id -g) $PWD`
	wantEqual(t, "the container's settings", e.docker(t, "exec", id, "sh", "-c", settings).OK(t), "container container 0:0 /work")
	wantEqual(t, "its own settings", e.docker(t, "exec", "-u", "ann:5", "-w", "/etc", "-e", "B=exec", "-e", "UNSET", id, "sh", "-c", settings).OK(t), "container exec 1000:5 /etc")
	wantEqual(t, "a missing program", e.docker(t, "exec", id, "/bin/bash").Code, 127)
	wantEqual(t, "a file that is no program", e.docker(t, "exec", id, "/etc/passwd").Code, 126)
	wantFailure(t, e.docker(t, "exec", "-u", "nosuch", id, "true"), "nosuch")
	wantEqual(t, "a child in the background", e.docker(t, "exec", id, "sh", "-c", "sleep 3600 & echo left").OK(t), "left")

	unread := e.command(t, "exec", "-i", id, "head", "-c", "3")
	unread.Stdin = strings.NewReader(strings.Repeat("abc", 1<<20))
	wantEqual(t, "a command that leaves its input unread", harness.Exec(t, unread).OK(t), "abc")

	shell := e.command(t, "exec", "-it", id, "sh", "-c", `read line; echo "got $line on $TERM, $(stty size)"; exit 3`)
	terminal := ensure.Value(pty.StartWithSize(shell, &pty.Winsize{Rows: 31, Cols: 97}))
	defer terminal.Close()
	ensure.Value(io.WriteString(terminal, "keys\n"))
	screen, _ := io.ReadAll(terminal) // a terminal ends with an error
	if _ = shell.Wait(); !strings.Contains(string(screen), "got keys on xterm, 31 97") || shell.ProcessState.ExitCode() != 3 {
		t.Errorf("on a terminal: %v after %q", shell.ProcessState, screen)
	}

	// This is how the SWE-bench harness ends a command that has timed out.
	var sleeper container.ExecCreateResponse
	e.post(t, "/containers/"+id+"/exec", `{"Cmd":["sleep","3600"]}`, &sleeper)
	e.post(t, "/exec/"+sleeper.ID+"/start", `{"Detach":true}`, nil)
	status, _ := e.call(t, http.MethodPost, "/exec/"+sleeper.ID+"/start", strings.NewReader(`{"Detach":true}`))
	wantEqual(t, "a second start", status, http.StatusConflict)
	e.docker(t, "exec", id, "kill", "-TERM", fmt.Sprint(e.inspectExec(t, sleeper.ID).Pid)).OK(t)
	harness.Eventually(t, func() error {
		if got := e.inspectExec(t, sleeper.ID); got.Running || *got.ExitCode != 143 {
			return fmt.Errorf("the killed exec is %+v", got)
		}
		return nil
	})

	waiter := e.command(t, "exec", id, "sh", "-c", "echo before; until test -e /go; do sleep 0.2; done; echo after; exec sleep 3600")
	lines := bufio.NewReader(ensure.Value(waiter.StdoutPipe()))
	must(t, waiter.Start())
	wantEqual(t, "before the pause", ensure.Value(lines.ReadString('\n')), "before\n")
	e.docker(t, "pause", id).OK(t)
	wantFailure(t, e.docker(t, "exec", id, "true"), "paused")
	e.docker(t, "unpause", id).OK(t)
	e.docker(t, "exec", id, "touch", "/go").OK(t)
	wantEqual(t, "after the pause", ensure.Value(lines.ReadString('\n')), "after\n")

	e.docker(t, "kill", id).OK(t)
	_ = waiter.Wait()
	wantEqual(t, "an exec of a killed container", waiter.ProcessState.ExitCode(), 137)
	wantFailure(t, e.docker(t, "exec", id, "true"), "is not running")
}
