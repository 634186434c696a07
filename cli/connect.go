package cli

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

func connectCommand(a *app) *cobra.Command {
	var user string
	timeout := defaultTimeout
	cmd := a.remote("connect SANDBOX", "Open a shell in a sandbox, and resume it if it is paused", func(ctx context.Context, args []string) error {
		if terminal(a.stdin) == nil {
			return errors.New("connect needs a terminal on standard input\nRun a script with `warren exec SANDBOX sh`")
		}
		a.showProgress("Connecting", nil)
		sb, err := a.api.Sandbox(ctx, args[0])
		switch {
		case err != nil:
		case sb.State == client.SandboxEnded:
			err = runnable(sb)
		case sb.State == client.SandboxPaused || time.Until(sb.Deadline) < timeout.duration():
			sb, err = a.api.Resume(ctx, sb.ID, client.ResumeRequest{TimeoutSeconds: int(timeout)})
		}
		if err != nil {
			return withListHint(err, "ls")
		}
		a.say("Connected to sandbox %s.", sb.ID)
		return a.shell(ctx, sb, user, timeout)
	})
	cmd.Flags().StringVarP(&user, "user", "u", "", "the `user` to log in as (default the template's)")
	cmd.Flags().Var(&timeout, "timeout", "how far off the deadline is kept while the shell is open")
	return cmd
}
