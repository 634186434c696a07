package docker

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

func (e *endpoint) containerField(t *testing.T, name, format string) string {
	t.Helper()
	return e.docker(t, "container", "inspect", "--format", format, name).OK(t)
}

func (e *endpoint) wantState(t *testing.T, name, want string) {
	t.Helper()
	wantEqual(t, "the state of "+name, e.containerField(t, name, "{{.State.Status}} {{.State.ExitCode}}"), want)
}

func (e *endpoint) containerNames(t *testing.T, args ...string) string {
	t.Helper()
	return strings.Join(strings.Fields(e.docker(t, append([]string{"ps", "--format", "{{.Names}}"}, args...)...).OK(t)), " ")
}

func (e *endpoint) sandboxOfContainer(t *testing.T, name string) client.Sandbox {
	t.Helper()
	return ensure.Value(e.Client.Sandbox(harness.Context(t), e.containerField(t, name, "{{.NetworkSettings.SandboxID}}")))
}

func (e *endpoint) awaitLog(t *testing.T, name, want string) {
	t.Helper()
	harness.Eventually(t, func() error {
		if got := strings.Join(strings.Fields(e.docker(t, "logs", name).OK(t)), " "); got != want {
			return fmt.Errorf("the log is %q, want %q", got, want)
		}
		return nil
	})
}

func TestRunGivesAContainersStreamsAndExitCode(t *testing.T) {
	e, image := startEndpoint(t, client.RoleUser), busybox(t)
	e.docker(t, "pull", image).OK(t)
	cmd := e.command(t, "run", "--rm", "-i", "-u", "ann", "-w", "/new", "-e", "A=b", image, "sh", "-c", `cat; echo $A $PWD $(id -un) >&2; exit 7`)
	input := strings.Repeat(rand.Text(), 40_000)
	cmd.Stdin = strings.NewReader(input)
	if r := harness.Exec(t, cmd); r.Code != 7 || r.Stdout != input || r.Stderr != "b /new ann\n" {
		t.Errorf("got code %d, %d of %d bytes, and %q", r.Code, len(r.Stdout), len(input), r.Stderr)
	}
	missing := e.docker(t, "run", "--rm", image, "no-such-program")
	wantFailure(t, missing, "no-such-program")
	wantEqual(t, "the code of a missing program", missing.Code, 127)
	wantFailure(t, e.docker(t, "run", "-v", "/etc:/host", image, "true"), "bind mount of the local path /etc")
	wantEqual(t, "what is left", e.containerNames(t, "--all"), "")
}

func TestAContainersLife(t *testing.T) {
	testsize.OnlyFull(t, "it takes a container through every state")
	e, image := startEndpoint(t, client.RoleUser), busybox(t)
	const script = `trap "echo usr1" USR1; trap "echo bye; exit 3" TERM; echo up; echo run >> /runs; while :; do sleep 1000 & wait; done`
	id := e.docker(t, "create", "--name", "life", "--label", "job=7", image, "sh", "-c", script).OK(t)
	e.wantState(t, id[:12], "created 0")
	wantFailure(t, e.docker(t, "exec", "life", "true"), "is not running")
	e.docker(t, "start", "life").OK(t)
	e.docker(t, "start", "life").OK(t)
	e.awaitLog(t, "life", "up")
	e.docker(t, "exec", "-d", "life", "setsid", "sleep", "2000").OK(t)
	wantFailure(t, e.docker(t, "rm", "life"), "container is running")

	// A follower and a waiter outlast a pause, which frees the VM.
	follower, waiter := e.command(t, "logs", "--follow", "life"), e.command(t, "wait", "life")
	followed := bufio.NewReader(ensure.Value(follower.StdoutPipe()))
	var code strings.Builder
	waiter.Stdout = &code
	must(t, follower.Start())
	must(t, waiter.Start())
	wantEqual(t, "the first line", ensure.Value(followed.ReadString('\n')), "up\n")
	e.docker(t, "pause", "life").OK(t)
	wantEqual(t, "the sandbox", e.sandboxOfContainer(t, "life").State, client.SandboxPaused)
	wantEqual(t, "the paused", e.containerNames(t, "--filter", "status=paused"), "life")
	wantFailure(t, e.docker(t, "exec", "life", "true"), "is paused")
	e.docker(t, "unpause", "life").OK(t)
	e.docker(t, "kill", "--signal", "USR1", "life").OK(t)
	e.awaitLog(t, "life", "up usr1")
	e.docker(t, "stop", "--timeout", "-1", "life").OK(t)
	wantEqual(t, "the rest of the log", string(ensure.Value(io.ReadAll(followed))), "usr1\nbye\n")
	must(t, follower.Wait())
	must(t, waiter.Wait())
	wantEqual(t, "the awaited code", code.String(), "3\n")

	// All of this outlives the endpoint. No process is left, and the files are.
	ensure.Value(e.Client.SetTimeout(harness.Context(t), e.sandboxOfContainer(t, "life").ID, client.TimeoutRequest{TimeoutSeconds: 3600}))
	e.kill()
	e.start(t)
	e.wantState(t, "life", "exited 3")
	harness.Eventually(t, func() error {
		if sb := e.sandboxOfContainer(t, "life"); !sb.AutoPause || time.Until(sb.Deadline) < 23*time.Hour {
			return fmt.Errorf("the new endpoint has not renewed the deadline of %+v", sb)
		}
		return nil
	})
	wantEqual(t, "the tail", e.docker(t, "logs", "--tail", "2", "life").OK(t), "usr1\nbye")
	wantEqual(t, "the running", e.containerNames(t), "")
	wantEqual(t, "by filters", e.containerNames(t, "-a", "-f", "label=job=7", "-f", "exited=3", "-f", "name=^/li", "-f", "ancestor="+image), "life")
	wantEqual(t, "by another label", e.containerNames(t, "-a", "-f", "label=job=8"), "")
	wantEqual(t, "processes and runs", e.Attach(t, e.sandboxOfContainer(t, "life")).Sh(t, "pidof sleep; cat /runs"), "run")
	wantFailure(t, e.docker(t, "kill", "life"), "is not running")

	e.docker(t, "start", "life").OK(t)
	e.awaitLog(t, "life", "up usr1 bye up")
	e.docker(t, "restart", "--timeout", "-1", "life").OK(t)
	e.awaitLog(t, "life", "up usr1 bye up bye up")
	e.docker(t, "pause", "life").OK(t)
	e.docker(t, "kill", "life").OK(t)
	e.wantState(t, "life", "exited 137")
	e.docker(t, "container", "prune", "--force").OK(t)
	wantFailure(t, e.docker(t, "start", id), "No such container")
}

func TestNamesAreUniqueAndRemovalIsAutomatic(t *testing.T) {
	testsize.OnlyFull(t, "it runs two endpoints")
	endpoints, image := []*endpoint{startEndpoint(t, client.RoleUser), startEndpoint(t, client.RoleUser)}, busybox(t)
	e := endpoints[0]
	e.docker(t, "pull", image).OK(t)
	body := fmt.Sprintf(`{"Image": %q, "Cmd": ["sh", "-c", "until rm /end; do sleep 0.2; done"], "HostConfig": {"AutoRemove": true}}`, image)
	statuses := make([]int, 6)
	var creates sync.WaitGroup
	for i := range statuses {
		creates.Go(func() {
			statuses[i], _ = endpoints[i%2].call(t, http.MethodPost, "/containers/create?name=one", strings.NewReader(body))
		})
	}
	creates.Wait()
	if text := fmt.Sprint(statuses); strings.Count(text, "201") != 1 || strings.Count(text, "409") != len(statuses)-1 {
		t.Fatalf("the creates got %s", text)
	}

	// A restart does not remove it, and a stop has by the time it returns.
	e.docker(t, "start", "one").OK(t)
	e.docker(t, "restart", "one").OK(t)
	e.wantState(t, "one", "running 0")
	e.docker(t, "stop", "one").OK(t)
	status, reply := e.call(t, http.MethodPost, "/containers/create?name=one", strings.NewReader(body))
	wantEqual(t, "a create with the freed name: "+reply, status, http.StatusCreated)

	// A client that is attached to a container that another endpoint removes gets the code of a kill.
	attached := e.command(t, "run", "--rm", "--name", "two", image, "sh", "-c", "echo up; exec sleep 1000")
	output := bufio.NewReader(ensure.Value(attached.StdoutPipe()))
	must(t, attached.Start())
	ensure.Value(output.ReadString('\n'))
	endpoints[1].docker(t, "rm", "--force", "two").OK(t)
	wantEqual(t, "the attached client's end", fmt.Sprint(attached.Wait()), "exit status 137")

	// An endpoint that comes back removes what has ended without it.
	e.docker(t, "start", "one").OK(t)
	sb := e.sandboxOfContainer(t, "one")
	e.kill()
	must(t, e.Attach(t, sb).Agent.WriteFile(harness.Context(t), "", "/end", strings.NewReader("")))
	e.start(t)
	harness.Eventually(t, func() error {
		if _, err := e.Client.Sandbox(harness.Context(t), sb.ID); err == nil {
			return fmt.Errorf("sandbox %s is still there", sb.ID)
		}
		return nil
	})
}

func TestOptionsShapeTheContainersMachine(t *testing.T) {
	testsize.OnlyFull(t, "it boots a machine of another size")
	e, image := startEndpoint(t, client.RoleUser), busybox(t)
	const script = `echo $(nproc) $(hostname) $HOSTNAME $(grep -w db /etc/hosts) $(cat /proc/sys/net/core/somaxconn) $(stat -fc %T /scratch) ` +
		`$(df -m /dev/shm | awk 'END {print $2}') $(ls -d /data); tail /dev/zero`
	r := e.docker(t, "run", "--name", "shaped", "--cpus", "0.5", "--memory", "160m", "--network", "none", "--privileged", "--cap-add", "SYS_ADMIN",
		"--hostname", "box", "--add-host", "db:10.1.2.3", "--sysctl", "net.core.somaxconn=77", "--tmpfs", "/scratch", "--shm-size", "9m", "-v", "/data",
		image, "sh", "-c", script)
	wantEqual(t, "the machine", r.Stdout, "1 box box 10.1.2.3 db 77 tmpfs 9 /data\n")
	wantFailure(t, r, "rounded up to 1")
	wantEqual(t, "the end", e.containerField(t, "shaped", "{{.State.ExitCode}} {{.State.OOMKilled}}"), "137 true")
	if sb := e.sandboxOfContainer(t, "shaped"); sb.CPUCount != 1 || sb.MemoryMB != 160 || !sb.Egress.NoInternet {
		t.Errorf("the sandbox is %+v", sb)
	}
}

func TestAContainerOnATerminalCanBeResizedAndLeft(t *testing.T) {
	testsize.OnlyFull(t, "it talks to a shell")
	e, image := startEndpoint(t, client.RoleUser), busybox(t)
	cmd := e.command(t, "run", "-it", "--name", "tty", image, "sh", "-c", `while stty size; echo $TERM; read line; do :; done`)
	terminal := ensure.Value(pty.StartWithSize(cmd, &pty.Winsize{Rows: 31, Cols: 97}))
	defer terminal.Close()
	lines := bufio.NewScanner(terminal)
	await := func(want string) {
		t.Helper()
		for lines.Scan() {
			if strings.TrimSpace(lines.Text()) == want {
				return
			}
		}
		t.Fatalf("the terminal never showed %q", want)
	}
	await("31 97")
	await("xterm")
	ensure.Value(terminal.WriteString("\x10\x11"))
	_ = cmd.Wait() // releases of the CLI differ in their code after a detach
	e.wantState(t, "tty", "running 0")

	status, reply := e.call(t, http.MethodPost, "/containers/tty/resize?h=5&w=50", nil)
	wantEqual(t, "a resize: "+reply, status, http.StatusOK)
	sb := e.Attach(t, e.sandboxOfContainer(t, "tty"))
	must(t, sb.Agent.SendInput(harness.Context(t), ensure.Value(sb.Agent.Entrypoint(harness.Context(t))).PID, []byte("\n")))
	e.awaitLog(t, "tty", "31 97 xterm 5 50 xterm")
}
