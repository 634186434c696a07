package docker

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// This file has the calls that change whether a container runs.

const defaultStopSeconds = 10

var entrypointProcess = envd.Selector{Tag: envd.EntrypointTag}

func (cs *containers) serveStart(r *engine.Request, c *box) error {
	var body map[string]any
	if err := r.Decode(&body); err != nil {
		return err
	}
	if len(body) > 0 {
		return engine.Invalid("starting container with non-empty request body was deprecated since API v1.22 and removed in v1.24")
	}
	if r.Query.Get("checkpoint") != "" {
		return engine.Unsupported("checkpoints", "Use docker pause, or `warren snapshot create`.")
	}
	switch err := cs.start(c, nil); {
	case errors.Is(err, envd.AlreadyExists):
		return r.Status(http.StatusNotModified)
	case err != nil:
		return err
	}
	return r.Status(http.StatusNoContent)
}

// start starts the container's process. With restart, it first stops one that runs. It goes on if its caller leaves.
func (cs *containers) start(c *box, restart *envd.StopRequest) error {
	setup, err := c.setup()
	if err != nil {
		return err
	}
	req := envd.EntrypointRequest{
		Entrypoint: new(append([]string{}, c.Config.Entrypoint...)), Cmd: c.Config.Cmd,
		// The guest's own defaults are not the container's if the image came from a commit.
		User: cmp.Or(c.Config.User, "0"), Cwd: cmp.Or(c.Config.WorkingDir, "/"),
		Stdin: c.Config.OpenStdin, EndsAll: true, Restart: restart, Setup: setup,
	}
	if c.Config.Tty {
		req.PTY = &envd.PTY{Size: engine.ConsoleSize(c.Host.ConsoleSize)}
	}
	c.turn.Lock()
	defer c.turn.Unlock()
	if err := cs.ports.open(c); err != nil {
		// The agent counts no failed start, so nothing else would end those who wait for one.
		if o, unknown := cs.look(cs.life, c); c.Host.AutoRemove && unknown == nil && !o.state().Running {
			return errors.Join(err, cs.remove(cs.life, c))
		}
		cs.noteStart(c, err)
		return err
	}
	_, err = c.Agent.StartEntrypoint(cs.life, req)
	c.noteRunning(err == nil)
	err = cs.explain(cs.life, c, err)
	cs.noteStart(c, err)
	if errors.Is(err, envd.InvalidArgument) {
		// Docker's CLI takes its exit code from these words.
		return engine.Invalid("unable to start container process: %s", strings.Replace(err.Error(), "not found in PATH", "executable file not found in $PATH", 1))
	}
	return err
}

// noteStart leaves what follows a start, or its failure, to the goroutine of watch. The caller holds the container's turn.
func (cs *containers) noteStart(c *box, err error) {
	c.startFailed = err != nil && engine.StatusOf(err) != http.StatusConflict // a paused container can still be started
	cs.watch(c)
}

// stopRequest reads the query of a stop or a restart.
func stopRequest(r *engine.Request, c *box) (req envd.StopRequest, err error) {
	seconds := int64(*cmp.Or(c.Config.StopTimeout, new(defaultStopSeconds)))
	if text := r.Query.Get("t"); text != "" {
		if seconds, err = strconv.ParseInt(text, 10, 32); err != nil {
			return req, engine.Invalid("the timeout %.40q is not a number of seconds", text)
		}
	}
	req.Grace = time.Duration(seconds) * time.Second
	req.Signal, err = parseSignal(cmp.Or(r.Query.Get("signal"), c.Config.StopSignal), envd.SIGTERM)
	return req, err
}

// awake makes a call to the guest. If that finds the container paused, it resumes the container and calls again.
func (cs *containers) awake(ctx context.Context, c *box, call func() error) error {
	err := call()
	if err == nil || !errors.Is(err, envd.Unavailable) && engine.StatusOf(err) != http.StatusConflict {
		return err
	}
	switch failure := cs.resume(ctx, c); {
	case failure == nil:
		err = call()
	case engine.StatusOf(failure) != http.StatusConflict:
		return failure
	}
	return cs.explain(ctx, c, err)
}

// stop returns once the container has ended. It reports whether it was running.
func (cs *containers) stop(ctx context.Context, c *box, req envd.StopRequest) (bool, error) {
	var resp envd.StopResponse
	release := c.hold() // or the container could be removed before the agent's answer
	err := cs.awake(ctx, c, func() (err error) {
		resp, err = c.Agent.StopEntrypoint(ctx, req)
		return err
	})
	release()
	c.noteRunning(false)
	if engine.StatusOf(err) == http.StatusConflict {
		if sb, _ := cs.sandbox(ctx, c); sb.End != nil { // else it is still paused, as err says
			return false, nil
		}
	}
	if err == nil && resp.WasRunning {
		cs.settleSoon(ctx, c)
	}
	return resp.WasRunning, err
}

func (cs *containers) serveStop(r *engine.Request, c *box) error {
	req, err := stopRequest(r, c)
	if err != nil {
		return err
	}
	wasRunning, err := cs.stop(r.Context(), c, req)
	switch {
	case err != nil:
		return err
	case !wasRunning:
		return r.Status(http.StatusNotModified)
	}
	return r.Status(http.StatusNoContent)
}

func (cs *containers) serveRestart(r *engine.Request, c *box) error {
	req, err := stopRequest(r, c)
	if err != nil {
		return err
	}
	if err := cs.awake(r.Context(), c, func() error { return cs.start(c, &req) }); err != nil {
		return err
	}
	return r.Status(http.StatusNoContent)
}

func (cs *containers) serveKill(r *engine.Request, c *box) error {
	ctx := r.Context()
	signal, err := parseSignal(r.Query.Get("signal"), envd.SIGKILL)
	if err != nil {
		return err
	}
	var wasRunning bool
	if signal == envd.SIGKILL {
		wasRunning, err = cs.stop(ctx, c, envd.StopRequest{Signal: signal})
	} else {
		release := c.hold() // or the signal could have the container removed before the agent's answer
		err = cs.awake(ctx, c, func() error {
			return c.Agent.Call(ctx, envd.PathSendSignal, "", envd.SignalRequest{Process: entrypointProcess, Signal: signal}, &envd.Empty{})
		})
		release()
		if wasRunning = !errors.Is(err, envd.NotFound); !wasRunning {
			err = nil
		}
	}
	switch {
	case err != nil:
		return err
	case !wasRunning:
		return engine.Errorf(http.StatusConflict, "cannot kill container: %s: %v", c.Name, notRunning(c))
	}
	return r.Status(http.StatusNoContent)
}

func (cs *containers) servePause(r *engine.Request, c *box) error {
	o, err := cs.look(r.Context(), c)
	switch {
	case err != nil:
		return err
	case o.paused:
		return engine.Errorf(http.StatusConflict, "container %s is already paused", c.ID)
	case !o.Running():
		return notRunning(c)
	}
	_, err = cs.api.Pause(r.Context(), c.Sandbox.ID, client.PauseRequest{})
	if c.noteRunning(false); err != nil {
		return cs.explainMissing(c, err)
	}
	return r.Status(http.StatusNoContent)
}

func (cs *containers) serveUnpause(r *engine.Request, c *box) error {
	if err := cs.resume(r.Context(), c); err != nil {
		return err
	}
	return r.Status(http.StatusNoContent)
}

// resume is an error unless the container was paused.
func (cs *containers) resume(ctx context.Context, c *box) error {
	sb, err := cs.sandbox(ctx, c)
	if err != nil {
		return err
	}
	if o, _ := observeSandbox(sb); !o.paused {
		return engine.Errorf(http.StatusConflict, "container %s is not paused", c.ID)
	}
	_, err = cs.api.Resume(ctx, sb.ID, client.ResumeRequest{TimeoutSeconds: int(lifetime.Seconds())})
	c.update(func() {})
	return cs.explainMissing(c, err)
}

func (cs *containers) serveResize(r *engine.Request, c *box) error {
	size, err := r.TerminalSize()
	if err != nil {
		return err
	}
	err = c.Agent.Call(r.Context(), envd.PathUpdate, "", envd.UpdateRequest{Process: entrypointProcess, PTY: &envd.PTY{Size: size}}, &envd.Empty{})
	switch {
	case errors.Is(err, envd.NotFound):
		return notRunning(c)
	case errors.Is(err, envd.FailedPrecondition):
		return engine.Invalid("container %s has no terminal", c.ID)
	case err != nil:
		return cs.explain(r.Context(), c, err)
	}
	return r.Status(http.StatusOK)
}

func (cs *containers) serveRemove(r *engine.Request, c *box) error {
	if r.Bool("link") {
		return engine.Unsupported("links between containers", useOneBox)
	}
	if !r.Bool("force") {
		o, err := cs.look(r.Context(), c)
		if err != nil {
			return err
		}
		if s := o.state(); s.Running {
			return engine.Errorf(http.StatusConflict, "cannot remove container %q: container is %s: stop the container before removing or force remove", c.Name, s.Status)
		}
	}
	if err := cs.remove(r.Context(), c); err != nil {
		return err
	}
	return r.Status(http.StatusNoContent)
}

func (cs *containers) remove(ctx context.Context, c *box) error {
	err := cs.api.DeleteSandbox(ctx, c.Sandbox.ID)
	if err == nil {
		cs.forget(c)
	}
	return cs.explainMissing(c, err)
}
