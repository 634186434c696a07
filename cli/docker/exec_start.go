package docker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// Exit codes of an exec that did not end by itself.
const (
	exitLost         = 125 // the endpoint cannot tell how it ended
	exitCannotInvoke = 126
	exitNotFound     = 127
)

const (
	// inputBytes is the most input that one call to the guest carries.
	inputBytes = 256 << 10
	// rejoinInterval is the time between looks at a container that is paused, or out of reach.
	rejoinInterval = 250 * time.Millisecond
	// rejoinTimeout is how long an exec outlasts a container that should answer and does not.
	rejoinTimeout = time.Minute
)

// commandIsGone reports whether the agent refused a call because the command has ended, or wants no more input.
func commandIsGone(err error) bool {
	return errors.Is(err, envd.NotFound) || errors.Is(err, envd.FailedPrecondition)
}

func (x *execs) start(r *engine.Request) error {
	var options container.ExecStartRequest
	if err := r.Decode(&options); err != nil {
		return err
	}
	e, err := x.find(r)
	if err != nil {
		return err
	}
	x.mu.Lock()
	again := isClosed(e.begun)
	if !again {
		close(e.begun)
		e.expiry.Stop()
	}
	x.mu.Unlock()
	if again {
		return engine.Errorf(http.StatusConflict, "exec command %s is already running, or has already run", e.id)
	}

	command := e.command
	if command.Stdin = e.request.AttachStdin && !options.Detach; e.request.Tty {
		command.PTY = new(engine.ConsoleSize(*cmp.Or(options.ConsoleSize, e.request.ConsoleSize, &[2]uint{24, 80})))
	}
	// The command's stream outlives the request, so that its exit code is known even if the client leaves.
	ctx, abort := context.WithCancelCause(x.life)
	stream, err := e.container.Agent.Start(ctx, command)
	if err != nil {
		abort(nil)
		return x.refuseStart(r, e, options, err)
	}
	e.pid = stream.PID
	close(e.started)

	if options.Detach {
		go func() {
			defer abort(nil)
			_ = x.follow(ctx, e, stream, nil, nil) // the exit code tells of it
		}()
		return r.Status(http.StatusOK)
	}
	defer abort(nil)
	conn, err := r.Hijack(options.Tty)
	if err != nil {
		_ = x.follow(ctx, e, stream, nil, nil)
		return err
	}
	defer conn.Close()
	if command.Stdin {
		go func() {
			if err := e.feed(ctx, conn.Stdin); errors.Is(err, errDetached) {
				conn.Close()
			} else if err != nil {
				abort(err)
			}
		}()
	}
	if err := x.follow(ctx, e, stream, attached(conn.Stdout, e.request.AttachStdout), attached(conn.Stderr, e.request.AttachStderr)); err != nil {
		conn.Fail(err)
	}
	return nil
}

// refuseStart answers a start that failed. Docker reports what is wrong with the command itself in the output.
func (x *execs) refuseStart(r *engine.Request, e *exec, options container.ExecStartRequest, err error) error {
	code := exitCannotInvoke
	if text := err.Error(); strings.Contains(text, "not found") || strings.Contains(text, "no such file") {
		code = exitNotFound
	}
	e.end(code)
	close(e.started)
	switch {
	case errors.Is(err, envd.FailedPrecondition):
		return notRunning(e.container)
	case !errors.Is(err, envd.InvalidArgument) && !errors.Is(err, envd.Unauthenticated):
		return x.containers.explain(r.Context(), e.container, err)
	case options.Detach:
		return err
	}
	conn, hijackErr := r.Hijack(options.Tty)
	if hijackErr != nil {
		return err
	}
	defer conn.Close()
	_, _ = fmt.Fprintf(conn.Stdout, "exec failed: %v\r\n", err)
	return nil
}

func (e *exec) end(code int) {
	e.exitCode = code
	close(e.ended)
	e.expiry.Reset(execKeptFor)
}

// attached returns a writer for a stream that the client asked for. A client that has gone does not hold the command up.
func attached(w io.Writer, wanted bool) io.Writer {
	if !wanted {
		return nil
	}
	return forgivingWriter{w}
}

type forgivingWriter struct{ w io.Writer }

func (f forgivingWriter) Write(p []byte) (int, error) {
	_, _ = f.w.Write(p)
	return len(p), nil
}

// follow copies the command's output until its end, which it records. It carries on after a pause of
// the container, or a broken connection. After an error, the output or the exit code is not the command's whole.
func (x *execs) follow(ctx context.Context, e *exec, stream *envd.Stream, stdout, stderr io.Writer) error {
	for {
		exit, err := stream.Wait(stdout, stderr)
		if err == nil {
			e.end(exit.ShellCode())
			return nil
		}
		if errors.Is(err, envd.Unavailable) {
			stream, err = x.rejoin(ctx, e, stream.Offset)
		}
		switch {
		case errors.Is(err, client.ErrNotFound): // the container was removed
			e.end(codeKilled)
			return nil
		case err != nil:
			e.end(exitLost)
			return fmt.Errorf("lost the exec in container %.12s: %w", e.container.ID, err)
		}
	}
}

// rejoin returns the command's stream from an offset on, as soon as the container runs.
func (x *execs) rejoin(ctx context.Context, e *exec, offset int64) (*envd.Stream, error) {
	for giveUp := time.Now().Add(rejoinTimeout); ; {
		sb, err := x.api.Sandbox(ctx, e.container.Sandbox.ID)
		switch {
		case errors.Is(err, client.ErrNotFound):
			return nil, err
		case err != nil:
		case sb.State == client.SandboxEnded:
			return nil, errors.New(describeEnd(sb.End))
		case sb.State == client.SandboxPaused && !sb.Dozing:
			giveUp = time.Now().Add(rejoinTimeout)
		default:
			var stream *envd.Stream
			if stream, err = e.container.Agent.ConnectAt(ctx, envd.Selector{PID: e.pid}, offset); !errors.Is(err, envd.Unavailable) {
				return stream, err
			}
		}
		if err != nil && time.Now().After(giveUp) {
			return nil, err
		}
		if !await.Sleep(ctx, rejoinInterval) {
			return nil, context.Cause(ctx)
		}
	}
}

// feed copies the client's input to the command. If some of it cannot be delivered, it kills the
// command, which would otherwise take a part for the whole. It returns errDetached at the detach keys.
func (e *exec) feed(ctx context.Context, stdin io.Reader) error {
	agent, buf := e.container.Agent, make([]byte, inputBytes)
	detach := detacher{keys: e.detachKeys}
	for {
		n, readErr := stdin.Read(buf)
		data, detached := buf[:n], false
		if e.request.Tty {
			data, detached = detach.filter(data)
		}
		var err error
		if len(data) > 0 {
			err = agent.SendInput(ctx, e.pid, data)
		}
		if err == nil && readErr != nil && !e.request.Tty {
			err = agent.CloseStdin(ctx, e.pid)
		}
		switch {
		case commandIsGone(err), isClosed(e.ended):
			_, _ = io.Copy(io.Discard, stdin) // a client that cannot write may never get to read
			return nil
		case err != nil:
			_ = agent.Signal(ctx, e.pid, envd.SIGKILL) // the guest may be out of reach
			return fmt.Errorf("send its input: %w", err)
		case detached:
			return errDetached
		case readErr != nil:
			return nil
		}
	}
}
