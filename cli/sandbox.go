package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/controlplane/client"
)

var sandboxColumns = []column[client.Sandbox]{
	{"ID", func(s client.Sandbox) any { return s.ID }},
	{"Template", func(s client.Sandbox) any { return cmp.Or(s.TemplateName, s.TemplateID) }},
	{"State", func(s client.Sandbox) any { return s.State }},
	{"CPUs", func(s client.Sandbox) any { return s.CPUCount }},
	{"Memory", func(s client.Sandbox) any { return fmt.Sprintf("%dMiB", s.MemoryMB) }},
	{"Created", func(s client.Sandbox) any { return s.CreatedAt }},
	{"Metadata", func(s client.Sandbox) any { return metadataCell(s.Metadata) }},
	{"Note", func(s client.Sandbox) any { return brief(note(s)) }},
}

// note returns the Note column: why the sandbox ended, whether its pause is durable, or when its deadline is.
func note(s client.Sandbox) string {
	left := max(time.Until(s.Deadline), 0).Round(time.Second)
	switch {
	case s.End != nil:
		return s.End.Cause + ": " + s.End.Reason
	case s.Restored != nil && s.State == client.SandboxRunning:
		return "restored to its state of " + cell(s.Restored.StateOf)
	case s.State == client.SandboxPaused && s.Durable:
		return "durable"
	case s.State == client.SandboxPaused:
		return "not yet durable"
	case s.Deadline.IsZero():
		return ""
	case s.AutoPause:
		return "pauses in " + left.String()
	default:
		return "ends in " + left.String()
	}
}

func startCommand(a *app) *cobra.Command {
	var egress egressFlags
	var (
		req     = client.CreateSandboxRequest{Env: pairs{}, Metadata: pairs{}}
		timeout = defaultTimeout
		detach  bool
	)
	cmd := a.remote("start [TEMPLATE]", "Start a sandbox from a template, a snapshot or an image", func(ctx context.Context, args []string) error {
		req.Template, req.TimeoutSeconds = "base", int(timeout)
		if len(args) > 0 {
			req.Template = args[0]
		}
		if req.Template == "" {
			return errors.New("the template's name is empty")
		}
		var err error
		if req.Egress, err = egress.read(a); err != nil {
			return err
		}
		sb, err := a.api.CreateSandbox(ctx, req)
		if err != nil {
			return withListHint(err, "template list")
		}
		// With id=$(warren start), standard input is still a terminal, so standard output is checked too.
		if detach || a.output == formatJSON || terminal(a.stdin) == nil || terminal(a.stdout) == nil {
			return a.result(sb, sb.ID)
		}
		a.say("Started sandbox %s.", sb.ID)
		return a.shell(ctx, sb, "", timeout)
	})
	cmd.Args = cobra.MatchAll(cmd.Args, refuseZeroFlags)
	cmd.Long = cmd.Short + `.

On a terminal this opens a shell in the sandbox, and puts off the deadline until the shell ends.
Otherwise, or with --detach, it prints the sandbox's ID. TEMPLATE defaults to base.`
	flags := cmd.Flags()
	flags.BoolVarP(&detach, "detach", "d", false, "print the ID instead of opening a shell")
	flags.Var(&timeout, "timeout", "time until the sandbox's deadline")
	flags.IntVar(&req.CPUCount, "cpu-count", 0, "the `number` of virtual CPUs (default: the template's, or 2 for an image)")
	flags.IntVar(&req.MemoryMB, "memory-mb", 0, "the memory, in `MiB` (default: the template's, or the server's --image-memory-mb for an image)")
	flags.IntVar(&req.DiskMB, "disk-mb", 0, "the disk, in `MiB`, which can only grow (default: the template's or the image's)")
	flags.VarP(pairs(req.Env), "env", "e", "set a variable for every command (repeatable)")
	flags.Var(pairs(req.Metadata), "metadata", "attach a label (repeatable)")
	flags.Var((*mounts)(&req.Mounts), "mount", "mount a persistent volume (repeatable)")
	flags.BoolVar(&req.Entrypoint, "entrypoint", false, "run the image's ENTRYPOINT and CMD")
	flags.BoolVar(&req.AutoPause, "auto-pause", false, "pause at the deadline instead of ending")
	flags.BoolVar(&req.AutoResume, "auto-resume", false, "let traffic wake the sandbox when it is paused")
	egress.add(flags)
	flags.BoolVar(&req.PrivateTraffic, "private-traffic", false, "open the sandbox's ports only to holders of its traffic token, which --output json shows")
	return cmd
}

func (a *app) selectedSandboxes(ctx context.Context, sel *selector) ([]client.Sandbox, error) {
	return allPages(func(token string) (client.Page[client.Sandbox], error) {
		return a.api.Sandboxes(ctx, sel.sandboxFilter(token))
	})
}

func sandboxIDs(sandboxes []client.Sandbox) []string {
	ids := []string{}
	for _, sb := range sandboxes {
		ids = append(ids, sb.ID)
	}
	return ids
}

// printSandboxChange reports the outcome of a call that changes one sandbox.
func (a *app) printSandboxChange(sb client.Sandbox, err error) error {
	if err != nil {
		return withListHint(err, "ls")
	}
	line := fmt.Sprintf("%s is %s", sb.ID, sb.State)
	if n := note(sb); n != "" {
		line += " (" + n + ")"
	}
	return a.result(sb, line)
}

func timeoutCommand(a *app) *cobra.Command {
	var timeout seconds
	cmd := a.remote("timeout SANDBOX DURATION", "Set a sandbox's deadline to DURATION from now", func(ctx context.Context, args []string) error {
		return a.printSandboxChange(a.api.SetTimeout(ctx, args[0], client.TimeoutRequest{TimeoutSeconds: int(timeout)}))
	})
	cmd.Args = cobra.MatchAll(cmd.Args, func(_ *cobra.Command, args []string) error { return timeout.Set(args[1]) })
	return cmd
}

func pauseCommand(a *app) *cobra.Command {
	var req client.PauseRequest
	var cmd *cobra.Command
	cmd = a.remote("pause SANDBOX", "Capture a sandbox and give back its CPU and memory", func(ctx context.Context, args []string) error {
		req.Quick, req.WaitDurable = !req.WaitDurable, req.WaitDurable && cmd.Flags().Changed("wait-durable")
		return a.printSandboxChange(a.api.Pause(ctx, args[0], req))
	})
	cmd.Flags().BoolVar(&req.DiskOnly, "disk-only", false, "keep no memory, so that the sandbox boots when resumed")
	cmd.Flags().BoolVar(&req.WaitDurable, "wait-durable", true, "return only once the capture is in the store; with =false, once it is on the host")
	return cmd
}

func resumeCommand(a *app) *cobra.Command {
	var req client.ResumeRequest
	timeout := defaultTimeout
	cmd := a.remote("resume SANDBOX", "Restore a paused sandbox", func(ctx context.Context, args []string) error {
		req.TimeoutSeconds = int(timeout)
		return a.printSandboxChange(a.api.Resume(ctx, args[0], req))
	})
	cmd.Flags().Var(&timeout, "timeout", "time until the sandbox's deadline")
	cmd.Flags().BoolVar(&req.DiskOnly, "disk-only", false, "drop the captured memory and boot from the disk")
	return cmd
}

func forkCommand(a *app) *cobra.Command {
	var count int
	timeout := defaultTimeout
	cmd := a.remote("fork SANDBOX", "Start copies of a running sandbox, and print their IDs", func(ctx context.Context, args []string) error {
		results, err := a.api.Fork(ctx, args[0], client.ForkRequest{Count: count, TimeoutSeconds: int(timeout)})
		if err != nil {
			return withListHint(err, "ls")
		}
		var ids []string
		var errs []error
		for i, r := range results {
			if r.Error != nil {
				errs = append(errs, fmt.Errorf("child %d of %d: %w", i+1, len(results), r.Error))
			} else if r.Sandbox != nil {
				ids = append(ids, r.Sandbox.ID)
			}
		}
		return errors.Join(append(errs, a.result(results, ids...))...)
	})
	cmd.Flags().IntVarP(&count, "count", "n", 1, "number of children, at most 100")
	cmd.Flags().Var(&timeout, "timeout", "time until each child's deadline")
	return cmd
}

func rollbackCommand(a *app) *cobra.Command {
	return a.remote("rollback SANDBOX SNAPSHOT", "Put a sandbox back to a snapshot, keeping its ID", func(ctx context.Context, args []string) error {
		return a.printSandboxChange(a.api.Rollback(ctx, args[0], client.RollbackRequest{Snapshot: args[1]}))
	})
}

func deleteCommand(a *app) *cobra.Command {
	cmd, sel := deleteCommandFor(a, deletable{
		singular: "sandbox", plural: "sandboxes", lister: "ls", remove: (*client.Client).DeleteSandbox,
		find: func(ctx context.Context, sel *selector) ([]string, error) {
			sandboxes, err := a.selectedSandboxes(ctx, sel)
			return sandboxIDs(sandboxes), err
		},
	}, "Delete sandboxes for good, by ID or by selector")
	cmd.Flags().StringSliceVar(&sel.states, "state", nil, "of those that the other flags select, only these `states`: running, paused")
	return cmd
}
