package docker

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// execKeptFor is how long the record of an exec lasts before its start, and after its end.
const execKeptFor = 15 * time.Minute

// execs serves the routes of exec. Its records are in memory, as Docker's are.
type execs struct {
	*Server
	mu   sync.Mutex
	byID map[string]*exec
}

// exec is a command in a container, from its creation until a while after its end.
type exec struct {
	id        string
	container *box
	request   container.ExecCreateRequest
	command   envd.Command
	// detachKeys end a terminal's attachment, and leave the command running.
	detachKeys []byte
	// expiry forgets the record. Only the first start stops it.
	expiry *time.Timer
	// begun is closed at the start, and started once that has succeeded or failed. ended is closed
	// once exitCode is set.
	begun, started, ended chan struct{}
	pid, exitCode         int
}

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (x *execs) routes() []engine.Route {
	return []engine.Route{
		{Method: http.MethodPost, Path: "/containers/{name:.+}/exec", Serve: x.create},
		{Method: http.MethodPost, Path: "/exec/{id}/start", Serve: x.start},
		{Method: http.MethodPost, Path: "/exec/{id}/resize", Serve: x.resize},
		{Method: http.MethodGet, Path: "/exec/{id}/json", Serve: x.inspect},
	}
}

func (x *execs) create(r *engine.Request) error {
	e := &exec{
		id:    fmt.Sprintf("%x", sha256.Sum256([]byte(rand.Text()))),
		begun: make(chan struct{}), started: make(chan struct{}), ended: make(chan struct{}),
	}
	if err := r.Decode(&e.request); err != nil {
		return err
	}
	if len(e.request.Cmd) == 0 {
		return engine.Invalid("No exec command specified")
	}
	if dir := e.request.WorkingDir; dir != "" && !path.IsAbs(dir) {
		return engine.Invalid("the working directory %.200q is invalid, it needs to be an absolute path", dir)
	}
	var err error
	if e.detachKeys, err = parseDetachKeys(cmp.Or(e.request.DetachKeys, defaultDetachKeys)); err != nil {
		return err
	}
	if e.container, err = x.containers.find(r.Context(), r.Param("name")); err != nil {
		return err
	}
	if err := x.containers.needRunning(r.Context(), e.container); err != nil {
		return err
	}
	if e.command, err = x.commandOf(r.Context(), e.container, e.request); err != nil {
		return err
	}
	x.mu.Lock()
	x.byID[e.id] = e
	e.expiry = time.AfterFunc(execKeptFor, func() { x.forget(e) })
	x.mu.Unlock()
	return r.JSON(http.StatusCreated, container.ExecCreateResponse{ID: e.id})
}

func (x *execs) commandOf(ctx context.Context, c *box, req container.ExecCreateRequest) (envd.Command, error) {
	command := envd.Command{
		Cmd: req.Cmd[0], Args: req.Cmd[1:], Env: map[string]string{}, InEntrypoint: true,
		User: cmp.Or(req.User, c.Config.User, "0"), Cwd: cmp.Or(req.WorkingDir, c.Config.WorkingDir, "/"),
	}
	if req.Tty {
		command.Env["TERM"] = "xterm"
	}
	for _, pair := range req.Env {
		name, value, hasValue := strings.Cut(pair, "=")
		if hasValue {
			command.Env[name] = value
			continue
		}
		// A bare name asks for the variable to be unset, and it almost always is.
		env, err := x.containers.env(ctx, c)
		if err != nil {
			return command, err
		}
		if _, isSet := env[name]; isSet {
			return command, engine.Unsupported(fmt.Sprintf("unsetting the container's variable %.100q for one exec", name), "Run the command with env -u.")
		}
		delete(command.Env, name)
	}
	return command, nil
}

func (x *execs) forget(e *exec) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.byID, e.id)
}

func (x *execs) find(r *engine.Request) (*exec, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if e := x.byID[r.Param("id")]; e != nil {
		return e, nil
	}
	return nil, engine.Errorf(http.StatusNotFound, "No such exec instance: %.100s", r.Param("id"))
}

func (x *execs) inspect(r *engine.Request) error {
	e, err := x.find(r)
	if err != nil {
		return err
	}
	req := e.request
	reply := container.ExecInspectResponse{
		ID: e.id, ContainerID: e.container.ID, OpenStdin: req.AttachStdin, OpenStdout: req.AttachStdout, OpenStderr: req.AttachStderr,
		ProcessConfig: &container.ExecProcessConfig{Tty: req.Tty, Entrypoint: req.Cmd[0], Arguments: req.Cmd[1:], Privileged: &req.Privileged, User: cmp.Or(req.User, e.container.Config.User)},
	}
	if isClosed(e.begun) {
		// Clients signal the PID that they are told, so a running exec must never show 0.
		if err := e.awaitStart(r.Context()); err != nil {
			return err
		}
		if reply.Pid, reply.Running = e.pid, !isClosed(e.ended); !reply.Running {
			reply.ExitCode = &e.exitCode
		}
	}
	return r.JSON(http.StatusOK, reply)
}

func (e *exec) awaitStart(ctx context.Context) error {
	select {
	case <-e.started:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (x *execs) resize(r *engine.Request) error {
	size, err := r.TerminalSize()
	if err != nil {
		return err
	}
	e, err := x.find(r)
	if err != nil {
		return err
	}
	// A client may send this before its start has arrived.
	ctx, cancel := context.WithTimeoutCause(r.Context(), 10*time.Second, engine.Errorf(http.StatusConflict, "exec %s has not started", e.id))
	defer cancel()
	if err := e.awaitStart(ctx); err != nil {
		return err
	}
	if !isClosed(e.ended) {
		if err := e.container.Agent.Resize(r.Context(), e.pid, size); err != nil && !commandIsGone(err) {
			return x.containers.explain(r.Context(), e.container, err)
		}
	}
	return r.Status(http.StatusOK)
}
