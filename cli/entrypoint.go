package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
)

// entrypointOutput prints what a sandbox's entrypoint has written. With follow it goes on until the entrypoint ends, and
// returns its exit code.
func (a *app) entrypointOutput(ctx context.Context, id string, follow bool) error {
	sb, err := a.runnableSandbox(ctx, id)
	if err != nil {
		return err
	}
	base, header := a.api.Gateway(sb, client.AgentPort)
	watch, err := envd.Client{Base: base, Header: header}.WatchEntrypoint(ctx, envd.FollowRequest{Output: true})
	if err != nil {
		return err
	}
	defer watch.Close()
	for first := true; ; first = false {
		event, err := watch.Next()
		if err != nil {
			return err
		}
		if out := event.Output; out != nil {
			if first && out.Offset > 0 {
				a.say("warren: the first %d bytes of the output are no longer kept", out.Offset)
			}
			w := a.stdout
			if out.Stderr {
				w = a.stderr
			}
			if _, err := w.Write(out.Data); err != nil {
				return err
			}
		}
		switch status := event.Status; {
		case status == nil, status.Running() && follow:
		case status.Running():
			return nil
		case status.Error != "":
			return fmt.Errorf("the entrypoint could not start: %s", status.Error)
		case status.Ends == 0:
			return errors.New("the sandbox has not run an entrypoint\nStart one with `warren start --entrypoint`")
		case follow && status.ExitCode != 0:
			return exitCode(status.ExitCode)
		default:
			a.say("warren: the entrypoint exited with code %d", status.ExitCode)
			return nil
		}
	}
}
