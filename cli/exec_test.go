package cli_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/warren-vm/warren/internal/contract/envd"
)

// fakeSandbox serves a running sandbox whose one command is cat: it echoes its input, exits with 7
// at the end of it or at Ctrl-D, dies of any signal, and prints each new size of its terminal.
func fakeSandbox(t *testing.T) <-chan envd.StartRequest {
	t.Helper()
	started, events := make(chan envd.StartRequest, 1), make(chan envd.ProcessEvent, 64)
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/warren/") {
			fmt.Fprint(w, `{"id":"s1","state":"running","access_token":"secret"}`)
			return
		}
		if r.Header.Get("E2b-Sandbox-Id") != "s1" || r.Header.Get("X-Access-Token") != "secret" || r.Header.Get("X-API-Key") != "" {
			t.Errorf("%s has the headers %v", r.URL, r.Header)
		}
		body, _ := io.ReadAll(r.Body)
		if r.URL.Path == envd.PathStart {
			var req envd.StartRequest
			if err := json.Unmarshal(body[5:], &req); err != nil {
				t.Error(err)
			}
			started <- req
			stream(w, r, events)
			return
		}
		var req struct {
			Input  envd.Input
			Signal int
			PTY    envd.PTY
		}
		if err := json.Unmarshal(body, &req); err != nil {
			t.Error(err)
		}
		switch {
		case r.URL.Path == envd.PathCloseStdin, string(req.Input.Stdin) == "\x04":
			events <- envd.ProcessEvent{Data: &envd.Output{Stderr: []byte("bye")}}
			events <- envd.ProcessEvent{End: &envd.Exit{Code: 7, Exited: true, Status: "exit status 7", Error: "exit status 7"}}
		case r.URL.Path == envd.PathSendInput:
			events <- envd.ProcessEvent{Data: &envd.Output{Stdout: req.Input.Stdin}}
		case r.URL.Path == envd.PathSendSignal:
			events <- envd.ProcessEvent{End: &envd.Exit{Code: -1, Status: "signal: " + syscall.Signal(req.Signal).String()}}
		case r.URL.Path == envd.PathUpdate:
			events <- envd.ProcessEvent{Data: &envd.Output{PTY: fmt.Appendf(nil, "size %v", req.PTY.Size)}}
		}
		fmt.Fprint(w, "{}")
	})
	return started
}

func stream(w http.ResponseWriter, r *http.Request, events <-chan envd.ProcessEvent) {
	for event := (envd.ProcessEvent{Start: &envd.Selector{PID: 42}}); ; {
		payload, _ := json.Marshal(envd.ProcessResponse{Event: event})
		_, _ = w.Write(envd.AppendFrame(nil, 0, payload))
		_ = http.NewResponseController(w).Flush()
		if event.End != nil {
			return
		}
		select {
		case event = <-events:
		case <-r.Context().Done():
			return
		}
	}
}

func program(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Env = append(os.Environ(), "CLI_TEST_PROGRAM=1")
	return cmd
}

func expect(t *testing.T, r *bufio.Reader, want string) {
	t.Helper()
	for got := ""; !strings.HasSuffix(got, want); {
		b, err := r.ReadByte()
		if err != nil {
			t.Fatalf("got %q and %v, want %q", got, err, want)
		}
		got += string(b)
	}
}

func TestExecPassesArgumentsInputAndExitCode(t *testing.T) {
	started := fakeSandbox(t)
	input := strings.Repeat("\x00\xff\x1b binary\n", 60_000)
	o := warren(t, input, "exec", "-e", "A=b", "-w", "/tmp", "s1", "--", "cat", "$HOME; two words", "", "--help", "-o", "--")
	if o.code != 7 || o.stdout != input || o.stderr != "bye" {
		t.Errorf("got the code %d, %d of %d bytes, and %q", o.code, len(o.stdout), len(input), o.stderr)
	}
	want := envd.ProcessConfig{Cmd: "cat", Args: []string{"$HOME; two words", "", "--help", "-o", "--"}, Envs: map[string]string{"A": "b"}, Cwd: "/tmp"}
	if got := <-started; !reflect.DeepEqual(got.Process, want) || got.PTY != nil {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestExecPassesSignalsOn(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		fakeSandbox(t)
		cmd := program(t, "exec", "s1", "cat")
		stdin, _ := cmd.StdinPipe()
		stdout, _ := cmd.StdoutPipe()
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		fmt.Fprint(stdin, "running")
		expect(t, bufio.NewReader(stdout), "running")
		if err := cmd.Process.Signal(sig); err != nil {
			t.Fatal(err)
		}
		// A process that the signal had killed would have no exit code.
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 128+int(sig) {
			t.Errorf("%v: got %v", sig, err)
		}
	}
}

func TestExecSaysWhyASandboxCannotRunIt(t *testing.T) {
	answer(t, 200, `{"id":"s1","state":"paused"}`)
	warren(t, "", "exec", "s1", "true").wantFailure(t, 125, "warren resume s1")

	var broken atomic.Bool
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == envd.PathStart:
			broken.Store(true)
			panic(http.ErrAbortHandler)
		case broken.Load():
			fmt.Fprint(w, `{"id":"s1","state":"ended","end":{"cause":"workload","reason":"Kernel panic"}}`)
		default:
			fmt.Fprint(w, `{"id":"s1","state":"running"}`)
		}
	})
	warren(t, "", "exec", "s1", "true").wantFailure(t, 125, "workload: Kernel panic")
}

// onTerminal prepares the program on a new terminal of 100 by 30.
func onTerminal(t *testing.T, args ...string) (cmd *exec.Cmd, keyboard, tty *os.File) {
	t.Helper()
	keyboard, tty, err := pty.Open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = keyboard.Close(), tty.Close() })
	if err := pty.Setsize(keyboard, &pty.Winsize{Cols: 100, Rows: 30}); err != nil {
		t.Fatal(err)
	}
	cmd = program(t, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = tty, tty, tty
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	return cmd, keyboard, tty
}

func TestStartAttachesATerminal(t *testing.T) {
	started := fakeSandbox(t)
	cmd, keyboard, tty := onTerminal(t, "start")
	before, _ := term.GetState(int(tty.Fd()))
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	if got := <-started; got.PTY == nil || got.PTY.Size != (envd.Size{Cols: 100, Rows: 30}) {
		t.Fatalf("got %+v", got)
	}
	screen := bufio.NewReader(keyboard)
	if err := pty.Setsize(keyboard, &pty.Winsize{Cols: 90, Rows: 20}); err != nil {
		t.Fatal(err)
	}
	expect(t, screen, "size {90 20}") // output is copied only once the terminal is raw
	fmt.Fprint(keyboard, "\x03")
	expect(t, screen, "\x03")
	fmt.Fprint(keyboard, "\x04")
	expect(t, screen, "warren connect s1")
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 7 {
		t.Errorf("got %v", err)
	}
	if after, _ := term.GetState(int(tty.Fd())); !reflect.DeepEqual(before, after) {
		t.Error("the terminal was not restored")
	}
}

func TestStartPrintsTheIDWhenDetachedOrCaptured(t *testing.T) {
	fakeSandbox(t)
	cmd, keyboard, _ := onTerminal(t, "start", "--detach")
	if err := cmd.Run(); err != nil {
		t.Fatal(err)
	}
	expect(t, bufio.NewReader(keyboard), "s1\r\n")

	cmd, _, _ = onTerminal(t, "start")
	cmd.Stdout = nil
	if out, err := cmd.Output(); err != nil || string(out) != "s1\n" {
		t.Errorf("got %q, %v", out, err)
	}
}
