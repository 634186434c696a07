package docker

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	// runningTrustedFor is how long needRunning goes by the last look. The agent checks each exec again.
	runningTrustedFor = time.Second

	codeKilled = 137
	// codeVMEnded is what Docker reports for a container that its daemon lost.
	codeVMEnded = 255
)

// observed is what one look at a container found. The guest is asked only if the sandbox neither is paused nor has ended.
type observed struct {
	envd.EntrypointDetails
	paused bool
	end    *client.SandboxEnd
}

// observeSandbox returns false if only the guest knows the container's state.
func observeSandbox(sb client.Sandbox) (observed, bool) {
	o := observed{paused: sb.State == client.SandboxPaused && !sb.Dozing, end: sb.End}
	return o, o.paused || o.end != nil
}

// look finds a container's present state.
func (cs *containers) look(ctx context.Context, c *box) (observed, error) {
	details, err := c.Agent.Entrypoint(ctx)
	c.noteRunning(details.Running())
	if !errors.Is(err, envd.Unavailable) {
		return observed{EntrypointDetails: details}, err
	}
	sb, lookupErr := cs.sandbox(ctx, c)
	if lookupErr != nil {
		return observed{}, lookupErr
	}
	if o, ok := observeSandbox(sb); ok {
		return o, nil
	}
	details, err = c.Agent.Entrypoint(ctx) // it may have been resumed meanwhile
	return observed{EntrypointDetails: details}, err
}

func (cs *containers) state(ctx context.Context, c *box) (container.State, error) {
	o, err := cs.look(ctx, c)
	return o.state(), err
}

// sandbox returns the present record of a container's sandbox.
func (cs *containers) sandbox(ctx context.Context, c *box) (client.Sandbox, error) {
	sb, err := cs.api.Sandbox(ctx, c.Sandbox.ID)
	return sb, cs.explainMissing(c, err)
}

// explainMissing words an error of Warren's API about a container's sandbox.
func (cs *containers) explainMissing(c *box, err error) error {
	if errors.Is(err, client.ErrNotFound) {
		cs.forget(c)
		return noSuchContainer(c.ID)
	}
	return err
}

func (c *box) noteRunning(running bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.seenRunning = (time.Time{}); running {
		c.seenRunning = time.Now()
	}
}

// stopped reports whether the container has run, or tried to, and runs no more.
func (o observed) stopped() bool { return o.end != nil || !o.paused && !o.Running() && o.Ends > 0 }

func (o observed) state() container.State {
	s := container.State{
		Status: container.StateCreated, Pid: o.PID, ExitCode: o.ExitCode, OOMKilled: o.OOMKilled, Error: o.Error,
		StartedAt: timestamp(o.StartedAt), FinishedAt: timestamp(o.FinishedAt),
	}
	switch {
	case o.end != nil:
		s.Status, s.Dead, s.ExitCode, s.Error, s.FinishedAt = container.StateDead, true, codeVMEnded, describeEnd(o.end), timestamp(o.end.At)
	case o.paused:
		s.Status, s.Running, s.Paused = container.StatePaused, true, true
	case o.Running():
		s.Status, s.Running, s.ExitCode, s.OOMKilled = container.StateRunning, true, 0, false
	case !o.StartedAt.IsZero():
		s.Status = container.StateExited
	}
	return s
}

func timestamp(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

func describeEnd(end *client.SandboxEnd) string {
	return fmt.Sprintf("its VM has ended (%s: %s)", end.Cause, end.Reason)
}

// unreachable returns why the guest takes no calls, or nil.
func (o observed) unreachable(c *box) error {
	switch {
	case o.end != nil:
		return engine.Errorf(http.StatusConflict, "container %s is not running: %s", c.ID, describeEnd(o.end))
	case o.paused:
		return engine.Errorf(http.StatusConflict, "container %s is paused, unpause the container first", c.ID)
	}
	return nil
}

func notRunning(c *box) error {
	return engine.Errorf(http.StatusConflict, "container %s is not running", c.ID)
}

// needRunning returns Docker's refusal unless the container runs.
func (cs *containers) needRunning(ctx context.Context, c *box) error {
	c.mu.Lock()
	recent := time.Since(c.seenRunning) < runningTrustedFor
	c.mu.Unlock()
	if recent {
		return nil
	}
	o, err := cs.look(ctx, c)
	if err == nil {
		err = o.unreachable(c)
	}
	if err == nil && !o.Running() {
		return notRunning(c)
	}
	return err
}

// explain replaces the error of a call that did not reach the guest with the reason, if the cluster knows one.
func (cs *containers) explain(ctx context.Context, c *box, err error) error {
	if !errors.Is(err, envd.Unavailable) {
		return err
	}
	c.noteRunning(false)
	sb, lookupErr := cs.sandbox(ctx, c)
	if isGone(lookupErr) {
		return lookupErr
	}
	if o, ok := observeSandbox(sb); ok {
		return o.unreachable(c)
	}
	return err
}

// env returns a container's variables, which only its guest tells.
func (cs *containers) env(ctx context.Context, c *box) (map[string]string, error) {
	details, err := c.Agent.Entrypoint(ctx)
	return ownEnv(details.Env), cs.explain(ctx, c, err)
}

// ownEnv removes the variables that Warren and the endpoint add to every container.
func ownEnv(env map[string]string) map[string]string {
	for name := range strings.FieldsSeq("E2B_SANDBOX E2B_SANDBOX_ID E2B_TEMPLATE_ID HOSTNAME") {
		delete(env, name)
	}
	return env
}
