package agent_test

import (
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agent/process"
	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/testnet"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestCommandReportsBothOutputsAndItsExit(t *testing.T) {
	g := newGuest(t)
	var stdout, stderr strings.Builder
	exit, err := g.Run(g.ctx, sh("echo out; echo err >&2; exit 3"), &stdout, &stderr)
	ensure.NoError(t, err)
	equal(t, stdout.String()+"|"+stderr.String(), "out\n|err\n")
	equal(t, exit, envd.Exit{Code: 3, Exited: true, Status: "exit status 3", Error: "exit status 3"})
}

func TestStartSpeaksTheWireFormat(t *testing.T) {
	g := newGuest(t)
	request := map[string]any{"unknown": 1, "process": map[string]any{"cmd": "sh", "args": []string{"-c", "read x; echo $x"}}, "tag": "t"}
	next := g.stream(envd.PathStart, []any{request}, envd.HeaderKeepalive, "1")
	contains(t, next(), `{"event":{"start":{"pid":`)
	equal(t, next(), `{"event":{"keepalive":{}}}`) // an absent "stdin" left it open, so the command waits
	call[envd.Empty](g, envd.PathSendInput, envd.InputRequest{Process: envd.Selector{Tag: "t"}, Input: envd.Input{Stdin: []byte("hi\n")}})
	for _, want := range []string{`{"event":{"data":{"stdout":"aGkK"}}}`, `{"event":{"end":{"exitCode":0,"exited":true,"status":"exit status 0"}}}`, `{}`} {
		got := next()
		for strings.Contains(got, "keepalive") {
			got = next()
		}
		equal(t, got, want)
	}
}

func TestBurstBeforeExitIsDeliveredWhole(t *testing.T) {
	g := newGuest(t)
	data := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(data)
	write(t, g.path("data"), string(data))
	copies := testsize.Pick(5, 25)
	want, got := sha256.New(), sha256.New()
	for range copies {
		want.Write(data)
	}
	exit, err := g.Run(g.ctx, sh("cat"+strings.Repeat(" data", copies)+"; exit 7"), got, nil)
	ensure.NoError(t, err)
	equal(t, exit.Code, 7)
	equal(t, fmt.Sprintf("%x", got.Sum(nil)), fmt.Sprintf("%x", want.Sum(nil)))
}

func TestConcurrentCommandsKeepTheirOwnResults(t *testing.T) {
	g := newGuest(t)
	var all sync.WaitGroup
	for i := range 40 {
		all.Go(func() {
			var stdout strings.Builder
			exit, err := g.Run(g.ctx, sh(fmt.Sprintf("printf %d; exit %[1]d", i)), &stdout, nil)
			if err != nil || exit.Code != i || stdout.String() != fmt.Sprint(i) {
				t.Errorf("command %d: %q, %+v, %v", i, stdout.String(), exit, err)
			}
		})
	}
	all.Wait()
	equal(t, len(g.running()), 0)
}

func TestCommandBeatsSandboxBeatsUserInTheEnvironment(t *testing.T) {
	g := newGuest(t)
	g.setDefaults(agentapi.Defaults{User: "me", Env: map[string]string{"A": "sandbox", "B": "sandbox", "LOGNAME": "sandbox", "PATH": "/usr/bin:/bin"}})
	got := g.output(envd.Command{Cmd: "env", Env: map[string]string{"B": `"é" $(x) %s`}})
	equal(t, got, "A=sandbox\nB=\"é\" $(x) %s\nHOME="+g.home+"\nLOGNAME=sandbox\nPATH=/usr/bin:/bin\nUSER=me\n")
}

func TestProfileScriptRestoresTheChosenPath(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("script"), process.ProfileScript)
	// The "-l" is only an argument of the script here, which keeps this machine's profile out of the test.
	cmd := envd.Command{Cmd: "/bin/sh", Args: []string{"-c", `PATH=/reset; . ./script; echo "$PATH"`, "-l"}, Env: map[string]string{"PATH": "/opt/a b:/bin"}}
	equal(t, g.output(cmd), "/opt/a b:/bin\n")
}

func TestWorkingDirectory(t *testing.T) {
	g := newGuest(t)
	equal(t, g.output(sh("pwd")), g.home+"\n")
	g.setDefaults(agentapi.Defaults{User: "me", Workdir: g.path("not/yet")})
	equal(t, g.output(sh("pwd")), g.path("not/yet")+"\n")
	equal(t, g.output(envd.Command{Cmd: "pwd", Cwd: "~/not"}), g.path("not")+"\n")
}

func TestCommandRunsAsTheUserWithItsGroups(t *testing.T) {
	testnet.Require(t)
	g := newGuest(t)
	for user, want := range map[string]string{
		"other": "4242 4243 4244 /\n", "777": "777 0 /\n", "777:extra": "777 4244 /\n",
		"other:others": "4242 4243 /\n", "4242:9": "4242 9 /\n", "other:": "4242 4243 4244 /\n",
	} {
		cmd := sh(`echo $(id -u) $(id -G) $(pwd) > /dev/stdout`) // opening it by name needs the pipe to be the user's
		cmd.User = user
		equal(t, g.output(cmd), want)
	}
}

func TestBadCommandsAreRefusedWithTheCause(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("plain"), "")
	for cause, cmd := range map[string]envd.Command{
		"is empty":          {},
		"not found in PATH": {Cmd: "no-such-program"},
		"no such file":      {Cmd: "/no/such/program"},
		"permission denied": {Cmd: g.path("plain")},
		"does not exist":    {Cmd: "true", Cwd: "missing"},
		"not a directory":   {Cmd: "true", Cwd: "plain"},
		"NUL":               {Cmd: "true", Args: []string{"a\x00b"}},
		`"A=B"`:             {Cmd: "true", Env: map[string]string{"A=B": "c"}},
		"128 KiB":           {Cmd: "true", Args: []string{strings.Repeat("x", 200<<10)}},
	} {
		_, err := g.Start(g.ctx, cmd)
		wantCode(t, err, envd.InvalidArgument)
		contains(t, fmt.Sprint(err), cause)
	}
	_, err := g.Start(g.ctx, envd.Command{Cmd: "true", User: "nobody-here"})
	wantCode(t, err, envd.Unauthenticated)
}

func TestStdinIsClosedUnlessAskedFor(t *testing.T) {
	g := newGuest(t)
	equal(t, g.output(envd.Command{Cmd: "cat"}), "")
	wantCode(t, g.SendInput(g.ctx, g.start(sh("sleep 1000")).PID, []byte("x")), envd.FailedPrecondition)
}

func TestInputLargerThanAPipeArrivesInOrder(t *testing.T) {
	g := newGuest(t)
	stream := g.start(envd.Command{Cmd: "sha256sum", Stdin: true})
	large := []byte(strings.Repeat("0123456789", 100_000))
	ensure.NoError(t, g.SendInput(g.ctx, stream.PID, large))
	next := g.stream(envd.PathStreamInput, []any{
		envd.StreamInputRequest{Start: &envd.ProcessRequest{Process: envd.Selector{PID: stream.PID}}},
		envd.StreamInputRequest{Data: &envd.InputRequest{Input: envd.Input{Stdin: []byte("a")}}},
		envd.StreamInputRequest{Keepalive: &envd.Empty{}},
		envd.StreamInputRequest{Data: &envd.InputRequest{Input: envd.Input{Stdin: []byte("b")}}},
	})
	equal(t, next()+next(), "{}{}")
	ensure.NoError(t, g.CloseStdin(g.ctx, stream.PID))
	got, _ := g.wait(stream)
	contains(t, got, fmt.Sprintf("%x", sha256.Sum256(append(large, "ab"...))))
}

func TestInputThatIsNeverReadTimesOut(t *testing.T) {
	g := newGuest(t)
	stream := g.start(envd.Command{Cmd: "sleep", Args: []string{"1000"}, Stdin: true})
	hurried := g.Client
	hurried.Header = map[string][]string{envd.HeaderTimeout: {"50"}}
	wantCode(t, hurried.SendInput(g.ctx, stream.PID, make([]byte, 2<<20)), envd.DeadlineExceeded)
}

func TestStreamInputNeedsAProcessFirst(t *testing.T) {
	g := newGuest(t)
	contains(t, g.stream(envd.PathStreamInput, []any{envd.StreamInputRequest{Data: &envd.InputRequest{}}})(), `"code":"invalid_argument"`)
}

func TestTerminalHasItsSizeAndCanBeResized(t *testing.T) {
	g := newGuest(t)
	cmd := sh("stty size > first; mv first ready; read x; cat ready; stty size < /dev/tty; exit 4")
	cmd.PTY = &envd.Size{Cols: 80, Rows: 24}
	stream := g.start(cmd)
	g.eventually("the command has read its size", func() bool { _, err := os.Stat(g.path("ready")); return err == nil })
	ensure.NoError(t, g.Resize(g.ctx, stream.PID, envd.Size{Cols: 100, Rows: 30}))
	wantCode(t, g.CloseStdin(g.ctx, stream.PID), envd.FailedPrecondition)
	ensure.NoError(t, g.SendInput(g.ctx, stream.PID, []byte("go\n")))
	got, exit := g.wait(stream)
	equal(t, got, "go\r\n24 80\r\n30 100\r\n")
	equal(t, exit.Code, 4)
}

func TestTerminalEndsWithItsProcessAndLosesNoOutput(t *testing.T) {
	g := newGuest(t)
	cmd := sh("trap '' HUP; cat <&2 >/dev/null & head -c 300000 /dev/zero")
	cmd.PTY = &envd.Size{Cols: 80, Rows: 24}
	equal(t, len(g.output(cmd)), 300000)
}

func TestListShowsRunningCommands(t *testing.T) {
	g := newGuest(t)
	equal(t, text(t, g.open("POST", envd.PathList, strings.NewReader("{}"), "Content-Type", "application/json").Body), "{\"processes\":[]}\n")
	stream := g.start(envd.Command{Cmd: "sleep", Args: []string{"1000"}, Env: map[string]string{"A": "b"}, Cwd: "/", Tag: "nap"})
	equal(t, fmt.Sprint(g.running()), fmt.Sprintf("[{%d nap {sleep [1000] map[A:b] /}}]", stream.PID))
	call[envd.Empty](g, envd.PathSendSignal, map[string]any{"process": envd.Selector{Tag: "nap"}, "signal": "SIGNAL_SIGTERM"})
	exit, err := stream.Wait(io.Discard, nil)
	ensure.NoError(t, err)
	equal(t, exit, envd.Exit{Code: -1, Status: "signal: terminated", Error: "signal: terminated"})
	equal(t, len(g.running()), 0)
	wantCode(t, g.Signal(g.ctx, stream.PID, envd.SIGKILL), envd.NotFound)
	wantCode(t, g.Signal(g.ctx, stream.PID, 0), envd.InvalidArgument)
}
