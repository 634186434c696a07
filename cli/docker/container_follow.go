package docker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// The pauses between tries to reach a guest again. Nothing tells an endpoint that another has resumed a container.
const firstPause, longestPause = 50 * time.Millisecond, 5 * time.Second

// follow passes a container's events to f until it returns true or an error. If the stream breaks, as it does at a pause,
// follow goes on from the same byte once it can, and f then gets the status again. It gives up if the container is gone or
// its VM has ended. Unless it is patient, it also gives up if it cannot begin.
func (cs *containers) follow(ctx context.Context, c *box, req envd.FollowRequest, patient bool, f func(envd.EntrypointEvent) (bool, error)) error {
	placed := false // req.From is an exact place, even if it is zero
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		c.mu.Lock()
		changed := c.changed
		c.mu.Unlock()
		watch, err := c.Agent.WatchEntrypoint(ctx, req)
		for err == nil {
			var event envd.EntrypointEvent
			if event, err = watch.Next(); err != nil {
				watch.Close()
				break
			}
			patient, pause = true, firstPause
			if out := event.Output; out != nil {
				if placed && out.Offset != req.From {
					watch.Close()
					return fmt.Errorf("lost %d bytes of the output while container %.12s was out of reach", out.Offset-req.From, c.ID)
				}
				req.From, placed = out.Offset+int64(len(out.Data)), true
			} else if status := event.Status; status != nil {
				req.From, placed = status.Offset, true
				c.noteRunning(status.Running())
			}
			if done, err := f(event); done || err != nil {
				watch.Close()
				return err
			}
		}
		if !errors.Is(err, envd.Unavailable) || !patient {
			return cs.explain(ctx, c, err)
		}
		c.noteRunning(false)
		if sb, err := cs.sandbox(ctx, c); isGone(err) {
			return err
		} else if sb.End != nil {
			return observed{end: sb.End}.unreachable(c)
		}
		select {
		case <-changed:
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (cs *containers) serveWait(r *engine.Request, c *box) error {
	condition := cmp.Or(container.WaitCondition(r.Query.Get("condition")), container.WaitConditionNotRunning)
	if !oneOf(condition, container.WaitConditionNotRunning, container.WaitConditionNextExit, container.WaitConditionRemoved) {
		return engine.Invalid("invalid condition: %.100q", condition)
	}
	release := c.hold()
	defer release()
	_, _, lostBefore := c.attached()
	before, err := cs.look(r.Context(), c)
	if err != nil {
		return err
	}
	if before.end != nil && condition == container.WaitConditionNotRunning {
		return r.JSON(http.StatusOK, container.WaitResponse{StatusCode: codeVMEnded, Error: &container.WaitExitError{Message: describeEnd(before.end)}})
	}
	// Docker's CLI starts the container only once it has the header.
	body := r.Begin("application/json")
	last, err := cs.awaitEnd(r.Context(), c, before, condition)
	if release(); err == nil && condition == container.WaitConditionRemoved {
		if err = c.awaitReaders(r.Context()); err == nil {
			err = cs.remove(r.Context(), c)
		}
	}
	resp := container.WaitResponse{StatusCode: int64(last.ExitCode)}
	switch {
	case isGone(err) && last.state().Running:
		resp.StatusCode = codeKilled
	case err != nil && !isGone(err):
		resp.StatusCode, resp.Error = codeVMEnded, &container.WaitExitError{Message: err.Error()}
	case resp.StatusCode == 0 && condition != container.WaitConditionNotRunning:
		// This is how `docker run` waits. It can pass over the failure of its attach, and would then report success.
		if lost := c.awaitAttaches(r.Context()); lost != nil && !errors.Is(lost, lostBefore) {
			resp.Error = &container.WaitExitError{Message: lost.Error()}
		}
	}
	_ = json.NewEncoder(body).Encode(resp) // fails only if the client has gone
	return nil
}

// awaitEnd returns the last that it saw of the container. With the condition "removed", no error means that the container
// is due to be removed automatically.
func (cs *containers) awaitEnd(ctx context.Context, c *box, before observed, condition container.WaitCondition) (observed, error) {
	last := before
	met := func() bool {
		switch {
		case condition == container.WaitConditionRemoved:
			return c.Host.AutoRemove && last.stopped()
		case before.paused: // so the number of earlier ends is not known
			return last.stopped()
		case condition == container.WaitConditionNotRunning && !before.Running():
			return true
		}
		return last.Ends > before.Ends
	}
	if last.end == nil && met() {
		return last, nil
	}
	err := cs.follow(ctx, c, envd.FollowRequest{}, true, func(e envd.EntrypointEvent) (bool, error) {
		if e.Status == nil {
			return false, nil
		}
		last = observed{EntrypointDetails: envd.EntrypointDetails{EntrypointStatus: *e.Status}}
		return met(), nil
	})
	return last, err
}
